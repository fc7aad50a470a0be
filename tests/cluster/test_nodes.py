"""Runtimes in one process on one database, with each race forced to happen."""

import pytest
import trio

from tests.cluster.racing import around_step, endings, is_reply, started
from tests.gateway.peers import connected
from tests.runtime.cron.scheduling import add, logged
from tests.storage.postgres.databases import ask, cut_off, expire, poll_seldom
from tests.world import MAIN, World, hang, row_of, say, texts, until
from turnkeeper import (
    Inbound,
    InvalidRequestError,
    SessionBusyError,
    StorageError,
    UnavailableError,
    events,
)
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.runtime.background.cron.schedule import At
from turnkeeper.runtime.background.peer_events import PeerEvents
from turnkeeper.storage.postgres.database import UncertainCommitError
from turnkeeper.testing import call
from turnkeeper.transcript.entries import Entry

pytestmark = pytest.mark.postgres

LISTENING = """SELECT 1 FROM pg_stat_activity
WHERE query ^@ 'LISTEN' AND datname = current_database()"""


async def test_messages_sent_to_any_node_run_once_and_in_order(cluster, autojump_clock):
    async with cluster("abc") as nodes:
        for node in nodes:
            node.model.seconds = 0.3
        runs = [await nodes[n % 3].session().send(f"m{n}") for n in range(9)]
        assert [(await run.reply()).text for run in runs] == [f"re: m{n}" for n in range(9)]
        for n, node in enumerate(nodes * 2, 9):
            await trio.sleep(0.1)
            await say(node.session(), f"m{n}")
            assert len(node.model.requests[-1].messages) == 2 * n + 1
        await trio.sleep(2)
        assert (await texts(nodes[0].session()))[::2] == [f"m{n}" for n in range(15)]
        assert [len(endings(node)) for node in nodes] == [15, 15, 15]
        assert sum(len(node.model.requests) for node in nodes) == 15


async def test_notifications_alone_carry_messages_deltas_and_aborts(cluster, monkeypatch):
    async def reach(condition):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)

    poll_seldom(monkeypatch)
    monkeypatch.setattr("turnkeeper.runtime.supervision.loop.RETRY_SECONDS", 1000)
    with trio.fail_after(30):
        async with cluster("a", disk=Disk(), clock=Clock()) as (a,):
            first = await started(a)
            await reach(lambda: ask(a.config.storage.url, LISTENING))
            async with cluster("b", disk=Disk(), clock=Clock()) as (b,):
                a.model.seconds = 2
                second = await b.session().send("tell me a long story, a piece at a time")
                assert await b.session().abort(first.id) == [first.id]
                pieces = [piece async for piece in second.stream()]
    assert len(pieces) > 1
    assert "".join(pieces) == "re: tell me a long story, a piece at a time"


async def test_every_kind_of_event_reaches_the_other_node_whole(cluster, autojump_clock):
    async def find(what: str) -> str:
        return "found \ud800\0 " * 2000

    async with cluster(tools=[find]) as (a, b):
        a.model.script.append(call("find", what="x"))
        await say(a.session(), "word " * 3000, sender="ann")
        await a.session().compact()
        await trio.sleep(2)
        await PeerEvents(b._supervisor, b.cron).receive(
            [b'[{"type":"OfALaterVersion","session_key":"k"}]']
        )
    here, there = (
        [type(e) for e in n.world.events if type(e) is not events.TextStreamed] for n in (a, b)
    )
    assert here == there
    assert {events.ToolFinished, events.CompactionEnded, events.RowChanged} <= set(there)


async def test_any_node_patches_lists_compacts_and_resets_a_running_session(
    cluster, autojump_clock
):
    async with cluster() as (a, b):
        await say(a.session(), "word " * 3000)
        run = await started(a)
        assert [each.active_run_ids for each in (await b.sessions()).sessions] == [[run.id]]
        with pytest.raises(UnavailableError, match="active run"):
            await b.session("fork").create(parent=b.session(), fork=True)
        await b.session().patch(label="desk")
        with pytest.raises(InvalidRequestError, match="already in use"):
            await a.session("other").patch(label="desk")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(b.session().compact)
            await trio.sleep(3)
            assert await b.session().abort(run.id) == [run.id]
        assert (await row_of(b.session())).compaction_count == 1
        run = await started(a)
        await b.session().reset()
        assert (await run.outcome()).status == "aborted"
        await trio.sleep(0.1)
        await say(a.session(), "anew")
        assert (a.world.sent(), (await row_of(a.session())).label) == (["anew"], "desk")


async def test_steering_interrupts_a_run_on_another_node(
    cluster, database, tmp_path, autojump_clock
):
    async with cluster("a") as (a,), connected(World(tmp_path / "b"), database=database) as peer:
        run = await started(a)
        await trio.sleep(2)
        answer = await peer.call("sessions.steer", key="main", message="no", idempotencyKey="r")
        assert (answer["interruptedActiveRun"], (await run.outcome()).status) == (True, "aborted")
        assert (await peer.ended())["state"] == "final"


async def test_a_patch_from_elsewhere_is_not_taken_back_by_the_end_of_a_turn(
    cluster, autojump_clock
):
    async with cluster() as (a, b):
        with around_step(a, is_reply, before=lambda: b.session().patch(label="kept")):
            await say(a.session(), "hi")
        row = await row_of(b.session())
    assert (row.label, row.status) == ("kept", "done")


async def test_two_first_messages_make_one_session(cluster, autojump_clock):
    async with cluster() as (a, b):
        with around_step(a, lambda step: step.new_run, before=lambda: b.session().send("b")):
            await say(a.session(), "a")
        assert await texts(b.session()) == ["b", "re: b", "a", "re: a"]


async def test_one_key_sent_to_two_nodes_at_once_is_one_run_that_both_hear_of(
    cluster, autojump_clock
):
    async with cluster() as (a, b):
        a.model.seconds = 5
        await a.session().send("first")

        async def overtake():
            await a.session().send("hi", idempotency_key="k")

        with around_step(b, lambda step: step.new_run, before=overtake), trio.fail_after(60):
            run = await b.session().send("hi", idempotency_key="k")
            assert (run.repeated, (await run.reply()).text) == (True, "re: hi")
        assert len(a.model.requests) + len(b.model.requests) == 2


async def test_one_reset_command_sent_to_two_nodes_resets_once(cluster, autojump_clock):
    async with cluster() as (a, b), trio.open_nursery() as nursery:
        await say(a.session(), "hi")

        async def send_again():
            nursery.start_soon(lambda: b.session().send("/reset", idempotency_key="k"))
            await trio.sleep(1)

        with around_step(a, lambda step: step.moves, before=send_again):
            await a.session().send("/reset", idempotency_key="k")
        await trio.sleep(10)
        assert len((await row_of(b.session())).usage_family_session_ids) == 2


async def test_a_message_that_crosses_a_deletion_is_kept_or_refused(cluster, autojump_clock):
    async with cluster() as (a, b):
        here, there = a.session("desk"), b.session("desk")
        await say(here, "one")
        with (
            around_step(a, lambda step: step.moves, before=lambda: there.send("two")),
            pytest.raises(UnavailableError, match="just used it"),
        ):
            await here.delete()
        await trio.sleep(3)
        assert await texts(there) == ["one", "re: one", "two", "re: two"]

        await started(a, key="desk")
        with (
            around_step(b, lambda step: step.new_run, before=here.delete),
            pytest.raises(UnavailableError, match="just deleted"),
        ):
            await there.send("three")


async def test_a_message_that_arrives_as_the_owner_leaves_runs_at_once(cluster, autojump_clock):
    async with cluster() as (a, b):
        first = await started(a)

        async def let_go():
            await first.abort()
            await until(lambda: not a.storage.ownership.owns(MAIN))

        with around_step(b, lambda step: step.new_run, before=let_go):
            run, sent_at = await b.session().send("hi"), trio.current_time()
        await run.reply()
        assert trio.current_time() == sent_at


async def test_a_superseded_owner_writes_nothing_and_hears_the_outcome(
    cluster, database, autojump_clock
):
    async with cluster() as (a, b):
        a.model.otherwise, b.model.otherwise = "from a", "from b"

        async def freeze():
            with cut_off(a):
                expire(database, a)
                await until(lambda: endings(b))
            await until(lambda: a.storage.ownership.is_reachable)

        with around_step(a, is_reply, before=freeze):
            assert await say(a.session(), "hi", idempotency_key="k") == "from b"
            await trio.sleep(5)
        assert (await texts(a.session()), endings(a)) == (["hi", "from b"], [("k", "reply")])


async def test_a_node_that_stops_while_catching_up_reopens_no_run(
    cluster, database, autojump_clock
):
    catching_up = trio.Event()

    async def stall(*_):
        catching_up.set()
        await trio.sleep_forever()

    async with cluster("b") as (b,):
        async with cluster("a", clock=b.clock) as (a,):
            run = await started(a)
            with cut_off(a):
                expire(database, a)
                await until(lambda: endings(b))
                await trio.sleep(1)
                a.storage.find_run = stall
            with trio.fail_after(60):
                await catching_up.wait()
        await trio.sleep(5)
        assert endings(b) == [(run.id, "reply")]


async def test_an_abort_is_obeyed_though_the_owner_dies_first(cluster, database, autojump_clock):
    async with cluster() as (a, b):
        run = await started(a)
        with cut_off(a):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(b.session().abort)
                await trio.sleep(3)
                expire(database, a)
        assert ((await run.outcome()).status, b.model.requests) == ("aborted", [])


@pytest.mark.parametrize("happened", [True, False])
@pytest.mark.parametrize("number", range(6))
async def test_a_commit_whose_answer_is_lost_doubles_and_loses_nothing(
    cluster, autojump_clock, number, happened
):
    async def lose():
        raise UncertainCommitError("Lost.")

    steps = iter(range(100))
    async with cluster() as (a, _):
        here = a.route(Inbound("sms", "1"))
        with around_step(
            a, lambda step: next(steps) == number, **{"after" if happened else "before": lose}
        ):
            try:
                run = await here.send("hi", idempotency_key="k")
            except UnavailableError:
                run = await here.send("hi", idempotency_key="k")
            assert (await run.reply()).text == "re: hi"
            await trio.sleep(5)
        assert await texts(here) == ["hi", "re: hi"]
        assert ask(
            a.config.storage.url, "SELECT owner, (SELECT count(*) FROM deliveries) FROM sessions"
        ) == [(None, 1)]


async def test_while_the_database_is_away_sends_are_refused_and_turns_wait(
    cluster, database, autojump_clock
):
    async with cluster() as (a, b):
        a.model.seconds = 5
        run = await a.session().send("hi")
        await until(lambda: a.model.requests)
        with cut_off(a):
            with cut_off(b):
                await trio.sleep(30)
                expire(database, a)
                assert not a.storage.ownership.is_reachable
                with pytest.raises(UnavailableError):
                    await a.session("other").send("refused")
            await trio.sleep(3)  # The first to be back does not take the other for dead.
        assert (await run.reply()).text == "re: hi"
        assert (len(a.model.requests), b.model.requests) == (1, [])


async def test_maintenance_that_finds_the_database_away_logs_no_traceback(
    cluster, autojump_clock, caplog
):
    async with cluster("a") as (a,):
        await a.session().patch(label="written")
        with cut_off(a):
            await trio.sleep(30)
        assert (await a.cron.status()).storage == "postgresql"
    assert "Maintenance of agent main waits" in caplog.text
    assert "Traceback" not in caplog.text


async def test_a_stopping_node_hands_over_what_waits_and_what_runs(cluster, autojump_clock):
    async with cluster("b") as (b,):
        async with cluster("a", drain_seconds=3) as (a,):
            await started(a, "cut short", "other", idempotency_key="k")
            a.model.seconds = 1
            runs = [await a.session().send(text) for text in ("one", "two")]
            await until(lambda: len(a.model.requests) == 2)
        assert [run.outcome_nowait().text for run in runs] == ["re: one", "re: two"]
        with trio.fail_after(1.5):
            assert (await (await b.find_run("k")).reply()).text == "re: cut short"
        assert [r.messages[-1].text for r in b.model.requests] == ["two", "cut short"]


async def test_a_stopping_node_does_not_wait_for_later_messages(cluster, autojump_clock):
    async with cluster() as (a, b), trio.open_nursery() as nursery:
        first = await started(a)
        watched = await b.session().send("sent here")
        nursery.start_soon(b.drain, 1000)
        await trio.sleep(1)
        a.model.script += ["done", hang]
        await a.session().send("sent there, later")
        await trio.sleep(3)
        await first.abort()
        await watched.reply()
        await trio.sleep(1)
        assert not nursery.child_tasks


async def test_a_fail_over_that_loses_commits_leaves_a_whole_transcript(
    cluster, database, autojump_clock
):
    names = ("sessions", "session_rows", "transcripts", "pieces", "runs")
    async with cluster("a") as (a,):
        await say(a.session(), "one")
        a.model.seconds = 5
        await a.session().send("two")
        await a.session().send("three")
        await trio.sleep(1)
        ask(database, ";".join(f"CREATE TABLE standby_{name} AS TABLE {name}" for name in names))
        await a.session().patch(label="lost")
        await a.session("lost").patch(category="lost")
        await trio.sleep(6)
        with cut_off(a):
            for name in names:
                ask(database, f"DELETE FROM {name}; INSERT INTO {name} TABLE standby_{name}")
                ask(database, f"DROP TABLE standby_{name}")
            await trio.sleep(2)
        await trio.sleep(30)
        assert await texts(a.session()) == [
            "one",
            "re: one",
            "two",
            "re: two",
            "three",
            "re: three",
        ]
        assert [each.row.label for each in (await a.sessions()).sessions] == [None]


@pytest.mark.parametrize("fields", [{}, {"session_target": "session:desk"}])
async def test_a_job_that_every_node_finds_due_runs_once_to_its_end(
    cluster, autojump_clock, fields
):
    async with cluster("abc") as nodes:
        for node in nodes:
            node.model.seconds = 1
        for number in range(8):
            await add(nodes[0].cron, f"job{number}", schedule=At("2027-01-02T12:00:10Z"), **fields)
        await trio.sleep(40)
        assert [run.status for run in await logged(nodes[1].cron)] == ["ok"] * 8
        assert sum(len(node.model.requests) for node in nodes) == 8


async def test_every_node_hears_of_a_job_once(cluster, autojump_clock):
    async with cluster() as (a, b):
        heard = [], []
        with a.cron.listen(heard[0].append), b.cron.listen(heard[1].append):
            await trio.sleep(2)
            await add(a.cron, "job", schedule=At("2027-01-02T12:00:10Z"))
            await trio.sleep(40)
    assert heard[0] == heard[1]
    assert [event.action for event in heard[1]][:3] == ["added", "started", "finished"]


async def test_a_statement_that_the_database_refuses_fails_only_its_session(
    cluster, database, autojump_clock
):
    refused = []

    async def send(session):
        try:
            await say(session, "hi", idempotency_key=session.key[11:])
        except StorageError:
            refused.append(session.key)

    ask(database, "ALTER TABLE runs ADD CONSTRAINT picky CHECK (run_id <> 's3')")
    try:
        async with cluster("a") as (a,), trio.open_nursery() as nursery:
            for number in range(8):
                nursery.start_soon(send, a.session(f"s{number}"))
    finally:
        ask(database, "ALTER TABLE runs DROP CONSTRAINT picky")
    assert (refused, len(a.model.requests)) == (["agent:main:s3"], 7)


@pytest.mark.parametrize("is_repeat", [False, True])
async def test_two_nodes_cannot_both_take_a_queues_last_place(cluster, autojump_clock, is_repeat):
    async with cluster(config={"messages": {"queue": {"mode": "followup", "cap": 1}}}) as (a, b):
        await started(a)

        async def send(node=a, key="last"):
            return await node.session().send("Hello", idempotency_key=key)

        with around_step(b, lambda step: step.new_run, before=send):
            if is_repeat:
                assert (await send(b)).repeated
            else:
                with pytest.raises(UnavailableError, match="queue is full"):
                    await send(b, "one too many")
        assert len(ask(a.config.storage.url, "SELECT 1 FROM runs")) == 2


async def test_a_deposed_node_does_not_go_on_with_its_successors_transcript(
    cluster, database, autojump_clock
):
    async with cluster() as (a, b):
        run = await started(a)
        transcript = a._supervisor.sessions[MAIN].writer.transcript
        with cut_off(a):
            with pytest.raises(UnavailableError):
                await transcript.append([Entry("custom", "lost")])
            expire(database, a)
            await until(lambda: b.model.requests)
            await trio.sleep(2)
        a.storage.node.lease.trouble = None  # It is back in touch, and has heard nothing yet.
        with pytest.raises(SessionBusyError):
            await transcript.lock()
        assert (await run.reply()).text == "re: slow"
