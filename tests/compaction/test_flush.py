import pytest

from tests.compaction.conversations import (
    FakeModel,
    FakeNotes,
    calls,
    chat,
    context_of,
    never,
    prose,
    size_of,
    text_of,
    user,
)
from turnkeeper.clock import Clock
from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.flush import flush_due, run_flush
from turnkeeper.config.schema import CompactionConfig, MemoryFlushConfig
from turnkeeper.errors import CompactionError, DiskFullError, ModelError
from turnkeeper.models.model import Completion
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import tool
from turnkeeper.turn.loop import TurnSpec

TODAY = "2027-01-02"
SAVE = Completion(
    calls("a", name="memory_append", arguments={"text": "bins on Friday"}).content, "toolUse"
)


@tool
def post_parcel() -> None:
    """Post a parcel."""


def is_due(window=100_000, settings=None, **state):
    config = CompactionConfig(memory_flush=MemoryFlushConfig(**settings or {}))
    fresh = {
        "context_tokens": 10,
        "transcript_bytes": 5000,
        "compaction_count": 0,
        "flushed_at_count": None,
        "failures": 0,
        "compacting": False,
    }
    return flush_due(config, Budget.of(window, config), **fresh | state)


async def flush(model, messages=None, notes=None, **settings):
    turn = TurnSpec(
        models=[model],
        system="Be kind.",
        tools=[post_parcel],
        context=ToolContext("key", "main", "run"),
        clock=Clock(),
    )
    config = CompactionConfig(memory_flush=MemoryFlushConfig(**settings))
    context = context_of(messages or chat(3))
    return await run_flush(turn, context, config, notes or FakeNotes(), TODAY)


def test_a_flush_is_due_from_the_soft_threshold():
    assert not is_due(context_tokens=75_999)
    assert is_due(context_tokens=76_000)


def test_a_small_window_does_not_flush_at_its_first_message():
    assert not is_due(2048, context_tokens=500)
    assert is_due(2048, context_tokens=1500)


def test_each_cycle_has_one_flush_and_it_precedes_the_summary():
    flushed_at = None
    for count in range(4):
        assert is_due(compaction_count=count, flushed_at_count=flushed_at, compacting=True)
        flushed_at = count
        assert not is_due(compaction_count=count, flushed_at_count=flushed_at, compacting=True)


def test_a_large_transcript_forces_a_flush():
    assert is_due(settings={"force_flush_transcript_bytes": 5000})
    assert not is_due(settings={"force_flush_transcript_bytes": 5001})


def test_a_flush_that_is_off_or_keeps_failing_is_not_due():
    assert not is_due(settings={"enabled": False}, compacting=True)
    assert is_due(failures=2, compacting=True)
    assert not is_due(failures=3, compacting=True)


async def test_the_model_sees_the_conversation_and_saves_beside_what_is_there():
    model, notes = FakeModel(SAVE, "Saved it!"), FakeNotes({TODAY: "boiler serviced\n"})

    assert await flush(model, notes=notes)

    assert notes.notes[TODAY] == "boiler serviced\nbins on Friday\n"
    first, second = model.requests
    assert first.messages[:-1] == chat(3)
    assert TODAY in first.messages[-1].text
    assert "NO_REPLY" in first.system
    assert all(spec.name.startswith("memory_") for spec in first.tools)
    assert second.messages[-1].text == f"Saved under {TODAY}."


async def test_the_prompts_can_be_replaced():
    model = FakeModel("NO_REPLY")
    await flush(model, prompt="Write memory/YYYY-MM-DD.md.", system_prompt="Hush.")
    [request] = model.requests
    assert request.messages[-1].text == f"Write memory/{TODAY}.md."
    assert request.system.startswith("Be kind.")
    assert request.system.endswith("Hush.")


async def test_a_context_over_the_window_is_made_to_fit():
    model = FakeModel(SAVE, "NO_REPLY", window=2048, max_output_tokens=2048)
    await flush(model, [*chat(100), user(f"{prose(9000)} Bins go out on Friday.")])
    for request in model.requests:
        assert size_of(request) <= 2048
        assert "answer 99." in text_of(request)
        assert "Bins go out on Friday." in text_of(request)


async def test_after_an_overflow_it_goes_on_with_less_and_saves_nothing_twice():
    model, notes = FakeModel(SAVE, ModelError("overflow", "Too long."), "NO_REPLY"), FakeNotes()
    await flush(model, chat(20), notes)
    assert size_of(model.requests[2]) < size_of(model.requests[1]) * 0.7
    assert notes.notes[TODAY] == "bins on Friday\n"


async def test_a_model_without_tools_is_not_called():
    model = FakeModel(supports_tools=False)
    assert not await flush(model)
    assert not model.requests


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (ModelError("auth", "No key."), "No key"),
        (ModelError("overflow", "Too long."), "Too long"),
        (never, "No answer within 180 s"),
        (SAVE, "kept calling"),
    ],
)
async def test_a_failed_flush_says_why(answer, cause, autojump_clock):
    with pytest.raises(CompactionError, match=cause):
        await flush(FakeModel(answer), chat(30))


async def test_a_note_that_could_not_be_saved_fails_the_flush():
    class FullDisk(FakeNotes):
        async def append(self, name, text):
            raise DiskFullError("No space left.")

    with pytest.raises(CompactionError, match="DiskFullError"):
        await flush(FakeModel(SAVE, "NO_REPLY"), notes=FullDisk())
