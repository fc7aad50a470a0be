import pytest

from tests.models.setting import ask, said_by
from turnkeeper.transcript.messages import Image, Text, ToolCall, ToolResultMessage, UserMessage


async def test_a_request_has_ollamas_shape_and_forbids_truncation(connect, provider):
    model = connect("ollama", contextWindow=8192)
    await ask(
        model,
        UserMessage((Text("look"), Image("QUJD", "image/png"))),
        said_by(model, ToolCall("c", "find", {"n": 1})),
        ToolResultMessage("ok", "c", "find"),
        system="Be brief.",
        max_output_tokens=99,
    )
    call = {"id": "c", "function": {"name": "find", "arguments": {"n": 1}}}
    assert provider.requests[0] == {
        "model": "mock",
        "stream": True,
        "truncate": False,
        "shift": False,
        "options": {"num_ctx": 8192, "num_predict": 99},
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "look", "images": ["QUJD"]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "ok", "tool_name": "find", "tool_call_id": "c"},
        ],
    }


async def test_a_guessed_window_is_not_imposed_on_the_server(connect, provider):
    await ask(connect("ollama", contextWindow=None))
    assert "options" not in provider.requests[0]


@pytest.mark.parametrize(
    ("model_id", "level", "think"),
    [("qwen3", "high", True), ("qwen3", "off", False), ("gpt-oss:20b", "minimal", "low")],
)
async def test_only_models_that_take_a_level_are_sent_one(
    connect, provider, model_id, level, think
):
    await ask(connect("ollama", id=model_id), thinking_level=level)
    assert provider.requests[0]["think"] == think
