import trio

from tests.gateway.peers import serving, text_of
from tests.world import say
from turnkeeper import Inbound


async def test_a_subscription_replays_from_a_message_then_goes_on_with_the_text_so_far(world):
    async with serving(world) as site:
        session = site.runtime.session()
        seen = (await (await session.send("one")).reply()).message_id
        await say(session, "two")
        world.model.seconds = 2
        run = await session.send("the third message")
        await trio.sleep(1)
        peer = await site.connect()
        answer = await peer.call("sessions.messages.subscribe", key="main", after=seen)
        assert answer["inFlightRun"] == {"runId": run.id, "text": "re: the"}
        await run.reply()
        told = [text_of(event["message"]) for event in await peer.events("session.message")]
        assert told == ["two", "re: two", "the third message", "re: the third message"]
        await peer.call("sessions.messages.unsubscribe", key="main")
        await say(session, "unheard")
        assert len(await peer.events("session.message")) == 4
        assert "no message" in await peer.refusal(
            "sessions.messages.subscribe", key="main", after="?"
        )


async def test_an_adapter_gets_each_unconfirmed_reply_when_it_connects(world):
    async with serving(world) as site:
        chat = site.runtime.route(Inbound("irc", "Nick"))
        await say(chat, "one")
        first = await site.connect()
        await first.call("deliveries.subscribe", channel="irc")
        await say(chat, "two")
        one, two = await first.events("delivery")
        assert (one["text"], one["route"]) == ("re: one", {"channel": "irc", "peer": "Nick"})
        assert (await first.call("deliveries.confirm", id=one["id"]))["confirmed"]
        second = await site.connect()
        await second.call("deliveries.subscribe")
        assert await second.events("delivery") == [two]


async def test_a_session_id_resumes_from_the_start_of_that_transcript(world):
    async with serving(world) as site:
        session, follower = site.runtime.session(), await site.connect()
        await say(session, "before")
        start = (await session.reset()).session_id
        await say(session, "between")
        await session.reset()
        await say(session, "after " + "x" * 20_000)
        await follower.call("sessions.messages.subscribe", key="main", after=start)
        told = [text_of(event["message"]) for event in await follower.events("session.message")]
    assert told[::2] == ["between", "after " + "x" * 20_000]
