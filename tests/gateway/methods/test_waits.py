"""Waits over the wire: who sees them, and who may settle them."""

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from turnkeeper.protocol.frames import READ, WRITE
from turnkeeper.testing import call

OWN = "agent:main:web:u1:chat"


@pytest.fixture
def shop(world):
    """Three tools that wait, and the calls that ran."""
    ran = []

    def tool(name, **options):
        async def function(dollars: int) -> str:
            ran.append((name, dollars))
            return "Done."

        return turnkeeper.tool(name=name, **options)(function)

    tools = [
        tool("refund", approval=True),
        tool("buy", approval="user"),
        tool("job", deferred=True),
    ]
    return tools, ran


async def guest(site, admin, sender, sessions):
    made = await admin.call("tokens.create", sessions=sessions, sender={"id": sender})
    return await site.connect(auth={"token": made["secret"]})


def told(peer):
    waits = [frame["payload"]["wait"] for frame in peer.seen if frame.get("event") == "wait"]
    return [(wait["tool"], wait["status"]) for wait in waits]


async def test_an_admin_lists_settles_and_hears_of_every_kind(world, shop):
    tools, ran = shop
    world.model.script += [[call("refund", dollars=1), call("refund", dollars=2)], "Asked."]
    world.model.script += [call("job", dollars=3), "Started."]
    async with serving(world, tools=tools) as site:
        admin = await site.connect()
        first, second = (await admin.turn("Refund both.", "a"))["waitIds"]
        (job,) = (await admin.turn("Export.", "b"))["waitIds"]
        page = await admin.call("waits.list", limit=2)
        rest = await admin.call("waits.list", after=page["nextAfter"])
        assert [wait["id"] for wait in page["waits"] + rest["waits"]] == [first, second, job]
        assert (await admin.call("waits.confirm", id=first))["confirmed"]
        assert len((await admin.call("waits.list", unconfirmed=True))["waits"]) == 2
        for method, params in (
            ("waits.approve", {"id": first, "by": "ops"}),
            ("waits.deny", {"id": second, "reason": "Twice."}),
            ("waits.resolve", {"id": job, "result": {"rows": 3}}),
        ):
            settled = await admin.call(method, **params)
            assert (await admin.ended(settled["runId"]))["state"] == "final"
            assert (await admin.call(method, **params))["runId"] == settled["runId"]
        assert "is approved" in await admin.refusal("waits.deny", id=first)
        assert (await admin.call("waits.get", id=first))["wait"]["decidedBy"] == "ops"
    assert ran == [("job", 3), ("refund", 1)]
    assert [status for _, status in told(admin)] == [
        *["open"] * 3,
        "approved",
        "denied",
        "resolved",
    ]


async def test_an_end_user_sees_and_settles_only_their_own_confirmations(world, shop):
    tools, ran = shop
    world.model.script += [[call(name, dollars=5) for name in ("refund", "buy")], "Asked."]
    async with serving(world, tools=tools) as site:
        admin = await site.connect()
        own = await guest(site, admin, "u1", "web:u1:*")
        others = [await guest(site, admin, "u2", "web:*"), await guest(site, admin, "u1", "app:*")]
        await others[0].call("sessions.messages.subscribe", key=OWN)
        assert "waitIds" not in await own.turn("Both.", key=OWN)
        refund, buy = await site.runtime.waits.list()
        (shown,) = (await own.call("waits.list"))["waits"]
        assert (shown["id"], shown["arguments"]) == (buy.id, {"dollars": 5})
        assert not shown.keys() & {"metadata", "route", "decidedBy"}
        for peer, wait in (own, refund), (others[0], buy), (others[1], buy):
            for method in ("waits.get", "waits.approve", "waits.deny"):
                assert "no wait" in await peer.refusal(method, id=wait.id)
        assert [(await peer.call("waits.list"))["waits"] for peer in others] == [[], []]
        params = {"sessionKey": OWN, "message": "Mine now.", "idempotencyKey": refund.follow_up_id}
        assert "must not start" in await own.refusal("chat.send", **params)
        approved = await own.call("waits.approve", id=buy.id, by="someone else")
        await own.ended(approved["runId"])
        assert (await site.runtime.waits.get(buy.id)).decided_by == "u1"
        await others[0].call("waits.list")
    assert (ran, told(others[0])) == ([("buy", 5)], [])
    assert told(own) == [("buy", "open"), ("buy", "approved")]


async def test_an_adapter_settles_a_confirmation_only_in_its_senders_name(world, shop):
    tools, ran = shop
    world.model.script += [[call(name, dollars=5) for name in ("refund", "buy")], "Asked."]
    async with serving(world, tools=tools) as site:
        adapter, reader = [await site.connect(scopes=[scope]) for scope in (WRITE, READ)]
        await adapter.turn("Both.", sender={"id": "u1"})
        refund, buy = await site.runtime.waits.list()
        assert "missing scope" in await adapter.refusal("waits.list")
        assert "missing scope" in await adapter.refusal("waits.approve", id=refund.id, by="u1")
        assert "own sender" in await adapter.refusal("waits.approve", id=buy.id, by="u2")
        assert (await reader.call("waits.list", user="u1"))["waits"] == []
        await adapter.call("waits.approve", id=buy.id, by="u1")
        await trio.sleep(1)
    assert (ran, told(reader)) == ([("buy", 5)], [])
