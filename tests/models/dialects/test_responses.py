import pytest

from tests.mock_provider import Fail, Raw, Say, sse
from tests.models.setting import FIND, ask, failure, said_by
from turnkeeper.transcript.messages import Text, Thinking, ToolResultMessage

API = "openai-responses"


def ending(status, **response):
    return sse(type=f"response.{status}", response={"status": status, **response})


def delta(text, kind="output_text"):
    return sse(type=f"response.{kind}.delta", delta=text)


async def test_reasoning_goes_back_with_its_items_and_without_it_so_do_their_ids(connect, provider):
    provider.script(Say("Looking.", [("find", {"n": 1})], thinking="Hmm."))
    model = connect(API)
    blocks = (await ask(model, tools=[FIND])).content
    assert type(blocks[0]) is Thinking
    for kept in blocks, blocks[1:]:
        result = ToolResultMessage("ok", "call_1_0")
        await ask(model, "hi", said_by(model, *kept), result, system="Be brief.")
    whole, compacted = (body["input"] for body in provider.requests[1:])
    assert [item.get("id") for item in whole] == [None, None, "rs_1", "msg_1", "fc_1_0", None]
    assert whole[2]["encrypted_content"] == "gAAAA1"
    assert compacted == [
        {"type": "message", "role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": "hi"},
        {"type": "message", "role": "assistant", "content": "Looking.", "phase": "commentary"},
        {"type": "function_call", "call_id": "call_1_0", "name": "find", "arguments": '{"n":1}'},
        {"type": "function_call_output", "call_id": "call_1_0", "output": "ok"},
    ]


async def test_reasoning_with_nothing_after_it_or_no_secret_is_not_sent(connect, provider):
    provider.script(Say("Yes.", thinking="Hmm."))
    model = connect(API)
    thought, text = (await ask(model)).content
    await ask(model, "hi", said_by(model, Thinking("plain"), text, thought), "and?")
    assert [item["type"] for item in provider.requests[1]["input"]] == ["message"] * 3


async def test_a_reply_that_fills_its_budget_is_cut_whatever_the_server_says(connect, provider):
    provider.script("word " * 15 + "end", "Short.")
    model = connect(API)
    reasons = [(await ask(model, max_output_tokens=5)).stop_reason for _ in range(2)]
    assert (reasons, provider.requests[0]["max_output_tokens"]) == (["length", "stop"], 16)


async def test_a_refusal_is_shown_and_marked(connect, provider):
    provider.script(Raw([delta("I cannot.", "refusal"), ending("completed")]))
    completion = await ask(connect(API))
    assert (completion.content, completion.stop_reason) == ((Text("I cannot."),), "refused")


@pytest.mark.parametrize(
    ("last", "kind", "filtered"),
    [
        (ending("failed", error={"code": "server_error", "message": "Oh."}), "server_error", False),
        (ending("failed", error={"code": "rate_limit_exceeded"}), "rate_limit", False),
        (ending("failed", error={"code": "invalid_prompt", "message": "No."}), "bad_request", True),
        (sse(type="error", code="context_length_exceeded", message="No."), "overflow", False),
        (b"data: [DONE]\n\n", "server_error", False),
    ],
)
async def test_each_way_of_failing_is_an_error(connect, provider, last, kind, filtered):
    provider.script(Raw([delta("Half"), last]))
    error = await failure(connect(API))
    assert (error.kind, error.filtered) == (kind, filtered)


async def test_a_server_that_does_not_stream_is_understood(connect, provider):
    message = {"type": "message", "content": [{"type": "output_text", "text": "Whole."}]}
    provider.script(Fail(200, {"status": "completed", "error": None, "output": [message]}))
    assert (await ask(connect(API))).text == "Whole."
