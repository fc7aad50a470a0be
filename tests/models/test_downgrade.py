"""What is left out of a request, for whom, and what is said of it."""

import re

import pytest

from tests.mock_provider import Fail, Say
from tests.models.setting import FIND, ask, failure, said_by
from turnkeeper.models.media import MAX_MEDIA_BYTES
from turnkeeper.models.model import ToolSpec
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

SCHEMA = {"type": "object", "properties": {"urgent": {"type": "boolean"}}, "required": ["urgent"]}


def photos(count, size=8):
    """A conversation with a numbered photo in each question."""
    history = []
    for number in range(count):
        history += [UserMessage((Image(f"P{number:03}".ljust(size, "A"), "image/png"),))]
        history += [AssistantMessage("Nice.")]
    return history[:-1]


def numbers(raw):
    return [int(number) for number in re.findall(rb"P(\d{3})A", raw)]


@pytest.mark.parametrize(
    ("part", "field", "refused", "other"),
    [
        ("thinking_level", "reasoning_effort", "xhigh", "high"),
        ("temperature", "temperature", 1.9, 0.5),
        ("tool_choice", "tool_choice", "required", "find"),
        ("output_schema", "response_format", SCHEMA, SCHEMA | {"required": []}),
    ],
)
async def test_a_refused_value_is_left_out_for_that_session_and_value_alone(
    connect, provider, part, field, refused, other
):
    provider.script(Fail(400, f"Unsupported value: '{field}' cannot be that with this model."))
    model = connect()
    reported = [
        (await ask(model, tools=[FIND], session_key=key, **{part: value})).left_out
        for key, value in [("a", refused), ("a", refused), ("a", other), ("b", refused)]
    ]
    assert reported == [(part,), (part,), (), ()]
    assert [field in body for body in provider.requests] == [True, False, False, True, True]


async def test_a_programs_own_tools_are_never_given_up(connect, provider, api):
    refusal = Fail(400, "This model does not support tools.")
    provider.script(refusal, "Fine.", refusal)
    model = connect(api)
    assert (await ask(model, tools=[FIND])).left_out == ("tools",)
    assert "choose a model that can" in str(await failure(model, tools=[FIND], needs_tools=True))


@pytest.mark.parametrize(
    ("refusal", "mended"),
    [
        ("Unsupported parameter: 'max_tokens'.", b"max_completion_tokens"),
        ("Tool call id was call_long but must be a-z, 0-9, with a length of 9.", b'"id":"'),
        ("The reasoning_content must be passed back.", b'"reasoning_content":" "'),
        ("Function call is missing a thought_signature.", b"skip_thought_signature_validator"),
    ],
)
async def test_a_spelling_is_corrected_for_every_session(connect, provider, refusal, mended):
    provider.script(Fail(400, refusal))
    model, call = connect(), AssistantMessage((ToolCall("call_long", "find", {}),))
    for key in "ab":
        result = ToolResultMessage("ok", "call_long")
        said = await ask(model, "hi", call, result, session_key=key, max_output_tokens=9)
    first, second, third = provider.raw_requests
    assert (first != second == third, mended in second, said.left_out) == (True, True, ())


async def test_what_cannot_be_enforced_is_asked_for_in_words(connect, provider):
    model, options = connect("ollama"), {"tools": [FIND], "needs_tools": True}
    said = await ask(model, tool_choice="find", output_schema=SCHEMA, **options)
    assert said.left_out == ("output_schema", "tool_choice")
    assert re.search(
        "urgent.*call the tool find", provider.requests[0]["messages"][0]["content"], re.S
    )
    said = await ask(model, tool_choice="none", output_schema=SCHEMA, **options)
    assert (said.left_out, provider.requests[1]["format"]) == ((), SCHEMA)
    assert "tools" not in provider.requests[1]


@pytest.mark.parametrize("refusal", [Fail(400, "Too many images."), Fail(413)])
async def test_over_an_unknown_limit_the_oldest_pictures_go(connect, provider, api, refusal):
    provider.respond = lambda _: refusal if len(numbers(provider.raw_requests[-1])) > 3 else "Seen."
    model, history = connect(api), photos(9)
    for count in range(1, 10):
        await ask(model, *history[: 2 * count - 1])
        sent = numbers(provider.raw_requests[-1])
        assert sent == list(range(count - len(sent), count))
        assert len(sent) >= min(count, 2)


async def test_a_broken_picture_goes_alone_and_is_reported(connect, provider):
    refusal = Fail(400, "Could not process image.")
    provider.respond = lambda _: refusal if 2 in numbers(provider.raw_requests[-1]) else "Seen."
    model, history = connect(), photos(4)
    assert (await ask(model, *history[:5])).left_out == ("images",)
    asked = len(provider.requests)
    assert (await ask(model, *history)).left_out == ()
    assert list(map(numbers, provider.raw_requests[asked:])) == [[0, 1, 3]]


async def test_old_pictures_have_a_budget_that_spares_the_cache(connect, provider):
    model, history = connect(), photos(7, MAX_MEDIA_BYTES // 5)
    for count in 6, 7:
        assert (await ask(model, *history[: 2 * count - 1])).left_out == ()
    assert list(map(numbers, provider.raw_requests)) == [[3, 4, 5], [3, 4, 5, 6]]


async def test_a_server_that_takes_no_pdf_answers_and_is_told_of_it(connect, provider, api):
    provider.script(*[Fail(400, "Unexpected kind of content.")] * api.startswith("openai"))
    said = await ask(connect(api), UserMessage((Document("JVBERg==", "application/pdf", "a.pdf"),)))
    assert said.left_out == ("documents",)
    assert b"The PDF a.pdf was left out" in provider.raw_requests[-1]


async def test_thinking_is_left_out_beforehand_once_what_it_followed_has_changed(connect, provider):
    provider.script(Say("Yes.", thinking="private", signature="c2ln"))
    model = connect("anthropic-messages")
    reply = said_by(model, *(await ask(model, "hi", system="Monday.")).content)
    await ask(model, "hi", reply, "and?", system="Monday.")
    await ask(model, "hi", reply, "and?", system="Tuesday.")
    await ask(model, "hi", reply, "and?", system="Monday.", tools=[FIND])
    await ask(model, "ho", reply, "and?", system="Monday.")
    assert [b"private" in raw for raw in provider.raw_requests[1:]] == [True, False, False, False]


async def test_a_tool_with_a_name_that_no_provider_takes_can_be_called(connect, provider, api):
    tool = ToolSpec("shop.orders/" + "find" * 20, "Find.", {})

    def call_it(body):
        sent = body["tools"][0]
        return Say(calls=[(sent.get("function", sent)["name"], {})])

    provider.respond = call_it
    assert (await ask(connect(api), tools=[tool])).content[-1].name == tool.name


@pytest.mark.parametrize(
    ("api", "ending", "reason"),
    [
        ("openai-completions", "insufficient_system_resource", "interrupted"),
        ("openai-completions", "aborted", "interrupted"),
        ("openai-completions", "content_filter: PROHIBITED_CONTENT", "filtered"),
        ("openai-completions", "length", "length"),
        ("openai-responses", "content_filter", "filtered"),
        ("openai-responses", "max_output_tokens", "length"),
        ("openai-responses", "a_reason_of_the_future", "interrupted"),
        ("anthropic-messages", "refusal", "refused"),
        ("anthropic-messages", "server_timeout", "interrupted"),
        ("anthropic-messages", "schema_enforcement_failed", "interrupted"),
        ("anthropic-messages", "model_context_window_exceeded", "length"),
        ("ollama", "unload", "interrupted"),
    ],
)
async def test_a_reply_that_is_not_whole_says_why(connect, provider, api, ending, reason):
    provider.script(Say("Half", [("find", {})], ending=ending))
    assert (await ask(connect(api))).stop_reason == reason


async def test_nothing_to_add_after_a_tool_is_no_error(connect, provider, api):
    provider.script(Say(""))
    call = AssistantMessage((ToolCall("c", "find", {}),))
    assert (await ask(connect(api), "hi", call, ToolResultMessage("ok", "c"))).content == ()
