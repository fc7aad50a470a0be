"""The methods that exist for the console's sake."""

import pytest

import turnkeeper
from tests.gateway.peers import serving
from tests.world import hang, say, until
from turnkeeper.errors import InvalidRequestError, ModelError
from turnkeeper.protocol.markdown import MAX_DEPTH, tree_of
from turnkeeper.testing.model import call


def test_markdown_becomes_a_tree_in_which_html_is_text():
    assert tree_of("3. <b>*a*</b>\n4. [b](https://b.test)\n\n```py x\n<i>\n```") == [
        (
            "ol",
            "3",
            [
                ("li", None, ["<b>", ("em", None, ["a"]), "</b>"]),
                ("li", None, [("a", "https://b.test", ["b"])]),
            ],
        ),
        ("pre", "py", ["<i>\n"]),
    ]


def test_deep_nesting_keeps_its_text_and_not_its_depth():
    (node,), depth = tree_of("*" * 400 + "word" + "*" * 400), 0
    while not isinstance(node, str):
        (node,), depth = node[2], depth + 1
    assert (node, depth) == ("word", MAX_DEPTH)


async def test_a_patch_that_may_not_create_refuses_a_session_that_is_gone(world):
    async with world.open() as runtime:
        await say(session := runtime.session("a"), "hello")
        await session.erase()
        with pytest.raises(InvalidRequestError, match="no session"):
            await session.patch(create=False, unread=False)
        assert await session.info() is None


async def test_an_end_user_is_told_of_the_queue_and_not_of_models(world):
    world.model.script += [ModelError("server_error", "It is on fire."), hang]
    async with serving(world) as site:
        operator = await site.connect()
        secret = (await operator.call("tokens.create", sessions="web:ann:*"))["secret"]
        for text in ("one", "two"):
            await operator.call(
                "chat.send", sessionKey="web:ann:1", message=text, idempotencyKey=text
            )
        await until(lambda: len(world.model.requests) == 2)
        (running, _) = (await operator.call("chat.pending", sessionKey="web:ann:1"))["runs"]
        assert running["setbacks"] == [{"model": "test/scripted", "cause": "It is on fire."}]
        user = await site.connect(auth={"token": secret})
        assert (await user.call("chat.pending", sessionKey="web:ann:1"))["runs"] == [
            {"runId": "one", "status": "running"},
            {"runId": "two", "status": "queued", "text": "two"},
        ]
        await operator.call("chat.abort", sessionKey="web:ann:1")


async def test_compactions_that_were_gone_back_from_stay_so_after_a_new_one(world):
    async with world.open() as runtime:
        session = runtime.session()

        async def compact():
            for _ in range(3):
                await say(session, "word " * 200)
            await session.compact()
            return (await session.token_history()).compactions

        await compact()
        second = (await compact())[1]
        await session.restore(second.checkpoint_id, before=True)
        assert [each.abandoned for each in await compact()] == [False, True, False]
        await session.restore(second.checkpoint_id)
        made = (await session.token_history()).compactions
        assert [each.abandoned for each in made] == [False, False, True]


async def test_waiting_sessions_and_settled_waits_are_listed(world):
    @turnkeeper.tool(approval=True)
    async def refund() -> str:
        """Refund the order."""
        return "Done."

    async with serving(world, tools=[refund]) as site:
        peer = await site.connect()
        for key in ("a", "b"):
            world.model.script.append(call("refund"))
            await say(site.runtime.session(key), "refund it")
        first, _ = await site.runtime.waits.list()
        await (await site.runtime.waits.deny(first)).reply()
        waiting = (await peer.call("sessions.list", state="waiting"))["sessions"]
        settled = (await peer.call("waits.list", settled=True))["waits"]
    assert [row["key"] for row in waiting] == ["agent:main:b"]
    assert [(wait["id"], wait["status"]) for wait in settled] == [(first.id, "denied")]
