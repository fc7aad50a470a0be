"""What reaches the person, and what the model is sent next, when a reply is not a plain one."""

import pytest
import trio
from msgspec.structs import replace

import turnkeeper
from tests.world import defaults, hang, say, texts, until
from turnkeeper import ModelError, RunFailedError
from turnkeeper.models.model import Completion
from turnkeeper.testing import call
from turnkeeper.transcript import stand_ins
from turnkeeper.transcript.messages import Text, ToolCall, Usage

CHAT = turnkeeper.Inbound("telegram", peer="7")
PAID = Usage(100, 10)


async def look(at: str = "") -> str:
    return f"Seen {at}."


def says(text, stop_reason="stop", *calls, **fields):
    return Completion((Text(text), *calls), stop_reason, PAID, **fields)


def looking(text, stop_reason="toolUse", at=""):
    return says(text, stop_reason, ToolCall(f"look-{text}-{at}", "look", {"at": at}))


def filtering(request):
    if any("TRIPWIRE" in message.text for message in request.messages):
        return ModelError("bad_request", "Flagged.", filtered=True)
    return "Fine."


def offered(world):
    return {tool.name for tool in world.model.requests[-1].tools}


async def test_the_stream_the_reply_and_the_delivery_hold_all_that_was_said_and_no_markup(world):
    world.model.seconds = 1
    world.model.script += [
        looking("<think>SECRET</think>Take the 09:12."),
        looking("NO_REPLY", at="more"),
        "<final>[[reply_to_current]] Noted.</final>",
    ]
    async with world.open(tools=[look]) as runtime:
        session = runtime.route(CHAT)
        run = await session.send("Which train?")
        streamed = "".join([piece async for piece in run.stream()])
        reply, delivery = await run.reply(), await anext(runtime.deliveries("telegram"))
        assert "SECRET" not in str(await texts(session)) + str(world.sent())
    assert streamed == reply.text == delivery.text == "Take the 09:12.\n\nNoted."
    assert reply.stop_reason == "stop"


@pytest.mark.parametrize(
    ("last", "text"), [("", "Booked."), ("<think>a</think>", "Booked."), ("NO_REPLY", "")]
)
async def test_nothing_to_add_keeps_what_was_said_and_the_token_silences_it(world, last, text):
    world.model.script += [looking("Booked."), last]
    async with world.open(tools=[look]) as runtime:
        assert await say(runtime.session(), "Book it.") == text


async def test_a_resumed_run_replies_with_what_it_said_before_the_crash(world):
    world.model.script += [looking("Take the 09:12."), hang, "Noted."]
    async with world.open_and_kill(tools=[look]) as runtime:
        run = await runtime.session().send("Which train?")
        await until(lambda: len(world.model.requests) == 2)
    async with world.open(tools=[look]) as runtime:
        reply = await (await runtime.find_run(run.id)).reply()
    assert reply.text == "Take the 09:12.\n\nNoted."
    assert reply.usage.output > PAID.output


@pytest.mark.parametrize("useless", [says("Pay 12", "interrupted"), says("<think>a</think>")])
async def test_an_interrupted_reply_or_bare_reasoning_is_asked_for_again(world, useless):
    world.model.script += [useless, says("Pay 1234.")]
    async with world.open() as runtime:
        reply = await (await runtime.session().send("How much?")).reply()
        assert (reply.text, reply.usage.output) == ("Pay 1234.", 20)
        world.model.otherwise = useless
        with pytest.raises(RunFailedError):
            await say(runtime.session(), "And now?")


@pytest.mark.parametrize("why", ["length", "refused", "filtered"])
async def test_a_reply_that_is_not_whole_says_why(world, why):
    world.model.script.append(says("The dose is", why))
    async with world.open() as runtime:
        reply = await (await runtime.route(CHAT).send("Dose?")).reply()
        delivery = await anext(runtime.deliveries("telegram"))
    assert (reply.text, reply.stop_reason, delivery.stop_reason) == ("The dose is", why, why)
    assert delivery.text == "The dose is\n\n[This reply is incomplete.]"


@pytest.mark.parametrize("why", ["length", "refused", "filtered", "interrupted"])
async def test_no_call_runs_from_a_message_that_is_not_whole(world, why):
    world.model.otherwise = looking("", why)
    async with world.open(tools=[look]) as runtime:
        outcome = await (await runtime.session().send("Look.")).outcome()
        assert "Seen ." not in await texts(runtime.session())
    kinds = {"length": "output_limit", "interrupted": "server_error"}
    assert outcome.error_kind == kinds.get(why, "filtered")
    asked = [request for request in world.model.requests if request.system]  # Not a probe.
    assert outcome.usage.output == 10 * len(asked) <= 60  # Two rounds, with a probe between.


async def test_calls_that_go_round_in_a_circle_end_the_run(world):
    world.model.otherwise = lambda request: call("look", at="ab"[len(world.model.requests) % 2])
    async with world.open(tools=[look]) as runtime:
        with pytest.raises(RunFailedError, match="same arguments"):
            await say(runtime.session(), "Look.")
    assert len(world.model.requests) == 7


async def test_the_same_call_may_come_back_between_new_ones(world):
    for number in range(10):
        world.model.script += [call("look", at=str(number)), call("look")]
    world.model.script.append("Done.")
    async with world.open(tools=[look]) as runtime:
        assert await say(runtime.session(), "Look.") == "Done."


async def test_what_a_provider_left_out_is_in_the_reply(world):
    world.model.script += [
        says("", "toolUse", ToolCall("1", "look", {}), left_out=("images",)),
        says("Hm.", left_out=("images", "thinking_level")),
    ]
    async with world.open(tools=[look]) as runtime:
        reply = await (await runtime.session().send("Look.")).reply()
    assert reply.left_out == ("images", "thinking_level")


async def test_a_filtered_message_is_left_out_from_then_on_and_nothing_else_is(world):
    world.model.otherwise = filtering
    async with world.open() as runtime:
        await say(runtime.session(), "first")
        await (await runtime.session().send("overheard", respond=False)).outcome()
        outcome = await (await runtime.session().send("TRIPWIRE")).outcome()
        assert outcome.error_kind == "filtered"
    async with world.open() as runtime:
        assert await say(runtime.session(), "next") == "Fine."
        assert "TRIPWIRE" in await texts(runtime.session())
    assert world.sent() == ["first", "Fine.", "overheard", stand_ins.REFUSED_MESSAGE, "next"]


async def test_an_overheard_message_that_is_filtered_fails_nobody(world):
    world.model.otherwise = filtering
    async with world.open() as runtime:
        await (await runtime.session().send("TRIPWIRE", respond=False)).outcome()
        reply = await (await runtime.session().send("first")).reply()
        assert reply.left_out == ("earlier_messages",)
        await say(runtime.session(), "next")
    assert len(world.model.requests) == 3
    assert world.sent() == [stand_ins.REFUSED_MESSAGE, "first", "Fine.", "next"]


async def test_a_filtered_tool_result_is_left_out_and_its_call_stays_paired(world):
    world.model.script.append(call("look", at="TRIPWIRE"))
    world.model.otherwise = filtering
    async with world.open(tools=[look]) as runtime:
        await (await runtime.session().send("Look.")).outcome()
        assert await say(runtime.session(), "next") == "Fine."
    assert world.sent() == ["Look.", "", stand_ins.REFUSED_RESULT, "next"]


async def test_stopped_requests_are_marked_whether_they_ran_or_waited(world):
    world.model.script += [looking("Deleting."), hang]
    async with world.open(tools=[look]) as runtime:
        session = runtime.session()
        running, _ = await session.send("Delete all."), await session.send("And more.")
        await until(lambda: len(world.model.requests) == 2)
        await session.abort()
        await say(session, "Time?")
        assert (await texts(session)).count("Deleting.") == 1
        outcome = await running.outcome()
    assert (outcome.text, outcome.usage.output) == ("Deleting.", 10)
    stopped = stand_ins.STOPPED
    assert world.sent()[2:] == ["Seen .", stopped, "And more.", stopped, "Time?"]


@pytest.mark.parametrize("together", [False, True])
async def test_only_calls_that_can_have_started_are_in_doubt_after_a_crash(world, together):
    async def slow() -> None:
        await trio.sleep_forever()

    slow = turnkeeper.tool(parallel=together)(slow)
    world.model.script.append([call("look"), call("slow"), call("slow"), call("look")])
    async with world.open_and_kill(tools=[look, slow]) as runtime:
        run = await runtime.session().send("Go.")
        await trio.sleep(5)
    async with world.open(tools=[look, slow]) as runtime:
        await (await runtime.find_run(run.id)).reply()
    unknown, not_started = stand_ins.UNKNOWN_OUTCOME, stand_ins.NOT_STARTED
    assert world.sent()[2:] == [
        "Seen .",
        unknown,
        unknown if together else not_started,
        not_started,
    ]


@pytest.mark.parametrize("name", ["main", "private"])
async def test_built_in_tools_come_once_they_could_find_something(world, name):
    readers = {"memory_append", "memory_read", "memory_search"}
    async with world.open() as runtime:
        await say(runtime.session(name), "hi")
        assert offered(world) == {"memory_append"}
        world.model.script.append(call("memory_append", text="Locker 12."))
        await say(runtime.session(name), "Remember it.")
        assert offered(world) == readers
    async with world.open() as runtime:
        await say(runtime.session(name), "hi")
        assert offered(world) == readers
        await runtime.session(name).reset()
        await say(runtime.session(name), "hi")
        assert offered(world) == {*readers, "history_search"}


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"userTimezone": "Pacific/Auckland"}, "Monday, 2027-03-15."),
        ({"dateInPrompt": False}, "Hi."),
    ],
)
async def test_the_system_prompt_ends_with_the_users_date(world, settings, ending):
    world.clock.set("2027-03-14T20:00:00Z")
    async with world.open(defaults(**settings), instructions="Hi.") as runtime:
        await say(runtime.session(), "What day is it?")
    assert world.model.requests[0].system.endswith(ending)


async def test_going_back_is_not_undone_by_a_scheduled_reset(world):
    async with world.open({"session": {"reset": {"mode": "daily", "idleMinutes": 5}}}) as runtime:
        session = runtime.session()
        reply = await (await session.send("Lisbon")).reply()
        await say(session, "Oslo")
        world.clock.jump(86_400)
        await session.navigate(reply.message_id, summary=False)
        await say(session, "Go on.")
    assert world.sent() == ["Lisbon", "re: Lisbon", "Go on."]


@pytest.mark.parametrize("keeps_notes", [True, False])
async def test_a_model_that_keeps_no_notes_is_not_offered_the_tool(world, keeps_notes):
    world.model.info = replace(world.model.info, keeps_notes=keeps_notes)
    async with world.open() as runtime:
        await say(runtime.session(), "A poem, please.")
    assert ("memory_append" in {tool.name for tool in world.model.requests[0].tools}) == keeps_notes
