"""Steps that open, settle and cancel a session's waits. `runs.waits` has the invariants."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError, ToolError
from turnkeeper.runs import waits
from turnkeeper.runs.record import RunRecord
from turnkeeper.runs.waits import Wait, WaitingCall
from turnkeeper.runs.work import Decision
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.events import WaitChanged
from turnkeeper.storage.sql.waits import Opening, StoredWait
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry, epoch_ms

_RUN_HAS_ENDED = "Not run: the run that asked for this has ended."


async def open_wait(session: SessionView, run: RunRecord, call: WaitingCall) -> Wait:
    """The call's wait; or an open one for the same thing. Raises `ToolError` past the limit.

    A sub-agent's wait belongs to the chat's run, as only the chat can tell anyone its outcome.
    """
    assert run.request is not None
    if not (parents := run.request.parents):
        return await _open(session, run, call, ())
    chats = await session.storage.find_run(parents[0].session_key, parents[0].run_id)
    if not chats or chats.outcome:
        raise ToolError(_RUN_HAS_ENDED)
    below = (*(parent.session_key for parent in parents[1:]), session.key)
    return await _open(session, chats, call, below)


async def _open(
    session: SessionView, run: RunRecord, call: WaitingCall, subagents: tuple[str, ...]
) -> Wait:
    table, key, request = session.storage.waits, run.session_key, run.request
    assert request is not None
    wait = waits.opened(call, key, run.run_id, request, session.clock.now_ms())
    wait = replace(wait, subagents=subagents)
    if stored := await table.find(wait.id):
        return stored.wait
    open_waits = await table.open(key)
    if twin := waits.twin_of(wait, open_waits):
        return twin
    if len(open_waits) >= waits.MAX_OPEN:
        raise ToolError(
            f"Not run: {waits.MAX_OPEN} calls of this chat await their outcome already."
        )
    if not await table.add(Opening(wait, waits.follow_up_request(request), run.needs_code)):
        raise ToolError(_RUN_HAS_ENDED)
    session.publish(WaitChanged(key, wait))
    return wait


async def fail_wait(session: SessionView, wait: Wait, reason: str) -> None:
    """A deferred function has raised. The call's own result says so, so there is no follow-up."""
    decision = Decision("failed", session.clock.now_ms(), reason=reason)
    if await session.storage.waits.fail(wait.id, decision):
        failed = replace(wait, status="failed", decided_at=decision.at, reason=reason)
        session.publish(WaitChanged(wait.session_key, failed))


async def cancel_all(session: SessionView) -> None:
    await _cancel(session, await session.storage.waits.cancellable(session.key))


async def cancel_withdrawn(
    session: SessionView,
    read_kept: Callable[[], Awaitable[Sequence[Entry]]],
    first_withdrawn: Entry | None = None,
) -> None:
    """Cancel the waits whose calls the session will not have once it has gone back.

    `read_kept` reads the entries that it goes back to. Call this first, so that a crash in between
    runs nothing.
    """
    row, live = session.row, await session.storage.waits.cancellable(session.key)
    if row and live:
        now = Context.of((await session.storage.tail(session.key, row, covers_context)).entries)
        entries = await read_kept()
        last = [first_withdrawn] if first_withdrawn else entries
        kept_at_ms = max((epoch_ms(entry.timestamp) or 0 for entry in last), default=0)
        kept = Context.of(entries)
        await _cancel(session, [w for w in live if waits.is_withdrawn(w, now, kept, kept_at_ms)])


async def find(session: SessionView, wait_id: str) -> StoredWait | None:
    """A wait of this session. If the row was deleted by hand, the wait is cancelled first."""
    if session.row is None:
        await cancel_all(session)
    return await session.storage.waits.find(wait_id)


async def tell_cancelled(session: SessionView, run_id: str) -> None:
    """The commit of a run's abort has cancelled the waits that it opened."""
    for wait in await session.storage.waits.opened_by(session.key, run_id):
        if wait.status == "cancelled":
            session.publish(WaitChanged(session.key, wait))


def no_such_wait(wait_id: str) -> InvalidRequestError:
    return InvalidRequestError(f"There is no wait {wait_id[:100]!r}.")


async def _cancel(session: SessionView, doomed: Sequence[Wait]) -> None:
    for wait in await session.storage.waits.cancel(doomed) if doomed else ():
        session.publish(WaitChanged(wait.session_key, wait))
