"""Whole conversations on real model servers."""

from itertools import pairwise

import pytest

import turnkeeper
from tests.model_servers import MODEL, llama_server, ollama
from tests.world import row_of, texts

pytestmark = pytest.mark.real_model

WINDOW = 1536
DIARY_TOKENS = 117  # One day's entry with its markup, as the servers count it.
PLANTS = ["basil", "mint", "thyme", "sage", "dill", "chives", "fennel", "parsley"]


def provider(api, origin, **model):
    base = f"{origin}/v1" if api.startswith("openai") else origin
    listed = {"id": MODEL, "maxTokens": 160, "compat": {"supportsTools": False}, **model}
    return {"baseUrl": base, "apiKey": "none", "api": api, "models": [listed]}


def settings(**providers):
    primary = f"{next(iter(providers))}/{MODEL}"
    defaults = {"model": primary}
    return {"models": {"providers": providers}, "agents": {"defaults": defaults}}


def summarises(when):
    """A tiny model's summaries are slow and often never end, so a hook writes most of them."""

    def summary(request):
        return "The user keeps a garden diary." if when(request) else None

    return [lambda api: api.on("session_before_compact", summary)]


def diary(day):
    notes = (f"The {plant} in bed {bed} was watered at noon." for bed, plant in enumerate(PLANTS))
    return f"Garden diary, day {day}. {' '.join(notes)} Name one plant, in one word."


async def talk_for_windows(session, windows):
    """Returns each reply's prompt size."""
    prompts, said = [], 0
    while said < windows * WINDOW:
        reply = await (await session.send(diary(len(prompts)))).reply()
        assert reply.text.strip()
        prompts.append(reply.usage.prompt_tokens)
        said += DIARY_TOKENS + reply.usage.output
    assert len(await texts(session)) >= 2 * len(prompts)
    return prompts


@pytest.mark.long
async def test_a_real_overflow_is_recovered_and_the_conversation_goes_on(tmp_path):
    with llama_server(WINDOW) as origin:
        config = settings(llama=provider("openai-completions", origin, contextWindow=32_000))
        plugins = summarises(lambda request: request.previous_summary)
        async with turnkeeper.open_runtime(tmp_path, config=config, plugins=plugins) as runtime:
            await talk_for_windows(runtime.session(), 3)
            first, *later = (await row_of(runtime.session())).compaction_checkpoints
    assert (first.reason, first.tokens_before > WINDOW) == ("overflow-retry", True)
    assert later


@pytest.mark.parametrize(
    ("server", "api"),
    [
        (llama_server, "openai-responses"),
        pytest.param(llama_server, "anthropic-messages", marks=pytest.mark.long),
        pytest.param(ollama, "ollama", marks=pytest.mark.long),
    ],
)
async def test_several_windows_pass_with_nothing_truncated(tmp_path, server, api, caplog):
    with server(WINDOW) as origin:
        config = settings(real=provider(api, origin, contextWindow=WINDOW))
        plugins = summarises(lambda request: True)
        async with turnkeeper.open_runtime(tmp_path, config=config, plugins=plugins) as runtime:
            prompts = await talk_for_windows(runtime.session(), 3)
            compactions = (await row_of(runtime.session())).compaction_count
    assert compactions >= 2
    assert 0 < min(prompts) <= max(prompts) < WINDOW
    # A prompt is larger than the one before it, unless a summary came between.
    assert sum(after <= before for before, after in pairwise(prompts)) <= compactions
    assert "truncat" not in caplog.text


@pytest.mark.long
async def test_one_session_moves_across_all_three_apis_and_its_past_is_cached(tmp_path):
    with llama_server(2048) as llama, ollama(2048) as other:
        config = settings(
            a=provider("openai-completions", llama),
            b=provider("anthropic-messages", llama),
            c=provider("ollama", other, contextWindow=2048),
        )
        async with turnkeeper.open_runtime(tmp_path, config=config) as runtime:
            usages = []
            for day, name in enumerate("aabbca"):
                await runtime.session().patch(model=f"{name}/{MODEL}")
                reply = await (await runtime.session().send(diary(day)[:150])).reply()
                assert reply.model == f"{name}/{MODEL}"
                usages.append(reply.usage)
    prompts = [usage.prompt_tokens for usage in usages]
    assert prompts == sorted(set(prompts))
    assert usages[1].cache_read >= prompts[0] - 5
    assert usages[3].cache_read >= prompts[2] - 5
