import re

import pytest

from tests.mock_provider import Raw, Say, sse
from tests.models.setting import FIND, ask, failure, said_by
from turnkeeper.transcript.messages import (
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

API = "anthropic-messages"
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


async def test_a_request_has_anthropics_shape(connect, provider):
    model = connect(API)
    await ask(
        model,
        UserMessage((Text(" "), Image("QUJD", "image/png"))),
        said_by(model, Text(""), ToolCall("c", "find", {"n": 1})),
        ToolResultMessage("No.", "c", is_error=True),
        "and?",
        system="Be brief.",
        tools=[FIND],
    )
    source = {"type": "base64", "media_type": "image/png", "data": "QUJD"}
    call = {"type": "tool_use", "id": "c", "name": "find", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("No.")], "is_error": True}
    assert provider.requests[0] == {
        "model": "mock",
        "stream": True,
        "max_tokens": 8192,
        "tools": [
            {"name": "find", "description": FIND.description, "input_schema": FIND.parameters}
        ],
        "system": [text("Be brief.") | BREAKPOINT],
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": source}]},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result, text("and?") | BREAKPOINT]},
        ],
    }
    assert provider.headers[0]["anthropic-version"] == "2023-06-01"


async def test_signed_thinking_is_replayed_exactly_even_when_empty(connect, provider):
    provider.script(Say("Yes.", signature="c2ln/+=="))
    model = connect(API)
    reply = said_by(model, *(await ask(model)).content, Thinking("lost its signature"))
    await ask(model, "hi", reply, "and?")
    assert provider.requests[1]["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "", "signature": "c2ln/+=="},
        text("Yes."),
    ]


async def test_redacted_thinking_and_cache_writes_survive(connect, provider):
    hidden = {"type": "redacted_thinking", "data": "c2VjcmV0"}
    usage = {
        "input_tokens": 2000,
        "cache_read_input_tokens": 47_000,
        "cache_creation_input_tokens": 1000,
    }
    events = [
        sse(type="message_start", message={"usage": usage}),
        sse(type="content_block_start", index=0, content_block=hidden),
        sse(type="an_event_of_the_future"),
        sse(type="content_block_start", index=1, content_block=text("Yes.")),
        sse(type="message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 5}),
    ]
    provider.script(Raw(events))
    model = connect(API)
    completion = await ask(model)
    assert (completion.usage.prompt_tokens, completion.usage.cache_write) == (50_000, 1000)
    await ask(model, "hi", said_by(model, *completion.content), "and?")
    assert provider.requests[1]["messages"][1]["content"] == [hidden, text("Yes.")]


async def test_a_refusal_with_no_text_is_not_retried(connect, provider):
    provider.script(Raw([sse(type="message_delta", delta={"stop_reason": "refusal"})]))
    assert (await failure(connect(API))).kind == "bad_request"


async def test_other_providers_call_ids_are_made_valid_and_unique(connect, provider):
    model, odd = connect(API), "functions.find:0"
    pair = [said_by(model, ToolCall(odd, "find", {})), ToolResultMessage("ok", odd)]
    await ask(model, "hi", *pair, *pair)
    blocks = [message["content"][0] for message in provider.requests[0]["messages"][1:]]
    calls = [block["id"] for block in blocks[::2]]
    assert calls == [block["tool_use_id"] for block in blocks[1::2]]
    assert len({call for call in calls if re.fullmatch(r"[\w-]+", call)}) == 2


@pytest.mark.parametrize(
    ("model_id", "level", "budget", "thinking", "effort"),
    [
        ("claude-opus-4-8", "high", None, {"type": "adaptive"}, {"effort": "high"}),
        ("claude-sonnet-5", "adaptive", None, {"type": "adaptive"}, None),
        ("claude-sonnet-5", "off", None, {"type": "disabled"}, None),
        ("claude-haiku-4-5", "low", None, {"type": "enabled", "budget_tokens": 2048}, None),
        ("claude-haiku-4-5", "high", 4000, {"type": "enabled", "budget_tokens": 3000}, None),
        ("claude-haiku-4-5", "high", 1000, None, None),
    ],
)
async def test_thinking_is_asked_for_as_each_generation_takes_it(
    connect, provider, model_id, level, budget, thinking, effort
):
    await ask(connect(API, id=model_id), thinking_level=level, max_output_tokens=budget)
    body = provider.requests[0]
    assert (body.get("thinking"), body.get("output_config")) == (thinking, effort)


async def test_thinking_is_not_turned_on_in_the_middle_of_a_tool_loop(connect, provider):
    model, call = connect(API), ToolCall("c", "find", {})
    for opening in said_by(model, call), said_by(model, Thinking("Hmm.", "sig"), call):
        await ask(model, "hi", opening, ToolResultMessage("ok", "c"), thinking_level="low")
    assert ["thinking" in body for body in provider.requests] == [False, True]
