"""What holds on every API."""

import json
import logging
import threading

import pytest
import trio

from tests.mock_provider import Fail, Raw, Say, sse
from tests.models.setting import FIND, ask, failure, said_by
from turnkeeper.models import stream
from turnkeeper.models.history import without_state
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

LONG = "the quick brown fox jumps over a lazy dog " * 2900  # About 30,000 tokens.


def budget_of(body):
    return body.get("max_tokens") or body.get("max_output_tokens") or body["options"]["num_predict"]


async def test_a_reply_streams_and_its_pieces_add_up(connect, provider, api):
    provider.script("Grüße, 世界 🦊\u2028and more.")
    pieces = []
    completion = await ask(connect(api), on_text=pieces.append)
    assert completion.text == "".join(pieces) == "Grüße, 世界 🦊\u2028and more."
    assert completion.stop_reason == "stop"


async def test_tool_calls_are_put_together(connect, provider, api):
    provider.script(Say("Looking.", calls=[("find", {"number": "A-1"}), ("find", {})]))
    completion = await ask(connect(api), tools=[FIND])
    assert without_state(completion.content) == (
        Text("Looking."),
        ToolCall("call_1_0", "find", {"number": "A-1"}),
        ToolCall("call_1_1", "find", {}),
    )
    assert completion.stop_reason == "toolUse"


async def test_thinking_is_kept_and_not_shown(connect, provider, api):
    provider.script(Say("Yes.", thinking="Hmm."))
    pieces = []
    completion = await ask(connect(api), on_text=pieces.append)
    assert [type(block) for block in completion.content] == [Thinking, Text]
    assert "".join(pieces) == "Yes."


async def test_a_reply_at_its_limit_says_so(connect, provider, api):
    provider.script(Say("Once upon", cut_off=True))
    assert (await ask(connect(api))).stop_reason == "length"


async def test_cached_tokens_are_counted_once(connect, provider, api):
    provider.script(Say("Two words.", prompt_tokens=50_000, cached_tokens=48_000))
    usage = (await ask(connect(api))).usage
    assert (usage.prompt_tokens, usage.output, usage.total_tokens) == (50_000, 2, 50_002)
    assert usage.cache_read == (0 if api == "ollama" else 48_000)


async def test_absent_usage_is_zero_so_that_the_caller_estimates(connect, provider, api):
    provider.script(Say("Fine.", prompt_tokens=0))
    completion = await ask(connect(api), LONG)
    assert completion.usage.prompt_tokens == 0


@pytest.mark.parametrize("counted", [5000, 16_386])
async def test_a_count_far_below_what_was_sent_is_an_overflow(connect, provider, api, counted):
    provider.script(Say("A guess.", prompt_tokens=counted))
    error = await failure(connect(api), LONG)
    assert (error.kind, error.limit_tokens) == ("overflow", None)
    assert f"read only {counted}" in str(error)


@pytest.mark.parametrize(
    ("messages", "say"),
    [
        ([LONG], Say("Fine.", prompt_tokens=27_000, cached_tokens=26_900)),
        ([LONG, AssistantMessage("So."), LONG[:8000]], Say("Fine.", prompt_tokens=1900)),
        ([LONG], Say("Fine.", prompt_tokens=12)),
        ([LONG], Say("Fine.", prompt_tokens=16_000)),
        ([("a" + " " * 99) * 1200], Say("Fine.", prompt_tokens=2500)),
        ([UserMessage((Image("QUJD" * 9999, "image/png"),) * 3)], Say("Fine.", prompt_tokens=1200)),
    ],
    ids=["cached", "cached in silence", "no window is so small", "dense", "padding", "pictures"],
)
async def test_a_low_count_with_another_cause_is_not_a_cut(connect, provider, api, messages, say):
    provider.script(say)
    assert (await ask(connect(api), *messages)).text == "Fine."


@pytest.mark.parametrize("say", [Say(""), Say(" \n"), Say(thinking="Hmm.")])
async def test_an_empty_reply_is_an_error(connect, provider, api, say):
    provider.script(say)
    assert (await failure(connect(api))).kind == "empty_reply"


async def test_an_empty_reply_near_the_window_is_an_overflow(connect, provider, api):
    provider.script(Say(""))
    assert (await failure(connect(api, contextWindow=32_000), LONG)).kind == "overflow"


async def test_a_stream_that_ends_early_is_an_error(connect, provider, api):
    provider.script(Say("Half of", drop=True))
    error = await failure(connect(api))
    assert error.kind == "server_error"
    assert "before the reply was complete" in str(error)


async def test_a_silent_server_times_out(connect, provider, api, mock_clock):
    provider.script(Say("Wait", hold=threading.Event()))
    model, spoke = connect(api, block={"timeoutSeconds": 7}), trio.Event()

    async def pass_time():
        await spoke.wait()
        while True:
            mock_clock.jump(8)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_time)
        error = await failure(model, on_text=lambda text: spoke.set())
        nursery.cancel_scope.cancel()
    assert error.kind == "timeout"
    assert "7 s" in str(error)
    assert "timeoutSeconds" in str(error)


async def test_a_cancelled_call_ends_at_once_and_leaves_the_next_one_clean(connect, provider, api):
    provider.script(Say("Wait", hold=threading.Event()))
    model = connect(api)
    with trio.CancelScope() as scope:
        await ask(model, on_text=lambda text: scope.cancel())
    assert scope.cancelled_caught
    assert (await ask(model, "again")).text == "re: again"


async def test_an_endless_reply_is_refused(connect, provider, api, monkeypatch):
    monkeypatch.setattr(stream, "MAX_STREAM_BYTES", 1000)
    provider.script(Say("word " * 5000, hold=threading.Event()))
    error = await failure(connect(api))
    assert (error.kind, error.waiting_helps) == ("server_error", False)


async def test_an_overflow_inside_a_stream_passes_on_the_counts(connect, provider, api):
    error = {"message": "prompt is too long: 9000 tokens > 8192 maximum"}
    event = json.dumps({"error": error}).encode() + b"\n" if api == "ollama" else sse(error=error)
    provider.script(Raw([event]))
    error = await failure(connect(api))
    assert (error.kind, error.attempted_tokens, error.limit_tokens) == ("overflow", 9000, 8192)


async def test_an_error_under_status_200_is_read(connect, provider, api):
    provider.script(Fail(200, {"error": {"message": "No.", "code": 402}}))
    assert (await failure(connect(api))).kind == "billing"


async def test_a_web_page_points_at_the_base_url(connect, provider, api):
    provider.script(Raw([b"<!doctype html>\n<title>Welcome</title>"]))
    assert "models.providers.mock.baseUrl" in str(await failure(connect(api)))


async def test_a_wrong_key_is_named_and_never_repeated(connect, provider, api):
    provider.api_key = "right"
    error = await failure(connect(api, block={"apiKey": "hunter2-hunter2"}))
    assert error.kind == "auth"
    assert str(error) == (
        f"mock/mock at 127.0.0.1:{provider.port} refused the API key (HTTP 401): "
        "Incorrect API key provided: [redacted]. Check models.providers.mock.apiKey."
    )


async def test_no_secret_or_control_character_of_a_provider_reaches_a_message(connect, provider):
    block = {
        "baseUrl": f"http://me:pass%21word@127.0.0.1:{provider.port}/v1?key=in-the-query",
        "headers": {"X-Token": "Token in-a-header"},
    }
    provider.script(Fail(400, "\x1b[2Jpass!word in-the-query in-a-header sk-ab****yz " + "x" * 999))
    message = str(await failure(connect(block=block)))
    assert message.count("[redacted]") == 4
    assert message.isprintable()
    assert len(message) < 700
    assert provider.paths == ["/v1/chat/completions?key=in-the-query"]


async def test_a_redirect_is_reported_and_not_followed(connect, provider):
    provider.script(Fail(308, headers={"location": f"{provider.origin}/v2"}))
    assert f"redirects to {provider.origin}/v2" in str(await failure(connect()))
    assert len(provider.requests) == 1


async def test_a_lone_surrogate_is_sent_as_the_replacement_character(connect, provider, api):
    assert (await ask(connect(api), "a\ud83eb", system="\ud83e")).text == "re: a\ufffdb"


async def test_a_request_is_a_prefix_of_the_next(connect, provider, api):
    model = connect(api)
    history = [UserMessage("one"), said_by(model, Text("two")), UserMessage("three")]
    for length in (1, 3):
        await ask(model, *history[:length], system="Be brief.", tools=[FIND])
    marker = b',"cache_control":{"type":"ephemeral"}'
    first, second = (raw.replace(marker, b"") for raw in provider.raw_requests)
    assert second.startswith(first.removesuffix(b"]}"))


async def test_a_model_without_vision_is_told_that_an_image_was_there(connect, provider, api):
    await ask(connect(api, input=["text"]), UserMessage((Image("QUJD", "image/png"),)))
    assert b"QUJD" not in provider.raw_requests[0]
    assert b"An image was left out" in provider.raw_requests[0]


async def thoughtful_call(model, provider):
    provider.script(Say("visible", [("find", {})], thinking="private", signature="c2ln"))
    completion = await ask(model)
    provider.raw_requests.clear()
    return completion.content, ToolResultMessage("done", completion.content[-1].id)


async def test_thinking_of_another_model_or_an_abort_is_left_out(connect, provider, api):
    model = connect(api)
    blocks, result = await thoughtful_call(model, provider)
    for author in (
        AssistantMessage(blocks, api=api, provider="other", model="mock"),
        said_by(model, *blocks, stop_reason="aborted"),
        said_by(model, *blocks),
    ):
        await ask(model, "hi", author, result, "and?")
    assert [b"private" in raw for raw in provider.raw_requests] == [False, False, True]
    assert all(b"visible" in raw for raw in provider.raw_requests)


@pytest.mark.parametrize(
    "refusal",
    [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        {"error": {"code": "invalid_encrypted_content", "message": "It cannot be verified."}},
    ],
)
async def test_a_refused_signature_costs_one_retry_and_later_turns_none(
    connect, provider, api, refusal
):
    model = connect(api)
    blocks, result = await thoughtful_call(model, provider)
    provider.script(Fail(400, refusal))
    for _ in range(2):
        await ask(model, "hi", said_by(model, *blocks), result, "and?")
    assert [b"private" in raw for raw in provider.raw_requests] == [True, False, False]


@pytest.mark.parametrize(
    "refusal", [Fail(400, "image exceeds 5 MB maximum: 7340032 bytes > 5242880 bytes"), Fail(413)]
)
async def test_a_refused_image_costs_one_retry_and_spares_the_others(
    connect, provider, api, refusal
):
    provider.script(refusal)
    model = connect(api)
    pictures = UserMessage((Image("A" * (7 << 20), "image/png"), Image("QUJD", "image/png")))
    for _ in range(2):
        await ask(model, pictures)
    assert [len(raw) > 1 << 20 for raw in provider.raw_requests] == [True, False, False]
    assert all(b"QUJD" in raw for raw in provider.raw_requests)


async def test_an_output_budget_that_fills_the_window_is_lowered_once(connect, provider, api):
    refusal = Fail(
        400,
        "This model's maximum context length is 32768 tokens. However, you requested 33068 tokens "
        "(300 in the messages, 32768 in the completion).",
    )
    provider.script(refusal, "Fine.", refusal, refusal)
    model = connect(api)
    await ask(model, max_output_tokens=32_768)
    assert 16_000 < budget_of(provider.requests[1]) <= 32_468
    assert (await failure(model, max_output_tokens=32_768)).kind == "bad_request"
    assert len(provider.requests) == 4


async def test_a_history_that_leaves_no_room_for_a_reply_is_an_overflow(connect, provider):
    provider.script(
        Fail(400, "input length and `max_tokens` exceed context limit: 8100 + 4096 > 8192")
    )
    assert (await failure(connect(), max_output_tokens=4096)).kind == "overflow"


async def test_a_models_output_cap_is_remembered(connect, provider, api):
    provider.script(Fail(400, "max_tokens is too large: 20480. This model supports at most 16384."))
    model = connect(api)
    for _ in range(2):
        await ask(model, max_output_tokens=20_480)
    assert list(map(budget_of, provider.requests)) == [20_480, 16_384, 16_384]


async def test_a_model_that_lacks_tools_and_thinking_answers_without(connect, provider, caplog):
    provider.script(Fail(400, "m does not support tools"), Fail(400, "m does not support thinking"))
    model = connect("ollama")
    for _ in range(2):
        await ask(model, tools=[FIND], thinking_level="high")
    sent = [("tools" in body, "think" in body) for body in provider.requests]
    assert sent == [(True, True), (False, True), (False, False), (False, False)]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


async def test_a_local_server_tells_its_window_unless_the_config_does(connect, provider, api):
    provider.documents = {
        "/v1/models": {"data": [{"id": "any.gguf", "meta": {"n_ctx": 4096}}]},
        "/api/ps": {"models": [{"name": "mock:latest", "context_length": 4096}]},
    }
    unset, configured = connect(api, contextWindow=None), connect(api, contextWindow=9000)
    await ask(unset)
    await ask(configured)
    assert (unset.info.context_window, configured.info.context_window) == (4096, 9000)
