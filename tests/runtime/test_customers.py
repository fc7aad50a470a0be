"""A customer is one thing: linked, exported and erased."""

import json

import pytest

import turnkeeper
from tests.gateway.peers import ClosedError, serving
from tests.world import say
from turnkeeper import Inbound, InvalidRequestError
from turnkeeper.runtime.handles import export

WEB, PHONE, STRANGER = Inbound("web", "555"), Inbound("whatsapp", "447"), Inbound("telegram", "555")


async def knows(world, runtime, chat):
    await say(runtime.route(chat), "Where do I live?")
    return any("PINEAPPLE" in text for text in world.sent())


async def test_a_link_joins_one_persons_chats_outlives_a_restart_and_can_be_undone(world):
    async with world.open() as runtime:
        await say(runtime.route(WEB), "I live at PINEAPPLE Street")
        await runtime.link("bob", WEB, PHONE)
    async with world.open() as runtime:
        assert runtime.route(PHONE).key == "agent:main:person:direct:bob"
        assert await knows(world, runtime, PHONE)
        for other in (STRANGER, Inbound("person", "bob"), Inbound("web", "555", "group")):
            assert not await knows(world, runtime, other)
        assert await runtime.unlink(PHONE) == 1
        assert not await knows(world, runtime, PHONE)
        assert await knows(world, runtime, WEB)


async def test_a_link_that_could_leak_is_refused_whole(world):
    async with world.open() as runtime:
        await runtime.link("bob", WEB)
        await runtime.link("Bob", STRANGER)
        assert runtime.route(WEB).key != runtime.route(STRANGER).key
        for person, chats, why in (
            ("eve", (PHONE, WEB), "linked to 'bob'"),
            ("eve", (PHONE, Inbound("slack", "general", "channel")), "direct"),
            (" ", (PHONE,), "blank"),
            ("eve", (), "at least one"),
        ):
            with pytest.raises(InvalidRequestError, match=why):
                await runtime.link(person, *chats)
        assert runtime.route(PHONE).key == "agent:main:whatsapp:direct:447"


@turnkeeper.tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return "Done."


async def leave_traces(world, site):
    """Returns the words that bob has left in every kind of place, and his connection."""
    runtime, admin = site.runtime, await site.connect()
    await say(runtime.route(PHONE), "BOB_BEFORE_LINK", sender="447")
    await runtime.link("bob", WEB, PHONE)
    chat = runtime.route(WEB)
    first = await (await chat.send("Hello", metadata={"note": "BOB_METADATA"})).reply()
    await say(chat, "BOB_LEFT_BRANCH")
    await chat.navigate(first.message_id, summary=False)
    await chat.reset()
    await runtime.storage.notes(chat.key, None).append("2027-01-02", "BOB_NOTE")
    world.model.script.append(turnkeeper.testing.call("refund", order="BOB_WAIT"))
    await say(chat, "Refund it")
    await runtime.session("subagent:x").create(spawned_by=chat.key)
    await say(runtime.session("subagent:x"), "BOB_CHILD")
    sender = {"id": "bob", "name": "BOB_TOKEN"}
    made = await admin.call("tokens.create", sessions="app:bob:*", sender=sender)
    await admin.call("tokens.create", sessions="*", sender={"id": "bob"})  # Too wide to be his.
    guest = await site.connect(auth={"token": made["secret"]})
    await guest.turn("BOB_DELETED", key="app:bob:1")
    await guest.call("sessions.delete", key="app:bob:1")
    await say(runtime.route(STRANGER), "MANGO")
    await say(runtime.session("app:bobby:1"), "MANGO")
    places = "BEFORE_LINK METADATA LEFT_BRANCH NOTE WAIT CHILD TOKEN DELETED"
    return [f"BOB_{place}" for place in places.split()], admin, guest


async def test_an_export_has_everything_of_the_person_and_nothing_else(world, monkeypatch):
    monkeypatch.setattr(export, "PAGE_CHARS", 4000)
    async with serving(world, tools=[refund]) as site:
        words, admin, _ = await leave_traces(world, site)
        for format_ in ("json", "markdown"):
            text = await site.runtime.export("bob", format_)
            assert [word for word in words if word not in text] == []
            assert "MANGO" not in text
        pages = [await admin.call("customers.export", what="bob")]
        while cursor := pages[-1].get("cursor"):
            pages.append(await admin.call("customers.export", what="bob", cursor=cursor))
        document = json.loads("".join(page["text"] for page in pages))
        assert len(pages) > 1
        assert document["sessions"] == json.loads(await site.runtime.export("bob"))["sessions"]
        assert [len(each["waits"]) for each in document["sessions"]] == [0, 1, 0, 0]


async def test_erasing_a_person_leaves_only_amounts_with_no_name(world):
    async with serving(world, tools=[refund]) as site:
        runtime, (_, admin, guest) = site.runtime, await leave_traces(world, site)
        spent = (await runtime.usage()).total
        erased = await admin.call("customers.erase", what="bob")
        assert (len(erased["sessions"]), erased["revokedTokens"], erased["forks"]) == (4, 2, [])
        with pytest.raises(ClosedError):
            await guest.until(lambda frame: False)
        with pytest.raises(InvalidRequestError, match="no trace"):
            await runtime.holdings("bob")
        report = await runtime.usage("sender")
        assert report.total == spent
        assert {each.name for each in report.groups} == {"(erased)", "telegram:555", ""}
        assert "BOB_" not in await runtime.export("*")
        assert len((await runtime.holdings("*")).sessions) == 2
        assert runtime.route(PHONE).key == "agent:main:whatsapp:direct:447"
        files = [path for path in world.state.rglob("*") if path.is_file()]
        assert [
            p.name for p in files for word in (b"BOB_", b"whatsapp") if word in p.read_bytes()
        ] == []


async def test_a_pattern_takes_only_the_tokens_that_reach_no_further(world):
    async with serving(world) as site:
        runtime, admin = site.runtime, await site.connect()
        for pattern in ("web:u17:*", "web:u17:one", "web:*"):
            await admin.call("tokens.create", sessions=pattern)
        for key in ("web:u17:one", "web:u17:two", "web:u170:one"):
            await say(runtime.session(key), "Hi")
        erased = await runtime.erase("web:u17:*")
        assert (len(erased.sessions), erased.revoked_tokens) == (2, 2)
        left = await runtime.holdings("web:*")
        assert (left.sessions, len(left.tokens)) == (("agent:main:web:u170:one",), 1)


async def test_a_name_that_is_both_a_session_and_a_person_is_refused(world):
    async with world.open() as runtime:
        await say(runtime.session("bob"), "Hi")
        await runtime.link("bob", WEB)
        with pytest.raises(InvalidRequestError, match="agent:main:bob or person:bob"):
            await runtime.erase("bob")
        assert (await runtime.erase("person:bob")).sessions == ()
        assert (await runtime.holdings("bob")).sessions == ("agent:main:bob",)


@pytest.mark.files
async def test_damaged_lines_and_markup_stay_text(world):
    world.seed([b"not json \xff\n", b"\n"])
    async with world.open() as runtime:
        await say(runtime.session(), "Hi\r# Heading\n<script>")
        (transcript,) = json.loads(await runtime.export("main"))["sessions"][0]["transcripts"]
        assert transcript["entries"][1] == "not json \ufffd"
        lines = (await runtime.export("main", "markdown")).splitlines()
        assert {"    # Heading", "    <script>"} <= set(lines)


async def test_linking_again_brings_back_nothing_that_was_deleted(world):
    async with world.open() as runtime:
        await say(runtime.route(WEB), "I live at PINEAPPLE Street")
        await runtime.link("bob", WEB)
        await runtime.route(WEB).delete()
        await runtime.link("bob", WEB, PHONE)
        assert not await knows(world, runtime, PHONE)
