"""Other programs on the machine: writers that want a transcript's lock, and an editor."""

import json
from contextlib import suppress
from typing import Literal

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.files.writer import TranscriptWriter, lock_transcript
from turnkeeper.testing.chaos.checker.ledger import NEVER, STRAY
from turnkeeper.testing.chaos.checker.rows import UNKNOWN_FIELD
from turnkeeper.testing.chaos.checker.transcripts import Json, parse
from turnkeeper.testing.chaos.stage import ACQUIRE_MS, STALE_MS, STORE, Stage
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.machine import Process, Step
from turnkeeper.testing.simulation import running
from turnkeeper.transcript.messages import AssistantMessage, Text, ToolCall, ToolResultMessage

Fate = Literal["leaves", "outstays", "killed", "frozen", "breaks a pair"]


class Outsiders:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._ledger, self._random = stage, stage.ledger, stage.random
        self._files = stage.files
        self._mistake: tuple[bytes, Json] | None = None

    # Writers

    async def hold_lock(self, session: str, fate: Fate) -> None:
        if not (path := self._rows().get(session, {}).get("sessionFile")):
            return
        simulation = self._stage.simulation
        disk = SimulatedDisk(simulation)
        fault = self._ledger.fault("lock holder", session, f"{disk.pid} {fate}", NEVER)
        with running(disk.process), suppress(TurnkeeperError):
            async with lock_transcript(
                path,
                acquire_timeout_ms=ACQUIRE_MS,
                stale_ms=STALE_MS,
                max_hold_ms=self._stage.settings.max_hold_ms,
                clock=simulation.clock,
                disk=disk,
            ) as writer:
                await self._append(writer, disk.process, session)
                await self._meet(fate, writer, disk.process)
                await self._append(writer, disk.process, session)
        disk.process.kill()
        fault.lasts_seconds = trio.current_time() - fault.asked_seconds + ACQUIRE_MS / 1000

    def damage_transcript(self, session: str) -> None:
        path = self._rows().get(session, {}).get("sessionFile", "")
        if path and (file := self._files.find(path)) and file.data.endswith(b"\n"):
            self._ledger.fault("damaged line", session)
            junk = self._random.choice((b"not json\n", b'{"type":"message","id":"to', b"\r\n\n"))
            self._files.change(file, file.data + junk)

    async def _append(self, writer: TranscriptWriter, process: Process, session: str) -> None:
        tag = self._ledger.new_tag("f", session)
        call = self._ledger.ask("append", session, tag)
        await writer.append(f"[{tag}] from outside")
        if process.alive:
            self._ledger.tell(call)
            self._stage.witness.stored(tag)

    async def _meet(self, fate: Fate, writer: TranscriptWriter, process: Process) -> None:
        def kill_while_writing(step: Step) -> None:
            if step.pid == process.pid and step.action in ("write", "sync"):
                self._stage.simulation.watchers.remove(kill_while_writing)
                process.kill()

        await trio.sleep(self._random.uniform(0, 1.5))
        match fate:
            case "outstays":
                await trio.sleep(self._random.uniform(0.5, 1.5) * STALE_MS / 1000)
            case "frozen":
                process.freeze(self._random.uniform(1, 2) * STALE_MS / 1000)
            case "killed":
                self._stage.simulation.watchers.append(kill_while_writing)
            case "breaks a pair":
                name = f"{STRAY}{process.pid}"
                call = AssistantMessage((ToolCall(name, "work", {}),), stop_reason="toolUse")
                result = ToolResultMessage((Text("Nothing asked for this."),), name)
                await writer.append(call if self._random.random() < 0.5 else result)

    # The editor of sessions.json

    def add_field(self, session: str) -> None:
        if session in (rows := self._rows()) and not self._is_mistaken():
            call = self._ledger.fault("field added", session, f"e{len(self._ledger.trace)}")
            rows[session][UNKNOWN_FIELD] = call.value
            self._files.save(STORE, _as_file(rows))

    def delete_row(self, session: str) -> None:
        if session in (rows := self._rows()) and not self._is_mistaken():
            self._ledger.fault("row deleted", session)
            del rows[session]
            self._files.save(STORE, _as_file(rows))

    async def save_stale_copy(self) -> None:
        copy, edits = self._rows(), self._ledger.faults["row deleted"]
        await trio.sleep(self._random.uniform(0.5, 4))
        rows = self._rows()
        # A row that the copy has and the file has lost would be a row that the editor adds.
        if copy and rows and self._may_err() and edits == self._ledger.faults["row deleted"]:
            self._ledger.fault("stale save")
            for session in [session for session in rows if session not in copy]:
                self._ledger.fault("row deleted", session)
                del rows[session]
            self._mistake = (_as_file(copy), rows)
            self._files.save(STORE, self._mistake[0])

    def save_broken_file(self) -> None:
        if (rows := self._rows()) and self._may_err():
            self._ledger.fault("broken save")
            whole = _as_file(rows)
            self._mistake = (whole[: self._random.randrange(len(whole) - 1)], rows)
            self._files.save(STORE, self._mistake[0])

    def undo_mistake(self) -> None:
        """Before a start. That refuses a broken file, and cannot know that a copy is stale."""
        if self._mistake and self._is_mistaken():
            self._ledger.note("the editor undoes its last save")
            # A runtime that refused the mistake never learnt of a deletion just before it.
            deleted = [call.session for call in self._ledger.calls if call.kind == "row deleted"]
            for session in dict.fromkeys(deleted):
                if session not in self._mistake[1]:
                    self._ledger.fault("row deleted", session)
            self._files.save(STORE, _as_file(self._mistake[1]))
            self._mistake = None

    def _may_err(self) -> bool:
        return not (self._stage.is_starting or self._is_mistaken())

    def _is_mistaken(self) -> bool:
        return self._mistake is not None and self._files.read(STORE) == self._mistake[0]

    def _rows(self) -> Json:
        return parse(self._files.read(STORE) or b"") or {}


def _as_file(rows: Json) -> bytes:
    return json.dumps(rows, indent=1).encode()
