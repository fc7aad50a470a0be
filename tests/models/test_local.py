import subprocess
import sys
from datetime import date

import pytest
import trio

from tests.models.setting import ask, catalog_of, failure, said_by
from turnkeeper.models import local
from turnkeeper.models.model import ToolSpec
from turnkeeper.transcript.messages import Text
from turnkeeper.turn.prompt import DEFAULT_PROMPT, system_prompt

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not local.is_installed(), reason="needs the extra `local`"),
]


@pytest.fixture
async def model():
    catalog, agent = catalog_of()
    await catalog.prepare(agent)
    yield catalog.chain(agent)[0]
    await catalog.aclose()


async def test_it_answers_from_knowledge_and_from_the_conversation(model):
    pieces = []
    completion = await ask(model, "What is the capital of France?", on_text=pieces.append)
    assert "Paris" in completion.text
    assert completion.text == "".join(pieces)
    assert (completion.stop_reason, len(pieces) > 1) == ("stop", True)

    history = "The code word is Biscuit.", said_by(model, Text("Nice!")), "What is the code word?"
    assert "Biscuit" in (await ask(model, *history, max_output_tokens=20)).text
    cut = await ask(model, "Tell a long story.", max_output_tokens=5)
    assert (cut.stop_reason, cut.usage.output) == ("length", 5)


@pytest.mark.parametrize(
    ("today", "said", "asked", "word"),
    [
        (date(2027, 1, 4), "The code word is Biscuit.", "What is the code word?", "Biscuit"),
        (date(2027, 2, 10), "Please remember the number 4417.", "Which number was it?", "4417"),
    ],
)
async def test_with_the_default_prompt_it_recalls_what_it_was_told(model, today, said, asked, word):
    options = {"system": system_prompt(DEFAULT_PROMPT, None, today), "max_output_tokens": 24}
    reply = said_by(model, Text((await ask(model, said, **options)).text))
    assert word in (await ask(model, said, reply, asked, **options)).text


async def test_overflow_has_the_real_count_and_text_never_becomes_a_control_token(model):
    words = await failure(model, " cat" * 5000)
    assert (words.kind, words.limit_tokens) == ("overflow", 4096)
    assert 5000 < words.attempted_tokens < 5050
    for markup in "<|end_of_text|>", "<tool_response>":
        assert (await failure(model, markup * 5000)).attempted_tokens > 2 * 5000


async def test_it_calls_a_tool_when_it_is_made_to_and_a_cut_call_is_left_out(model):
    order = {"type": "object", "properties": {"number": {"type": "string"}}}
    tools = [ToolSpec("find_order", "Look up an order.", order)]
    forced = await ask(model, "Hello, 1042.", tools=tools, tool_choice="find_order")
    assert (forced.stop_reason, forced.content[-1].name) == ("toolUse", "find_order")
    assert forced.content[-1].arguments == {"number": "1042"}
    cut = await ask(model, "Where is order 1042?", tools=tools, max_output_tokens=6)
    assert (cut.stop_reason, cut.content) == ("length", ())


async def test_an_abort_in_the_middle_of_a_reply_leaves_the_next_one_clean(model):
    with trio.CancelScope() as scope:
        await ask(model, "Tell a long story.", on_text=lambda text: scope.cancel())
    assert scope.cancelled_caught
    assert "Paris" in (await ask(model, "What is the capital of France?")).text


def test_a_program_that_dies_in_the_middle_of_a_reply_leaves_no_process():
    program = """
import os, trio
from tests.models.setting import ask, catalog_of
catalog, agent = catalog_of()
trio.run(lambda: ask(catalog.chain(agent)[0], "Tell a story.", on_text=lambda text: os._exit(7)))
"""
    # The worker shares the program's stderr, so this returns only once both have ended.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=900)
    assert ended.returncode == 7
    assert b"Traceback" not in ended.stderr


async def test_a_failed_download_names_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    catalog, agent = catalog_of()
    error = await failure(catalog.chain(agent)[0])
    assert (error.kind, error.waiting_helps) == ("unreachable", False)
    assert "huggingface.co/ibm-granite/granite-4.0-350m" in str(error)
