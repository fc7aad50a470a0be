from tests.compaction.conversations import FakeNotes
from turnkeeper.compaction.notes import MAX_ANSWER_CHARS, memory_tools
from turnkeeper.tools.context import ToolContext
from turnkeeper.transcript.messages import ToolCall

TODAY = "2027-01-02"


async def call(notes, name, **arguments):
    tool = {tool.name: tool for tool in memory_tools(notes, TODAY, writable=True)}[name]
    return await tool.answer(ToolCall("a", name, arguments), ToolContext("key", "main", "run"))


async def test_a_note_is_added_to_todays_whatever_else_the_model_asks():
    notes = FakeNotes({TODAY: "boiler serviced\n"})
    await call(notes, "memory_append", text="bins on Friday", date="../other")
    assert notes.notes == {TODAY: "boiler serviced\nbins on Friday\n"}


async def test_a_blank_or_endless_note_is_refused():
    notes = FakeNotes()
    for text in (" ", "x" * 100_000):
        assert (await call(notes, "memory_append", text=text)).is_error
    assert not notes.notes


async def test_each_session_has_tools_for_its_own_notes():
    mine, theirs = FakeNotes({TODAY: "locker 4471"}), FakeNotes()
    assert "4471" in (await call(mine, "memory_read")).text
    assert "4471" not in (await call(theirs, "memory_read")).text


async def test_notes_are_read_by_date_and_an_answer_is_bounded():
    notes = FakeNotes({"2027-01-01": "old line\n" * 5000, TODAY: "new line\n"})
    assert (await call(notes, "memory_read", date=TODAY)).text == f"{TODAY}: new line"
    latest = (await call(notes, "memory_read")).text
    assert latest.endswith("new line")
    assert "There is more" in latest
    assert len(latest) <= MAX_ANSWER_CHARS


async def test_search_puts_the_best_line_first_and_reads_chinese():
    notes = FakeNotes({"2027-01-01": "Bins on Friday\n鍋爐已經保養\n", TODAY: "Gym on Friday\n"})
    found = (await call(notes, "memory_search", query="friday bins?")).text
    assert found == f"2027-01-01: Bins on Friday\n{TODAY}: Gym on Friday"
    assert "鍋爐" in (await call(notes, "memory_search", query="鍋爐何時修的")).text
    assert (await call(notes, "memory_search", query=".*")).text == "No note matches."
