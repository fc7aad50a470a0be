"""Transcripts as crashes, editors and older versions leave them."""

import json

import pytest

from tests.world import entry, exchange, lines, say, texts
from turnkeeper import InvalidRequestError, RunFailedError
from turnkeeper.storage.format import lines as storage_lines
from turnkeeper.storage.format import reader
from turnkeeper.testing import InlineDisk
from turnkeeper.transcript import parse


def ids(count):
    return [f"m{n}" for n in range(count)]


async def sent_after(world, text="probe"):
    async with world.open() as runtime:
        await say(runtime.session(), text)
    return world.sent()[:-1]


async def test_a_torn_last_line_is_kept_and_nothing_is_glued_to_it(world, caplog):
    path = world.seed([*exchange(4), b'{"type":"message","id":"m4","par'])
    before = path.read_bytes()
    assert await sent_after(world, "new") == ids(4)
    assert await sent_after(world) == [*ids(4), "new", "re: new"]
    assert path.read_bytes().startswith(before + b"\n{")
    assert "damaged line" in caplog.text


@pytest.mark.parametrize("parents", [{5: "nowhere"}, {5: "m6", 6: "m5"}, {5: "m5"}])
async def test_a_broken_chain_is_reported_and_loses_no_history(world, caplog, parents):
    entries = exchange(9)
    for at, parent in parents.items():
        entries[at]["parentId"] = parent
    world.seed(entries)
    assert await sent_after(world) == ids(9)
    assert "parent of entry 'm5' is missing" in caplog.text


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n  \n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'"role"', b'"timestamp": 1.0, "role"'),
        lambda data: data.replace(b'"role"', b'"timestamp": "noon", "usage": [], "role"'),
        lambda data: data + b"\0" * 100,
    ],
)
async def test_a_file_as_people_save_it_reads_like_a_clean_one(world, resave):
    path = world.seed(exchange(4))
    path.write_bytes(resave(path.read_bytes()))
    assert await sent_after(world, "new") == ids(4)
    assert await sent_after(world) == [*ids(4), "new", "re: new"]


async def test_a_lone_surrogate_reaches_the_model_as_a_replacement(world):
    path = world.seed([entry("a", None, "user", "half \ud83e, whole \U0001f914, text \\ud83e")])
    assert await sent_after(world) == ["half \ufffd, whole \U0001f914, text \\ud83e"]
    assert b"half \\ud83e" in path.read_bytes()


async def test_orphans_stay_in_the_file_and_out_of_the_request(world):
    half = [{"type": "toolCall", "id": "x", "name": "read", "arguments": {}, "partialArgs": '{"p'}]
    path = world.seed(
        [
            entry("a", None, "user", "one"),
            entry("b", "a", "toolResult", "no call", toolCallId="gone"),
            entry("c", "b", "assistant", half, stopReason="aborted"),
            entry("d", "c", "toolResult", "of the aborted call", toolCallId="x"),
            entry("e", "d", "user", "two"),
        ]
    )
    before = path.read_bytes()
    assert await sent_after(world) == ["one", "two"]
    assert path.read_bytes().startswith(before)


async def test_every_kind_of_entry_has_its_place(world):
    kinds = [
        {"type": "model_change", "provider": "p", "modelId": "m"},
        {"type": "thinking_level_change", "thinkingLevel": "off"},
        {"type": "custom", "customType": "state", "data": {"secret": 1}},
        {"type": "custom_message", "customType": "x", "content": "hidden", "display": False},
        {"type": "label", "targetId": "0", "label": "start"},
        {"type": "session_info", "name": "n"},
        {"type": "from_the_future", "what": "?"},
        {"type": "branch_summary", "summary": "elsewhere", "fromId": "0"},
        {"type": "message", "message": {"role": "hookMessage", "content": "hook", "display": True}},
        {
            "type": "message",
            "message": {"role": "bashExecution", "command": "ls", "output": "a.txt"},
        },
        {"type": "message", "message": {"role": "bashExecution", "excludeFromContext": True}},
        {"type": "message", "message": {"role": "alien", "content": "?"}},
        entry("", "", "user", [{"type": "audio"}, {"type": "text", "text": "heard"}]),
    ]
    world.seed(
        [{**k, "id": str(n), "parentId": str(n - 1) if n else None} for n, k in enumerate(kinds)]
    )
    sent = await sent_after(world)
    assert len(sent) == 5
    for text, part in zip(sent, ["hidden", "elsewhere", "hook", "a.txt", "heard"], strict=True):
        assert part in text


async def test_version_1_has_no_ids_and_counts_its_kept_entries(world):
    old = [{"type": "message", "message": each["message"]} for each in exchange(400, " pad" * 50)]
    path = world.seed(
        [*old, {"type": "compaction", "summary": "before", "firstKeptEntryIndex": 399}]
    )
    path.write_bytes(path.read_bytes().replace(b'"version": 3, ', b""))
    await sent_after(world, "new")
    summary, *rest = await sent_after(world)
    assert "before" in summary
    assert [text.split()[0] for text in rest] == ["m398", "m399", "new", "re:"]
    async with world.open() as runtime:
        page = await runtime.session().history(2, offset=403)
    assert [each.id for each in page.entries] == ["00000001", "00000002"]


class CountingDisk(InlineDisk):
    bytes_read = 0

    def read_at(self, fd, offset, count):
        self.bytes_read += len(data := super().read_at(fd, offset, count))
        return data


async def test_what_is_read_does_not_grow_with_the_file(world):
    costs = []
    for count in (1000, 10_000):
        summary = {
            "type": "compaction",
            "id": "c",
            "summary": "s",
            "firstKeptEntryId": f"m{count - 4}",
        }
        world.seed([*exchange(count, " pad" * 100), summary])
        async with world.open(disk=(disk := CountingDisk())) as runtime:
            assert len((await runtime.session().history(20)).entries) == 20
            await say(runtime.session(), "hi")
        costs.append(disk.bytes_read)
        assert len(world.sent()) == 6
    assert costs[1] <= costs[0] + 1000 < 100_000


async def test_pages_by_offset_share_one_scan_until_the_file_changes(world):
    path = world.seed(exchange(100))
    async with world.open(disk=(disk := CountingDisk())) as runtime:
        pages = [await runtime.session().history(10, offset) for offset in (0, 10, 95)]
        assert disk.bytes_read < 1.5 * path.stat().st_size
        assert [page.messages[0].text for page in pages] == ["m90", "m80", "m0"]
        assert [(page.has_more, page.total) for page in pages] == [(True, 100)] * 2 + [(False, 100)]
        await say(runtime.session(), "more")
        assert (await runtime.session().history(1, 0)).total == 102


@pytest.mark.parametrize(
    "row",
    [
        {"sessionFile": "../../../../outside.jsonl"},
        {"sessionId": "../../../../outside"},
        {"sessionFile": "sessions.json"},
    ],
)
async def test_no_row_names_a_file_outside_its_folder(world, row):
    outside = world.state.parent / "outside.jsonl"
    outside.write_text(secret := json.dumps(entry("a", None, "user", "secret")) + "\n")
    world.seed([], **row)
    assert await sent_after(world) == []
    assert outside.read_text() == secret
    assert (
        lines(world.rows()["agent:main:main"]["sessionFile"])[-1]["message"]["role"] == "assistant"
    )


async def test_a_link_in_place_of_a_transcript_is_not_followed(world):
    outside = world.state.parent / "outside.jsonl"
    world.seed(exchange(2)).rename(outside)
    (world.folder / "seeded.jsonl").symlink_to(outside)
    before = outside.read_bytes()
    async with world.open() as runtime:
        with pytest.raises(RunFailedError, match="links are not followed"):
            await say(runtime.session(), "hi")
    assert outside.read_bytes() == before


async def test_a_note_between_turns_is_shown_and_breaks_nothing(world):
    async with world.open() as runtime:
        await say(runtime.session(), "one")
        await runtime.session().inject("Back soon.", "status")
        await say(runtime.session(), "two")
        assert (await texts(runtime.session()))[2] == "[status]\n\nBack soon."
    assert world.sent() == ["one", "re: one", "two"]


async def test_thinking_is_left_out_of_the_tail_that_a_compaction_kept(world):
    def thought(text):
        return [
            {"type": "thinking", "thinking": "", "thinkingSignature": "s"},
            {"type": "text", "text": text},
        ]

    summary = {"type": "compaction", "id": "c", "summary": "s", "firstKeptEntryId": "a"}
    first = [entry("a", None, "user", "one"), entry("b", "a", "assistant", thought("kept"))]
    world.seed(
        [
            *first,
            summary,
            entry("d", "c", "user", "two"),
            entry("e", "d", "assistant", thought("later")),
        ]
    )
    assert (await sent_after(world))[1:] == ["one", "kept", "two", "later"]
    assert [len(message.blocks) for message in world.model.requests[0].messages[2::2]] == [1, 2]


async def test_a_line_past_the_limit_is_passed_over_and_never_written(world, monkeypatch, caplog):
    for module in (parse, reader, storage_lines):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 40_000)
    monkeypatch.setattr(reader, "SCAN_BYTES", 1000)
    entries = exchange(6)
    entries[2]["message"]["content"] = "x" * 200_000
    world.seed(entries)
    async with world.open() as runtime:
        session = runtime.session()
        for offset in (None, 0):
            page = await session.history(10, offset)
            assert [message.text for message in page.messages] == ["m0", "m1", "m3", "m4", "m5"]
        with pytest.raises(InvalidRequestError, match="at most 40,000 bytes"):
            await session.add_state("big", "x" * 50_000)
        with pytest.raises(InvalidRequestError, match="at most 33,554,432 bytes"):
            await session.send("\u4f1a" * 12_000_000)
        await say(session, "hi")
    assert "damaged line" in caplog.text


async def test_a_reader_is_told_once_of_a_message_that_it_cannot_be_shown(world, caplog):
    world.seed([entry("a", None, "USER", "shouted"), entry("b", "a", "assistant", "reply")])
    async with world.open() as runtime:
        assert await texts(runtime.session()) == await texts(runtime.session()) == ["reply"]
    assert caplog.text.count("1 damaged line") == 1


@pytest.mark.parametrize("limit", [1, 20, 50, 51, 120])
@pytest.mark.parametrize("hidden", [0, 30])
async def test_a_first_page_is_whole_however_many_lines_are_not_shown(world, limit, hidden):
    marks = [{"type": "custom", "id": f"c{n}"} for n in range(hidden)]
    world.seed([*exchange(400, " pad" * 100), *marks])
    async with world.open() as runtime:
        page = await runtime.session().history(limit)
    assert [each.id for each in page.entries] == ids(400)[-limit:]
    assert page.has_more


@pytest.mark.parametrize("back", [3, 30])
async def test_a_reader_names_the_byte_at_which_a_damaged_line_starts(world, caplog, back):
    entries = [*exchange(400, " pad" * 100), *({"type": "custom", "id": f"c{n}"} for n in range(9))]
    entries[-9 - back]["message"]["role"] = "SHOUTED"
    path = world.seed(entries)
    async with world.open() as runtime:
        await runtime.session().history(20)
    data = path.read_bytes()
    start = data.rindex(b"\n", 0, data.index(b"SHOUTED")) + 1
    assert f"the first is at byte {start}" in caplog.text
