"""A person takes a chat over, replies in it, and hands it back."""

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving, text_of
from tests.http.web import Web, chat_post, completion
from tests.runtime.test_delivering import waiting
from tests.testing.test_cluster_faults import two_nodes
from tests.world import defaults, hang, row_of, say, texts, until
from turnkeeper import Inbound, InvalidRequestError, ModelError, Sender, cron, events
from turnkeeper.testing import call, simulate
from turnkeeper.transcript.stand_ins import SPOKE_FIRST

CHAT = Inbound("slack", "u17", account="shop", thread="7")
ANA = Sender("ana", "Ana")


async def delivered(runtime):
    return [each.text for each in await waiting(runtime.deliveries())]


async def test_the_model_stays_out_and_later_reads_the_colleague_as_its_own_side(world):
    async with world.open() as runtime:
        chat = runtime.route(CHAT)
        await say(chat, "hello")
        await chat.patch(paused=True)
        reply = await (await chat.send("a person, please")).reply()
        assert (reply.silent, reply.stop_reason) == (True, "paused")
        run = await runtime.session(chat.key).say("Ana here.", sender=ANA)
        assert (await run.reply()).text == "Ana here."
        await chat.send("thanks")
        await chat.patch(paused=False)
        _, said = await waiting(runtime.deliveries())
        assert (said.text, said.route, said.sender, said.status) == (
            "Ana here.",
            CHAT,
            ANA,
            "reply",
        )
        assert len(world.model.requests) == 1
        assert await say(chat, "one more") == "re: one more"
        assert (await chat.entry((await run.reply()).message_id)).message.sender == ANA
    stored = [event.entry.message.text for event in world.of_type(events.EntryStored)]
    assert stored[2:5] == ["a person, please", "Ana here.", "thanks"]
    sent = [(type(each).__name__[0], each.text) for each in world.model.requests[-1].messages]
    assert sent[2:] == [
        ("U", "a person, please"),
        ("A", "Ana here."),
        ("U", "thanks"),
        ("U", "one more"),
    ]


@pytest.mark.parametrize("mode", ["followup", "collect", "steer", "interrupt"])
async def test_a_pause_drops_the_reply_being_written_and_answers_nothing_queued(world, mode):
    world.model.otherwise = hang
    async with world.open({"messages": {"queue": {"mode": mode}}}) as runtime:
        chat = runtime.route(CHAT)
        await chat.send("one")
        await trio.sleep(5)
        last = await chat.send("two")
        await trio.sleep(5)
        asked = len(world.model.requests)
        await chat.patch(paused=True)
        with trio.fail_after(5):
            await (await chat.say("Ana here.")).reply()
        assert (await last.reply()).silent
        assert await delivered(runtime) == ["Ana here."]
        assert await texts(chat) == ["one", "two", "Ana here."]
    assert len(world.model.requests) == asked


async def test_a_colleague_does_not_wait_for_the_end_of_an_outage(world):
    world.model.otherwise = ModelError("overloaded", "Busy.")
    async with world.open() as runtime:
        chat = runtime.route(CHAT)
        run = await chat.send("anyone?")
        await until(lambda: run.parked)
        await chat.patch(paused=True)
        await chat.say("Ana here.")
        assert await delivered(runtime) == ["Ana here."]
        assert ((await run.reply()).stop_reason, run.parked) == ("paused", None)


async def test_a_tool_can_hand_over_and_is_left_to_finish(world):
    async def hand_over(context: turnkeeper.ToolContext) -> str:
        """Ask for a colleague."""
        session = runtime.session(context.session_key)
        await session.patch(paused=True)
        await trio.sleep(5)
        await session.say("A colleague will be with you.")
        return "Handed over."

    world.model.script.append(call("hand_over"))
    async with world.open(tools=[hand_over]) as runtime:
        chat = runtime.route(CHAT)
        reply = await (await chat.send("a person, please")).reply()
        assert await delivered(runtime) == ["A colleague will be with you."]
        assert (await texts(chat))[-2:] == ["Handed over.", "A colleague will be with you."]
    assert (reply.silent, reply.usage.output, len(world.model.requests)) == (True, 10, 1)


async def test_what_came_while_paused_is_not_answered_after_a_quick_handing_back(world):
    async def slow() -> str:
        """Take a while."""
        await trio.sleep(10)
        return "done"

    world.model.script += [call("slow"), "Finished."]
    async with world.open(tools=[slow]) as runtime:
        chat = runtime.route(CHAT)
        await chat.send("one")
        await trio.sleep(1)
        await chat.patch(paused=True)
        await chat.send("for Ana")
        await chat.patch(paused=None)
        assert await delivered(runtime) == ["Finished."]


async def test_a_pause_and_a_queued_reply_outlive_a_kill_and_a_reset(world):
    async def stuck() -> str:
        """Never end."""
        await trio.sleep_forever()

    world.model.script.append(call("stuck"))
    async with world.open_and_kill(tools=[stuck]) as runtime:
        chat = runtime.route(CHAT)
        await chat.send("one")
        await trio.sleep(1)
        await chat.patch(paused=True)
        await chat.say("Ana here.", idempotency_key="a1")
    async with world.open(tools=[stuck]) as runtime:
        chat = runtime.route(CHAT)
        assert (await chat.say("Ana here.", idempotency_key="a1")).repeated
        assert await delivered(runtime) == ["Ana here."]
        assert (await texts(chat)).count("Ana here.") == 1
        await (await chat.send("/new hello", authorised=True)).reply()
        assert await texts(chat) == ["hello"]
        assert "Paused: " in await say(chat, "/status", authorised=True)
    assert len(world.model.requests) == 1


async def test_a_stop_does_not_withdraw_what_a_colleague_has_said(world):
    world.model.script.append(hang)
    async with world.open() as runtime:
        chat = runtime.route(CHAT)
        run = await chat.send("one")
        said = await chat.say("Ana here.")
        assert await chat.abort() == [run.id]
        assert (await said.reply()).text == "Ana here."
        assert await delivered(runtime) == ["Ana here."]
        assert (await texts(chat))[-1] == "Ana here."


async def test_a_colleague_may_write_first_or_twice_and_is_never_a_command(world):
    async with world.open() as runtime:
        chat = runtime.route(CHAT)
        await chat.say("Your parcel is late.")
        await chat.say("/new")
        await say(chat, "oh")
        assert await delivered(runtime) == ["Your parcel is late.", "/new", "re: oh"]
    assert world.sent() == [SPOKE_FIRST, "Your parcel is late.\n\n/new", "oh"]


async def test_bad_requests_are_refused(world):
    async with world.open() as runtime:
        chat = runtime.session("c")
        await say(chat, "same", idempotency_key="k")
        await chat.patch(paused=True)
        for refused, why in (
            (chat.say(" "), "blank"),
            (chat.say(7), "is text"),
            (chat.say("same", idempotency_key="k"), "different message"),
            (chat.patch(paused="yes"), "paused"),
            (chat.regenerate(), "taken this chat over"),
        ):
            with pytest.raises(InvalidRequestError, match=why):
                await refused
        assert await texts(chat) == ["same", "re: same"]


async def test_no_heartbeat_wake_up_or_job_calls_the_model(world):
    async with world.open(defaults(heartbeat={"every": "1m"})) as runtime:
        await runtime.session().patch(paused=True)
        await runtime.wake("The boiler is off.", now=True)
        job = cron.NewJob(
            name="report",
            schedule=cron.Every(60_000),
            payload=cron.AgentTurn("Report."),
        )
        job = await runtime.cron.add(job)
        await runtime.session(f"cron:{job.id}").patch(paused=True)
        await trio.sleep(200)
        assert len((await runtime.cron.runs()).entries) > 1
        assert await texts(runtime.session()) == []
    assert world.model.requests == []


async def test_an_approved_call_runs_in_a_paused_session_and_no_model_tells_of_it(world):
    @turnkeeper.tool(approval=True)
    async def refund() -> str:
        """Refund it."""
        return "Refunded."

    world.model.script += [call("refund"), "I have asked."]
    async with world.open(tools=[refund]) as runtime:
        chat = runtime.route(CHAT)
        await say(chat, "refund")
        await chat.patch(paused=True)
        (wait,) = await runtime.waits.list()
        assert (await (await runtime.waits.approve(wait.id)).reply()).silent
        assert (await texts(chat))[-1].endswith("Refunded.")
        assert await delivered(runtime) == ["I have asked."]
    assert len(world.model.requests) == 2


async def test_over_the_wire_and_http_with_an_end_users_token(world):
    key = "agent:main:web:u1:c1"
    async with serving(world) as site:
        admin = await site.connect()
        made = await admin.call("tokens.create", sessions="web:u1:*", sender={"id": "u1"})
        guest = await site.connect(auth={"token": made["secret"]})
        staff = await site.connect(scopes=["operator.read", "operator.write"])
        await staff.call("sessions.patch", key=key, paused=True)
        await staff.call("sessions.messages.subscribe", key=key)
        await guest.call("sessions.messages.subscribe", key=key)

        assert (await guest.turn("hello?", "m1", key))["stopReason"] == "paused"
        web = Web(site, made["secret"])
        assert (await web.post("/api/chat", chat_post("anyone?", "m2"))).status == 200
        headers = {"x-openclaw-session-key": key}
        asked = await Web(site).post("/v1/chat/completions", completion("still?"), headers)
        assert asked.json["choices"][0]["message"]["content"] == ""
        heard = [text_of(each["message"]) for each in await staff.events("session.message")]
        assert heard == ["hello?", "anyone?", "still?"]

        said = {"sessionKey": key, "message": "Ana here.", "idempotencyKey": "a1"}
        assert "may not call" in str(await guest.refusal("chat.say", **said))
        assert "may not set" in str(await guest.refusal("sessions.patch", key=key, paused=False))
        ack = await staff.call("chat.say", **said, sender={"id": "ana", "name": "Ana"})
        assert (ack["runId"], ack["status"]) == ("a1", "started")
        assert text_of((await guest.ended("a1"))["message"]) == "Ana here."
        page = await guest.call("chat.history", sessionKey=key)
        assert (page["messages"][-1]["sender"]["name"], page["sessionInfo"]["paused"]) == (
            "Ana",
            True,
        )
    assert world.model.requests == []


def test_a_pause_through_one_node_stops_the_model_on_another():
    async def trial(simulation):
        async with two_nodes(simulation, hang) as (_, first, second):
            run = await first.route(CHAT).send("one")
            await trio.sleep(1)
            await second.route(CHAT).patch(paused=True)
            await second.route(CHAT).say("Ana here.")
            assert (await run.reply()).stop_reason == "paused"
            assert await delivered(second) == ["Ana here."]
            assert (await row_of(first.route(CHAT))).paused_at

    simulate(trial)
