"""One reply, as the AI SDK's UI message stream."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.http import ui_messages
from turnkeeper.http.approvals import Approvals
from turnkeeper.http.request import HttpRequest
from turnkeeper.http.run_watch import RunWatch
from turnkeeper.http.ui_messages import Chunker
from turnkeeper.methods.history import newest_first
from turnkeeper.protocol.messages import Json
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.handles.run import Run
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage


class Watched(NamedTuple):
    run: Run
    watch: RunWatch


class ReplyStream:
    """Streams the runs of one reply, in order. There are several only after approvals."""

    def __init__(self, request: HttpRequest, runs: Sequence[Watched]) -> None:
        self._exchange, self._runs = request.exchange, runs
        self._view = request.call.caller.grant.view
        self._session = request.call.session(runs[0].run.session_key)
        self._approvals = Approvals(request.call, self._session.key)
        self._first_run = runs[0].run.id
        self._entries: dict[str, Entry] = {}
        """The reply's entries by id, oldest first."""
        self._chunker = Chunker()
        self._unsent: list[Json] = []

    async def send_new(self) -> None:
        """For a run whose watch has seen all of it."""
        await self._send()

    async def replay(self) -> None:
        """From the reply's start, whatever has happened so far."""
        await self._catch_up()
        await self._send()

    async def carry_on(self) -> None:
        """For follow-ups. The client has the reply as it was before their waits were decided."""
        await self._catch_up()
        ids = {run.id for run, _ in self._runs}
        before = [entry for entry in self._entries.values() if entry.run_id not in ids]
        await self._approvals.look_up(before)
        waits = {
            wait.id: replace(wait, status="open") if wait.follow_up_id in ids else wait
            for wait in self._approvals.by_id.values()
        }
        self._chunker = Chunker(ui_messages.reply_parts(before, self._view, waits))
        await self._send()

    async def _send(self) -> None:
        exchange = self._exchange
        exchange.add_header("x-vercel-ai-ui-message-stream", "v1")
        await exchange.start_events()
        self._unsent = [{"type": "start", "messageId": ui_messages.reply_id_of(self._first_run)}]
        async with exchange.while_connected() as nursery:
            for run, watch in self._runs:
                nursery.start_soon(watch.wait_for_end, run)
                outcome = await self._follow(run, watch)
                if outcome.status == "error":
                    break
            await exchange.end_events([*self._unsent, ui_messages.last_chunk(outcome, self._view)])

    async def _follow(self, run: Run, watch: RunWatch) -> Outcome:
        """Stream one run until it ends. Its last chunks are left unsent, to share a write."""
        changes, parts, stored = -1, list[Json](), ""
        while not (outcome := await watch.wait()):
            while changes != watch.changes:  # Mostly only the text has changed.
                changes, parts = watch.changes, await self._stored_parts(watch, watch.progress)
                stored = ui_messages.stored_text(list(self._entries.values()), run.id)
            self._update(watch, parts + ui_messages.draft_parts(watch.text, stored))
            chunks, self._unsent = self._unsent, []
            await self._exchange.write_events(chunks)
        watch.parked = None
        if _is_a_command(outcome):
            self._unsent += self._chunker.chunks(ui_messages.said_by_gateway(outcome.text))
            return outcome
        if outcome.message_id and outcome.message_id not in watch.entries | self._entries:
            await self._read_stored()  # Another gateway ran it, and an event was lost.
        self._update(watch, await self._stored_parts(watch, {}))
        return outcome

    async def _stored_parts(self, watch: RunWatch, progress: Mapping[str, str]) -> list[Json]:
        self._entries |= watch.entries
        entries = list(self._entries.values())
        await self._approvals.look_up(entries)
        return ui_messages.reply_parts(entries, self._view, self._approvals.by_id, progress)

    def _update(self, watch: RunWatch, parts: Sequence[Json]) -> None:
        self._unsent += [*self._chunker.chunks(parts), *self._chunker.outage(watch.parked)]

    async def _catch_up(self) -> None:
        """Learn what happened before the watches began."""
        for run, watch in self._runs:
            watch.text, watch.parked = run.text, run.parked.kind if run.parked else None
        self._first_run = await self._approvals.first_run(self._first_run)
        outcome = self._runs[0].run.outcome_nowait()
        if not (outcome and _is_a_command(outcome)):
            await self._read_stored()

    async def _read_stored(self) -> None:
        """Read back to the reply's first run: to its message, or to the reply before it."""
        first, run, stored = self._first_run, self._runs[0].run, list[Entry]()
        has_reached_it = run.id == first and not run.outcome_nowait()
        async with aclosing(newest_first(self._session)) as entries:
            async for entry in entries:
                if not entry.run_id:
                    continue
                is_ours = await self._approvals.first_run(entry.run_id) == first
                is_request = isinstance(entry.message, UserMessage)
                if is_ours if is_request else has_reached_it and not is_ours:
                    break
                if is_ours:
                    stored.append(entry)
                    has_reached_it |= entry.run_id == first
        self._entries = {entry.id: entry for entry in reversed(stored)}


def _is_a_command(outcome: Outcome) -> bool:
    """A slash command's reply is in its outcome, and not in the transcript."""
    return outcome.status == "reply" and not outcome.model
