"""Each API against a real server, with no window in the config."""

import pytest

from tests.model_servers import MODEL, llama_server, ollama
from tests.models.setting import FIND, ask, catalog_of, failure, said_by
from turnkeeper.transcript.messages import Image, Text, ToolCall, ToolResultMessage, UserMessage

pytestmark = pytest.mark.real_model

WINDOW = 512
TOO_LONG = "The tide came in and the boats went out. " * 100
PIXEL = Image(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==",
    "image/png",
)


@pytest.fixture(scope="module")
def providers():
    with llama_server(WINDOW) as llama, ollama(WINDOW) as own:
        yield {
            "openai-completions": {"baseUrl": f"{llama}/v1"},
            "openai-responses": {"baseUrl": f"{llama}/v1", "api": "openai-responses"},
            "anthropic-messages": {"baseUrl": llama, "api": "anthropic-messages"},
            "ollama": {"baseUrl": own},
        }


@pytest.fixture(params=["openai-completions", "openai-responses", "anthropic-messages", "ollama"])
def api(request):
    return request.param


@pytest.fixture
async def models(providers):
    catalog, agent = catalog_of(providers)
    yield {api: catalog.resolve(f"{api}/{MODEL}", agent) for api in providers}
    await catalog.aclose()


async def test_a_reply_streams_with_usage_and_the_window_is_learnt(models, api):
    pieces = []
    completion = await ask(
        models[api], "Count from one to ten.", on_text=pieces.append, max_output_tokens=16
    )
    assert len(pieces) > 1
    assert completion.text == "".join(pieces)
    assert 10 < completion.usage.prompt_tokens < 80
    assert 1 < completion.usage.output <= 16
    assert models[api].info.context_window == WINDOW


async def test_a_reply_that_the_limit_cut_says_so(models, api):
    completion = await ask(models[api], "Tell a long story about a dragon.", max_output_tokens=16)
    assert (completion.stop_reason, completion.usage.output) == ("length", 16)


async def test_a_history_that_is_too_long_is_refused_and_not_cut(models, api):
    model = models[api]
    error = await failure(model, TOO_LONG, said_by(model, Text("I see.")), "And?")
    assert error.kind == "overflow"
    assert model.info.context_window == WINDOW
    if api != "ollama":
        assert error.attempted_tokens > error.limit_tokens == WINDOW


async def test_tools_pictures_and_thinking_do_not_stop_a_model_that_lacks_them(models, api):
    model = models[api]
    completion = await ask(
        model,
        "Where is my order?",
        said_by(model, ToolCall("call|1", "find", {"number": 1})),
        ToolResultMessage("It is in Oslo.", "call|1", "find"),
        said_by(model, Text("In Oslo.")),
        UserMessage((Text("Say hello."), PIXEL)),
        tools=[FIND],
        thinking_level="low",
        max_output_tokens=16,
    )
    assert completion.content


async def test_a_conversation_moves_across_the_apis_and_earlier_turns_are_cached(models):
    history, usages = [], []
    for model in models.values():
        for _ in range(2):
            history.append(f"Name a fruit, number {len(history)}.")
            completion = await ask(model, *history, system="Be brief.", max_output_tokens=12)
            history.append(said_by(model, *completion.content))
            usages.append(completion.usage)
    prompts = [usage.prompt_tokens for usage in usages]
    assert prompts[:6] == sorted(set(prompts[:6]))
    assert prompts[7] > prompts[6] > prompts[4]
    assert all(usages[at].cache_read >= prompts[at - 1] - 1 for at in range(1, 6))


async def test_a_model_that_ollama_lacks_says_how_to_get_it(providers):
    catalog, agent = catalog_of(environ={"OLLAMA_HOST": providers["ollama"]["baseUrl"]})
    error = await failure(catalog.resolve("ollama/absent", agent))
    await catalog.aclose()
    assert error.kind == "model_not_found"
    assert "ollama pull absent" in str(error)
