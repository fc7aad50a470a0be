import trio

from tests.gateway.peers import connected, serving
from tests.world import hang
from turnkeeper.protocol.frames import WRITE


async def test_the_context_is_cut_to_what_was_asked_for_and_keeps_its_summary(world):
    async with connected(world, instructions="Be brief.") as peer:
        world.model.script += ["word " * 500, "The summary."]
        await peer.turn("first", "a")
        await peer.call("sessions.compact", key="main")
        await peer.turn("later", "b")
        context = await peer.call("sessions.context", key="main", limit=1, maxChars=5)
        history = await peer.call("sessions.tokens", key="main")
    assert context["system"].startswith("Be brief.")
    assert "The summary." in context["summary"]
    assert context["omittedMessages"] == 1
    (message,) = context["messages"]
    assert (message["role"], message["text"], message["truncated"]) == ("assistant", "re: l", True)
    last = history["calls"][-1]
    assert context["tokens"] == last["promptTokens"] + last["outputTokens"]
    assert [each["reason"] for each in history["compactions"]] == ["manual"]


async def test_only_an_admin_reads_the_system_prompt(world):
    async with serving(world) as site:
        peer = await site.connect(scopes=[WRITE])
        assert "operator.admin" in await peer.refusal("sessions.context", key="main")


async def test_activity_counts_every_session_and_lists_the_longest_queues(world):
    world.model.otherwise = hang
    async with connected(world) as peer:
        for number, key in enumerate("abbbcc"):
            await peer.send("hello", str(number), key)
        await trio.sleep(1)
        now = await peer.call("runtime.activity", limit=2)
    assert (now["busy"], now["turns"], now["queued"], now["connections"]) == (3, 3, 3, 1)
    assert [(each["key"][-1], each["queued"]) for each in now["busiest"]] == [("b", 2), ("c", 1)]
