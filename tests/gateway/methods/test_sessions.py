import json

import trio

from tests.gateway.peers import connected, serving, text_of
from tests.world import hang
from turnkeeper import ModelError
from turnkeeper.gateway import requests
from turnkeeper.protocol import messages
from turnkeeper.protocol.frames import ADMIN, WRITE


async def talk(peer, key, turns, filler=""):
    for number in range(turns):
        await peer.turn(f"m{number}{filler}", f"{key}{number}", key)


async def keys(peer, **params):
    rows = (await peer.call("sessions.list", **params))["sessions"]
    return [row["key"].removeprefix("agent:main:") for row in rows]


async def test_paging_back_gives_every_message_once_even_when_pages_are_cut(world, monkeypatch):
    async with connected(world) as peer:
        await talk(peer, "main", 6)
        everything = await peer.history()
        monkeypatch.setattr(messages, "MAX_PAGE_BYTES", 1500)
        page = await peer.call("chat.history", sessionKey="main", limit=5)
        found = page["messages"]
        assert len(found) < 5
        while page["hasMore"]:
            page = await peer.call(
                "chat.history", sessionKey="main", limit=5, offset=page["nextOffset"]
            )
            found = page["messages"] + found
    assert list(map(text_of, found)) == everything
    assert found[0]["__openclaw"]["seq"] == 1


async def test_reading_an_unknown_session_makes_none(world):
    async with connected(world) as peer:
        assert await peer.history("nothing") == []
        assert await peer.call("sessions.describe", key="nothing") == {"session": None}
        missing = await peer.call("chat.message.get", sessionKey="nothing", messageId="x")
        assert missing["unavailableReason"] == "not_found"
        assert (await peer.call("sessions.search", key="nothing", query="x"))["results"] == []
        assert await keys(peer) == []


async def test_an_answer_that_no_frame_can_hold_is_refused(world, monkeypatch):
    async with connected(world) as peer:
        await talk(peer, "main", 3)
        monkeypatch.setattr(requests, "MAX_FRAME_BYTES", 2000)
        assert "Ask for less" in await peer.refusal("chat.history", sessionKey="main")


async def test_a_note_is_shown_to_people_and_not_to_the_model(world):
    async with connected(world) as peer:
        await peer.turn("hi")
        made = await peer.call("chat.inject", sessionKey="main", message="aside", label="note")
        shown = await peer.ended(f"inject-{made['messageId']}")
        await peer.turn("again", "2")
        assert text_of(shown["message"]) == (await peer.history())[2] == "[note]\n\naside"
    assert "aside" not in "".join(world.sent())


async def test_lists_are_filtered_paged_and_pinned_first(world):
    async with connected(world) as peer:
        for key, changes in [("a", {"pinned": True}), ("b", {"archived": True}), ("c", {})]:
            await peer.call("sessions.patch", key=key, label=f"Label {key}", **changes)
        await trio.sleep(120)
        await peer.call("sessions.create", key="d", parentSessionKey="c")
        assert await keys(peer) == ["a", "d", "c"]
        assert await keys(peer, archived=True) == ["b"]
        assert await keys(peer, search="LABEL C") == await keys(peer, label="Label c") == ["c"]
        assert await keys(peer, activeMinutes=1) == await keys(peer, spawnedBy="c") == ["d"]
        assert await keys(peer, agentId="ghost") == []
        page = await peer.call("sessions.list", limit=1, offset=1)
        assert (page["totalCount"], page["nextOffset"], page["hasMore"]) == (3, 2, True)
        assert (await peer.call("sessions.resolve", label="Label b"))["key"] == "agent:main:b"
        assert await peer.call("sessions.resolve", key="e", allowMissing=True) == {"ok": False}


async def test_a_title_is_the_first_message_and_a_preview_the_last(world):
    async with connected(world) as peer:
        await talk(peer, "main", 12)
        wanted = {"includeDerivedTitles": True, "includeLastMessage": True}
        (row,) = (await peer.call("sessions.list", **wanted))["sessions"]
        previews = (await peer.call("sessions.preview", keys=["main", "no"], limit=1))["previews"]
    assert (row["derivedTitle"], row["lastMessagePreview"]) == ("m0", "re: m11")
    assert previews[0]["items"] == [{"role": "assistant", "text": "re: m11"}]
    assert previews[1]["status"] == "missing"


async def test_a_patch_answers_with_the_fields_that_we_do_not_know(world):
    world.folder.mkdir(parents=True)
    world.store.write_text(json.dumps({"agent:main:a": {"sessionId": "s", "theirs": ["\ud800"]}}))
    async with connected(world) as peer:
        entry = (await peer.call("sessions.patch", key="a", label="A"))["entry"]
    assert (entry["label"], entry["theirs"]) == ("A", ["\ufffd"])


async def test_a_writer_may_file_sessions_away_and_delete_only_those(world):
    async with serving(world) as site:
        peer = await site.connect(scopes=[WRITE])
        await peer.call("sessions.patch", key="a", label="A", unread=True)
        assert ADMIN in await peer.refusal("sessions.patch", key="a", label="B", model=None)
        assert ADMIN in await peer.refusal("sessions.delete", key="a")
        assert "not archived" in await peer.refusal("sessions.delete", key="a", archivedOnly=True)
        await peer.call("sessions.patch", key="a", archived=True)
        stale = await peer.ask("sessions.delete", key="a", archivedOnly=True, expectedSessionId="x")
        assert stale["error"]["details"]["reason"] == "session-changed"
        assert (await peer.call("sessions.delete", key="a", archivedOnly=True))["deleted"]


async def test_a_fork_has_its_parents_context_unless_that_is_running(world):
    async with connected(world) as peer:
        await peer.turn("hi")
        made = await peer.call("sessions.create", parentSessionKey="main", fork=True, task="go")
        await peer.ended(made["runId"])
        assert await peer.history(made["key"]) == ["hi", "re: hi", "go", "re: go"]
        world.model.script.append(hang)
        await peer.send("wait", "2")
        busy = await peer.ask("sessions.create", parentSessionKey="main", fork=True)
        assert busy["error"]["code"] == "UNAVAILABLE"


async def test_compacting_and_going_back_to_before_it(world):
    async with connected(world) as peer:
        await talk(peer, "main", 4, " filler" * 200)
        before = await peer.history()
        await peer.call("sessions.subscribe")
        world.model.otherwise = "We counted."
        done = await peer.call("sessions.compact", key="main")
        assert "We counted." in done["result"]["summary"]
        assert [e["phase"] for e in await peer.events("session.operation")] == ["start", "end"]
        assert (await peer.history())[-1] == "Compaction"
        assert not (await peer.call("sessions.compact", key="main"))["ok"]
        (made,) = (await peer.call("sessions.compaction.list", key="main"))["checkpoints"]
        which = {"key": "main", "checkpointId": made["checkpointId"]}
        whole = (await peer.call("sessions.compaction.get", **which))["checkpoint"]
        assert whole["summary"].startswith(made["summary"].removesuffix("…"))
        assert whole | {"summary": made["summary"]} == made
        branch = await peer.call("sessions.compaction.branch", **which)
        assert await peer.history(branch["key"]) == ["Compaction"]
        await peer.call("sessions.compaction.restore", **which, before=True)
        assert await peer.history() == before


async def test_a_summary_that_fails_says_why_and_changes_nothing(world):
    async with connected(world) as peer:
        await talk(peer, "main", 4, " filler" * 200)
        world.model.otherwise = ModelError("auth", "The key is wrong.")
        failed = await peer.call("sessions.compact", key="main")
        assert (failed["ok"], failed["compacted"]) == (False, False)
        assert "The key is wrong." in failed["reason"]
        assert len(await peer.history()) == 8


async def test_a_reset_sessions_past_is_searchable_until_it_is_erased(world):
    async with connected(world) as peer:
        await peer.turn("the walnut tree", key="a")
        await peer.call("sessions.reset", key="a")
        assert await peer.history("a") == []
        hits = (await peer.call("sessions.search", key="a", query="walnut"))["results"]
        assert "the walnut tree" in [hit["text"] for hit in hits]
        assert (await peer.call("sessions.erase", key="a"))["hadRow"]
        assert (await peer.call("sessions.search", key="a", query="walnut"))["results"] == []


async def test_a_dry_run_of_cleanup_removes_nothing(world):
    async with connected(world, {"session": {"maintenance": {"pruneAfter": "1h"}}}) as peer:
        await peer.turn("hi", key="old")
        await trio.sleep(7200)
        assert (await peer.call("sessions.cleanup", dryRun=True))["pruned"] == 1
        assert "fixDmScope" in await peer.refusal("sessions.cleanup", fixDmScope=True)
        assert await keys(peer) == ["old"]
        assert (await peer.call("sessions.cleanup"))["applied"]
        assert await keys(peer) == []
