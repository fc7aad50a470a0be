import pytest

from tests.mock_provider import Fail, Raw, Say, sse
from tests.models.setting import FIND, ask, failure, said_by
from turnkeeper.transcript.messages import Image, Text, ToolCall, ToolResultMessage, UserMessage

PICTURE = Image("QUJD", "image/png")
PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


def stream(*deltas, finish="stop"):
    chunks = [sse(choices=[{"delta": delta}]) for delta in deltas]
    return Raw([*chunks, sse(choices=[{"delta": {}, "finish_reason": finish}])])


async def test_a_request_has_openais_shape(connect, provider):
    model = connect()
    await ask(
        model,
        UserMessage((Text("a"), Text("b"))),
        said_by(model, ToolCall("c", "find", {"n": 1})),
        ToolResultMessage("", "c"),
        UserMessage((Text("look"), PICTURE)),
        system="Be brief.",
        tools=[FIND],
        thinking_level="high",
        max_output_tokens=99,
    )
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"n":1}'}}
    tool = {"name": "find", "description": FIND.description, "parameters": FIND.parameters}
    assert provider.requests[0] == {
        "model": "mock",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 99,
        "reasoning_effort": "high",
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "ab"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "(empty)"},
            {"role": "user", "content": [{"type": "text", "text": "look"}, PART]},
        ],
    }


async def test_fields_follow_the_model_and_its_compat_settings(connect, provider):
    await ask(connect(id="gpt-5.5"), max_output_tokens=9)
    plain = connect(reasoning=False, compat={"supportsUsageInStreaming": False})
    await ask(plain, thinking_level="high")
    assert provider.requests[0]["max_completion_tokens"] == 9
    assert list(provider.requests[1]) == ["model", "stream", "messages"]


async def test_a_model_whose_tools_exclude_reasoning_is_told_not_to_reason(connect, provider):
    provider.script(Fail(400, "To use function tools, set reasoning_effort to 'none'."))
    model = connect()
    for tools in [FIND], [FIND], []:
        await ask(model, tools=tools)
    assert [body.get("reasoning_effort") for body in provider.requests] == [
        None,
        "none",
        "none",
        None,
    ]


async def test_pictures_from_tools_follow_all_the_results(connect, provider):
    model = connect()
    calls = said_by(model, *(ToolCall(name, "find", {}) for name in "abc"))
    results = [ToolResultMessage("x" if name == "b" else (PICTURE,), name) for name in "abc"]
    await ask(model, "hi", calls, *results)
    sent = provider.requests[0]["messages"][2:]
    assert [message["role"] for message in sent] == ["tool", "tool", "tool", "user"]
    assert sent[3]["content"][1::2] == [PART, PART]


async def test_malformed_arguments_are_kept_for_the_turn_to_report(connect, provider):
    provider.script(Say(calls=[("find", '{"n": '), ("find", "[1]"), ("find", "")]))
    calls = (await ask(connect())).content
    assert [call.malformed_arguments for call in calls] == ['{"n": ', "[1]", None]


@pytest.mark.parametrize("index", [{"index": 0}, {}])
async def test_calls_that_share_an_index_stay_apart(connect, provider, index):
    calls = [{**index, "id": n, "function": {"name": "find", "arguments": {"n": n}}} for n in "ab"]
    provider.script(stream(*({"tool_calls": [call]} for call in calls)))
    completion = await ask(connect())
    assert completion.content == tuple(ToolCall(n, "find", {"n": n}) for n in "ab")
    assert completion.stop_reason == "toolUse"


async def test_a_refusal_is_the_reply(connect, provider):
    provider.script(stream({"refusal": "I cannot "}, {"refusal": "help."}))
    assert (await ask(connect())).text == "I cannot help."


async def test_a_filtered_reply_is_never_taken_for_a_whole_one(connect, provider):
    provider.script(
        stream(finish="content_filter"), stream({"content": "A"}, finish="content_filter")
    )
    model = connect()
    assert "content filter" in str(await failure(model))
    assert (await ask(model)).stop_reason == "filtered"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (stream({"content": "Half"}, finish="error"), "server_error"),
        (Raw([b"event: error\ndata: Overloaded\n\n"]), "overloaded"),
        (Raw([sse(object="error", message="The prompt is too long.", code=400)]), "overflow"),
        (Raw([b"\n \n", b'[{"error": {"code": 429, "message": "No."}}]']), "rate_limit"),
        (Raw([b"data: {broken\n\n"]), "server_error"),
    ],
)
async def test_each_way_of_failing_under_status_200_is_an_error(connect, provider, answer, kind):
    provider.script(answer)
    assert (await failure(connect())).kind == kind


async def test_a_server_that_does_not_stream_is_understood(connect, provider):
    choice = {"message": {"content": "Whole."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 7.0, "prompt_tokens_details": {"cache_write_tokens": 4}}
    provider.script(Fail(200, {"choices": [choice], "usage": usage}))
    completion = await ask(connect())
    assert (completion.text, completion.usage.input, completion.usage.cache_write) == (
        "Whole.",
        3,
        4,
    )


async def test_one_network_read_is_one_piece_of_text(connect, provider):
    provider.script(Raw([b"".join(stream({"content": "a"}, {"content": "b\ud83e"}).pieces)]))
    pieces = []
    await ask(connect(), on_text=pieces.append)
    assert pieces == ["ab\ufffd"]
