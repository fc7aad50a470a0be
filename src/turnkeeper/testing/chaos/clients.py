"""The clients of one life of the runtime. They use its public API, and note what they hear."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import trio

from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.usage import UsageReport
from turnkeeper.runs.waits import Wait, wait_of_follow_up
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services.events import Event, RunEnded, RunParked, WaitChanged
from turnkeeper.runtime.supervision.supervisor import RESTART_SECONDS
from turnkeeper.sessions.routing import Inbound
from turnkeeper.storage.sql.deliveries import Delivery
from turnkeeper.storage.sql.tables import SharedTables
from turnkeeper.testing.chaos.checker.erasure import check_erased
from turnkeeper.testing.chaos.checker.ledger import (
    CALLERS_SUMMARY,
    DAY_MS,
    DECISIONS,
    EVERY_SESSION,
    NEVER,
    SUMMARISED_NAVIGATION,
    Call,
    Ending,
    Message,
    Pending,
    tags_in,
)
from turnkeeper.testing.chaos.checker.rewinds import (
    check_edit,
    check_navigation,
    check_restore,
    check_trim,
)
from turnkeeper.testing.chaos.checker.search import check_search
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.checker.waits import GONE
from turnkeeper.testing.chaos.stage import InjectedError, Node, Stage, current_node
from turnkeeper.transcript.messages import UserMessage

T = TypeVar("T")

MAIN = "agent:main:main"
GROUP = "agent:main:slack:group:g1"
THREAD = f"{GROUP}:thread:7"
ROUTES = {
    "agent:main:slack:direct:u42": Inbound("slack", "u42"),
    "agent:main:slack:direct:u17": Inbound("slack", "u17"),
    GROUP: Inbound("slack", "g1", "group"),
    THREAD: Inbound("slack", "g1", "group", thread="7"),
}
_COMMANDS = {"/new": "reset", "/reset": "reset", "/stop": "abort"}


def verdicts_for(wait: Pending) -> tuple[str, ...]:
    """The decisions that suit a wait. A denial is the less likely."""
    return ("approved" if wait.kind == "approval" else "resolved",) * 3 + ("denied",)


class UnheardError(Exception):
    """A call was refused, or the runtime died before it answered."""


class Clients:
    def __init__(self, stage: Stage, node: Node, runtime: Runtime, nursery: trio.Nursery) -> None:
        self._node = node
        self._stage, self._runtime, self._nursery = stage, runtime, nursery
        self._ledger, self._random = stage.ledger, stage.random
        self.sending = 0

    def start(self, action: Callable[["Clients"], Awaitable[object]]) -> trio.Event:
        """Returns an event that is set when the action has ended, however it did."""
        done = trio.Event()

        async def act() -> None:
            current_node.set(self._node)
            try:
                with suppress(UnheardError):
                    await action(self)
            finally:
                done.set()

        self._nursery.start_soon(act)
        return done

    def reconnect(self) -> None:
        if len(self._stage.nodes) == 1:  # Otherwise each node has an `Adapter`.
            self.start(Clients._take_deliveries)
        for message in list(self._ledger.messages.values()):
            if message.is_awaited:
                self._follow(message, None)

    def hear(self, event: Event) -> None:
        if isinstance(event, RunEnded) and self._node.is_up:
            message = self._ledger.run_of(event.session_key, event.run_id)
            told = self._ledger.ask("final event", message.session, message.tag)
            told.result = self._stage.nodes.index(self._node), self._node.process.pid
            self._ended(message, event.outcome, "event")
        elif isinstance(event, RunParked) and self._node.is_up:
            message = self._ledger.run_of(event.session_key, event.run_id)
            self._ledger.ask("parked", message.session, message.tag)
        elif isinstance(event, WaitChanged) and self._node.is_up:
            self._saw(self._ledger.waits[event.wait.id], event.wait)

    async def send(
        self,
        session: str,
        text: str = "",
        *,
        respond: bool = True,
        command: str = "",
        racing: bool = False,
    ) -> Message:
        """Keys repeat from session to session, as chat platforms' ids do."""
        ledger, now_ms = self._ledger, self._runtime.clock.now_ms()
        tag, key = ledger.new_tag("m", session), f"k{len(ledger.messages_of(session))}"
        is_command = bool(command and not text)
        text = command if is_command else f"{command} [{tag}] {text}".strip()
        message = Message(tag, session, key, text, respond, now_ms, is_command, racing)
        ledger.messages[session, key] = message
        await self.resend(message)
        return message

    async def say(self, session: str) -> None:
        """A colleague replies."""
        ledger = self._ledger
        tag, now_ms = ledger.new_tag("m", session), self._runtime.clock.now_ms()
        said = Message(tag, session, f"said-{tag}", f"[{tag}] Hello", False, now_ms, is_said=True)
        ledger.messages[session, said.key] = said
        await self.resend(said)

    async def retry(self, message: Message) -> None:
        """Try a failed run again."""
        ledger, session = self._ledger, message.session
        tag, now_ms = ledger.new_tag("m", session), self._runtime.clock.now_ms()
        retry = Message(tag, session, f"again-{tag}", "again", True, now_ms, retries=message)
        ledger.messages[session, retry.key] = retry
        await self.resend(retry)

    async def edit(self, session: str, *, regenerates: bool) -> None:
        """Of a recent message, or of one that a rotation, a reset or an edit has left behind."""
        ledger, seen = self._ledger, self._stage.asked_entries[session]
        history = await self._do("history", session, None, self._session(session).history())
        for entry in history.entries:
            if isinstance(entry.message, UserMessage) and entry.run_id:
                seen[entry.id] = tags_in(entry.message.text)[0]
        if not seen:
            return
        entry_id = self._random.choice(list(seen)[-self._random.choice((1, 3, 50)) :])
        old = next(each for each in ledger.messages.values() if each.tag == seen[entry_id])
        tag, now_ms = ledger.new_tag("m", session), self._runtime.clock.now_ms()
        text, copies = (old.text, old) if regenerates else (f"[{tag}] edited", None)
        edit = Message(
            tag, session, f"edit-{tag}", text, True, now_ms, replaces=entry_id, copies=copies
        )
        ledger.messages[session, edit.key] = edit
        await self.resend(edit)

    async def resend(self, message: Message) -> None:
        if message.follows or (message.sends and self._is_forgettable(message)):
            return
        ledger, session = self._ledger, message.session
        effect = None
        if not message.sends or message.acknowledged == NEVER:
            if kind := "edit" if message.replaces else _COMMANDS.get(message.text.split()[0]):
                effect = ledger.ask(kind, session)
                effect.replaced = self._stage.asked_entries[session].get(message.replaces or "")
            if self._may_interrupt(session) and not message.is_said:
                ledger.ask("interrupting", session)
        kind = "retry" if message.retries else "new text" if message.replaces else "send"
        message.sends.append(call := ledger.ask(kind, session, message.tag))
        try:
            run = await self._heard(call, self._send(message, message.text))
        finally:
            if effect and message.replaces:
                effect.over, effect.refusal = call.over, call.refusal
        ledger.tell(call, "repeated" if run.repeated else "new")
        waiting = sum(
            not wait_of_follow_up(each.id) for each in self._session(session).active_runs()
        )
        cap = self._stage.settings.queue_cap
        self._node.require(Promise.OWN_TROUBLE, waiting <= cap + 1, f"{waiting} runs are queued")
        self._follow(message, run)
        if effect and not run.repeated:
            # A node that does not own the session passes a /stop on, so its outcome comes later.
            outcome = await self._heard(effect, run.outcome()) if effect.kind == "abort" else None
            ledger.tell(effect, outcome and (outcome.stopped or ()))
            if message.replaces and not ledger.may_be_erased(session, effect.asked):
                check_edit(self._stage.verdict, self._stage.witness.transcripts(), effect, message)

    async def misuse_key(self, message: Message) -> None:
        if message.acknowledged < NEVER and not (
            message.retries or message.copies or message.follows or self._is_forgettable(message)
        ):
            call = self._ledger.ask("misuse key", message.session, message.tag)
            await self._heard(call, self._send(message, "Another text."))
            self._node.require(Promise.ONCE_IN_ORDER, False, f"the key of {message.tag} was reused")

    async def abort(self, session: str, key: str | None = None) -> None:
        await self._do("abort", session, key, self._session(session).abort(key), list)

    async def patch(self, session: str) -> None:
        category = f"c{len(self._ledger.trace)}"
        await self._do("patch", session, category, self._session(session).patch(category=category))

    async def pause(self, session: str, *, paused: bool) -> None:
        """A person takes the chat over, or hands it back."""
        patching = self._session(session).patch(paused=paused)
        await self._do("pause" if paused else "hand-back", session, None, patching)

    async def choose_mode(self, session: str, mode: str) -> None:
        await self._do("queue mode", session, mode, self._session(session).patch(queue_mode=mode))

    async def read(self, session: str) -> None:
        info = self._session(session).info()
        await self._do("read", session, None, info, lambda found: found and found.row.category)

    async def page(self, session: str) -> None:
        await self._do("history", session, None, self._session(session).history(5, 2))

    async def append(self, session: str) -> None:
        tag = self._ledger.new_tag("f", session)
        await self._do("append", session, tag, self._session(session).add_context("x", f"[{tag}]"))
        self._stage.witness.stored(tag)

    async def reset(self, session: str) -> None:
        await self._do("reset", session, None, self._session(session).reset())

    async def delete(self, session: str) -> None:
        await self._do("delete", session, None, self._session(session).delete())

    async def erase(self, session: str) -> None:
        stage = self._stage
        call, _ = await self._call("erase", session, None, self._session(session).erase())
        for is_durable in (False, True):
            check_erased(self._ledger, stage.verdict, call, stage.stored(durable=is_durable))

    async def navigate(self, session: str, summary: str) -> None:
        """To an entry of the history, or to a leaf that an earlier navigation left.

        The `summary` is "written" by the runtime, "given" by the client, or "none".
        """
        handle, stage = self._session(session), self._stage
        history = await self._do("history", session, None, handle.history())
        ids = [entry.id for entry in history.entries]
        if not ids:
            return
        stage.leaves[session].append(ids[-1])
        target = self._random.choice(self._random.choice((ids, ids[-4:], stage.leaves[session])))
        kind = SUMMARISED_NAVIGATION if summary == "written" else "navigate"
        text = CALLERS_SUMMARY if summary == "given" else summary == "written"
        call, entry = await self._call(kind, session, target, handle.navigate(target, summary=text))
        if not self._ledger.may_be_erased(session, call.asked):
            check_navigation(stage.verdict, stage.witness.transcripts(), call, entry.id)

    async def trim(self, session: str, max_lines: int) -> None:
        stage, trimming = self._stage, self._session(session).trim(max_lines)
        call, lines = await self._call("trim", session, str(max_lines), trimming, lambda n: n)
        if lines is not None and not self._ledger.may_be_erased(session, call.asked):
            check_trim(stage.verdict, stage.witness.transcripts(), call, max_lines)

    async def restore(self, session: str, *, before: bool) -> None:
        handle, stage = self._session(session), self._stage
        info = await self._do("info", session, None, handle.info())
        if not (info and info.row.compaction_checkpoints):
            return
        checkpoint = self._random.choice(info.row.compaction_checkpoints)
        restoring = handle.restore(checkpoint.checkpoint_id, before=before)
        entry_id = checkpoint.post_compaction.entry_id
        call, row = await self._call("restore", session, entry_id, restoring)
        if not self._ledger.may_be_erased(session, call.asked):
            transcripts = stage.witness.transcripts()
            check_restore(stage.verdict, transcripts, call, row.session_id, before=before)

    async def search_all(self, session: str) -> None:
        """Search all sessions for one of this session's messages."""
        ledger = self._ledger
        messages = [each for each in ledger.messages_of(session) if each.has_text]
        if messages := [each for each in messages if not each.is_command]:
            message = self._random.choice(messages)
            searching = self._runtime.search(message.tag)
            call, hits = await self._call("search of all", session, message.tag, searching)
            keys = [hit.session_key for hit in hits]
            check_search(ledger, self._stage.verdict, call, message, keys)

    async def fork(self, session: str, parent: str) -> None:
        self._ledger.parents[session] = parent
        forking = self._session(session).create(parent=self._session(parent), fork=True)
        await self._do("fork", session, parent, forking)

    async def compact(self, session: str) -> None:
        call, summary = await self._call("compact", session, None, self._session(session).compact())
        if summary and not self._ledger.may_be_erased(session, call.asked):
            self._stage.witness.summarised(summary.text)

    async def decide(self, session: str, wait: Pending, verdict: str) -> None:
        """Approve, deny or resolve a wait, as someone who may."""
        waits, by = self._runtime.waits, self._ledger.peers.get(session, "staff")
        settle = {
            "approved": partial(waits.approve, by=by),
            "denied": partial(waits.deny, reason="no", by=by),
            "resolved": partial(waits.resolve, result=f"[{wait.order.tag}] done"),
        }[verdict]
        call, run = await self._call(
            verdict,
            session,
            wait.id,
            settle(wait.id),
            lambda r: "repeated" if r.repeated else "new",
        )
        seen = self._ledger.ask("seen", session, wait.id)
        seen.result, seen.since = verdict, call.asked
        self._node.require(Promise.WAITS, run.id == wait.follow_up_key, f"{wait} gave {run.id}")
        self._follow(self._ledger.run_of(session, run.id), run)

    async def read_wait(self, session: str, wait: Pending) -> bool:
        """Returns whether it is open."""
        call, found = await self._call("get", session, wait.id, self._runtime.waits.get(wait.id))
        self._saw(wait, found, call.asked)
        return bool(found and found.status == "open")

    async def close_wait(self, session: str, wait: Pending) -> None:
        """Settle a wait if it is still open."""
        if await self.read_wait(session, wait):
            with suppress(UnheardError):  # It may have expired since.
                await self.decide(session, wait, self._random.choice(verdicts_for(wait)))
            await self.read_wait(session, wait)

    async def clean_up(self) -> None:
        await self._do("clean-up", EVERY_SESSION, None, self._runtime.cleanup())

    async def read_usage(self) -> None:
        def counted(report: UsageReport) -> dict[str, int]:
            return {each.name: each.tokens - each.estimated_tokens for each in report.groups}

        await self._do("usage", EVERY_SESSION, None, self._runtime.usage("model"), counted)

    async def crash_actor(self, session: str) -> None:
        def crash(row: object) -> NoReturn:
            self._ledger.fault("actor crash", session, seconds=RESTART_SECONDS)
            raise InjectedError

        with suppress(TurnkeeperError):
            await self._session(session).delete(check=crash)

    async def spoil_batch(self) -> None:
        """Raise inside a transaction that others share. No error of theirs is excused by this."""

        def spoil(sql: object) -> NoReturn:
            raise InjectedError

        self._ledger.fault("failing job")
        with suppress(TurnkeeperError, InjectedError):
            await cast(SharedTables, self._runtime.storage)._transact(spoil)

    def _saw(self, wait: Pending, shown: Wait | None, since: int = 0) -> None:
        """An event may come late, so it has no `since`."""
        ledger, order = self._ledger, wait.order
        seen = ledger.ask("seen", wait.session, wait.id)
        seen.result, seen.since = shown.status if shown else GONE, since
        ledger.note(f"{wait} is {seen.result}")
        if not shown:
            return
        approver = order.approver if wait.kind == "approval" else None
        asked = (wait.session, order.tool, order.arguments, approver)
        is_same = (shown.session_key, shown.tool, shown.arguments, shown.approver) == asked
        self._node.require(Promise.WAITS, is_same, f"{wait} is shown as {shown}")
        wait.has_started |= shown.ran
        if shown.status in DECISIONS:  # The follow-up of an expiry is queued later.
            follow_up = ledger.run_of(wait.session, wait.follow_up_key)
            if follow_up.is_awaited:
                self._follow(follow_up, None)

    def _session(self, key: str) -> Session:
        return self._runtime.route(ROUTES[key]) if key in ROUTES else self._runtime.session(key)

    async def _send(self, message: Message, text: str) -> Run:
        self.sending += 1
        try:
            handle = self._session(message.session)
            if message.copies:
                return await handle.regenerate(message.replaces, idempotency_key=message.key)
            if message.replaces:
                return await handle.edit(message.replaces, text, idempotency_key=message.key)
            if message.is_said:
                return await handle.say(text, sender="staff", idempotency_key=message.key)
            if failed := message.retries:
                return await handle.retry(failed.key, idempotency_key=message.key)
            return await handle.send(
                text, idempotency_key=message.key, respond=message.respond, authorised=True
            )
        finally:
            self.sending -= 1

    def _is_forgettable(self, message: Message) -> bool:
        if message.retries and self._is_forgettable(message.retries):
            return True
        is_old = self._runtime.clock.now_ms() - message.first_sent_ms > DAY_MS
        if message.follows:
            jumps = self._ledger.find(message.session, "day", "month")
            is_old = any(jump.asked > message.earliest for jump in jumps)
        return is_old or self._ledger.may_be_erased(message.session, message.earliest)

    def _may_interrupt(self, session: str) -> bool:
        chosen = [call.value for call in self._ledger.find(session, "queue mode")]
        return "interrupt" in (self._stage.settings.queue_mode, *chosen)

    async def _do(
        self,
        kind: str,
        session: str,
        value: str | None,
        answer: Awaitable[T],
        told: Callable[[T], Any] = lambda result: None,
    ) -> T:
        return (await self._call(kind, session, value, answer, told))[1]

    async def _call(
        self,
        kind: str,
        session: str,
        value: str | None,
        answer: Awaitable[T],
        told: Callable[[T], Any] = lambda result: None,
    ) -> tuple[Call, T]:
        call = self._ledger.ask(kind, session, value)
        result = await self._heard(call, answer)
        self._ledger.tell(call, told(result))
        return call, result

    async def _heard(self, call: Call, answer: Awaitable[T]) -> T:
        try:
            result = await answer
        except (TurnkeeperError, InjectedError) as error:
            if self._node.is_up:
                call.refusal = getattr(error, "kind", "internal")
                self._ledger.note(f"refused {call.kind} {call.session} {call.value}: {error}")
                is_wrong = call.kind == "send" and isinstance(error, InvalidRequestError)
                self._node.require(Promise.OWN_TROUBLE, not is_wrong, f"{call.value}: {error}")
            raise UnheardError from None
        finally:
            call.over = len(self._ledger.trace) + 1
        if not self._node.is_up:
            raise UnheardError
        return result

    def _ended(self, message: Message, outcome: Outcome, how: str) -> None:
        ending = Ending(
            outcome.status,
            outcome.text,
            outcome.error_kind,
            outcome.message_id,
            outcome.answered_by,
        )
        self._stage.witness.ended(message, ending, how)

    def _follow(self, message: Message, run: Run | None) -> None:
        async def follow(clients: Clients) -> None:
            known = run
            while self._node.is_up:
                with suppress(TurnkeeperError):
                    known = known or await self._runtime.find_run(message.key, message.session)
                    outcome = await known.outcome() if known else None
                    if outcome and self._node.is_up:
                        self._ended(message, outcome, "reply")
                    elif self._node.is_up:
                        message.expired, lost = True, f"the run of {message.tag} is gone"
                        self._node.require(Promise.DURABLE, self._is_forgettable(message), lost)
                    return
                known = None
                await trio.sleep(1)

        self.start(follow)

    def note_delivery(self, delivery: Delivery) -> None:
        is_news = (delivery.session_key, delivery.run_id) not in self._ledger.messages
        message = self._ledger.run_of(delivery.session_key, delivery.run_id)
        if is_news:  # A follow-up whose process died between its commit and its event.
            self._follow(message, None)
        what = (delivery.route.peer, delivery.status, delivery.text)
        call = self._ledger.ask("delivery", message.session, message.tag)
        call.result, call.pid = what, self._node.process.pid

    async def confirm(self, delivery: Delivery) -> None:
        message = self._ledger.run_of(delivery.session_key, delivery.run_id)
        confirming = self._runtime.deliveries().confirm(delivery)
        await self._do("confirm", message.session, message.tag, confirming)

    async def _take_deliveries(self) -> None:
        """As a channel adapter does."""
        while self._node.is_up:
            with suppress(TurnkeeperError, UnheardError):
                async for delivery in self._runtime.deliveries():
                    if not self._node.is_up:
                        return
                    self.note_delivery(delivery)
                    await self.confirm(delivery)
            await trio.sleep(1)
