"""The public handle on one session."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack

from msgspec.structs import replace

from turnkeeper.compaction.job import Summary
from turnkeeper.errors import CompactionError, InvalidRequestError, RunFailedError
from turnkeeper.runs.record import Request
from turnkeeper.runs.settings import Settings
from turnkeeper.runs.work import Compact, Message, Navigate, Retry, Work
from turnkeeper.runtime.actor import commands, edits, intake, lifecycle, patches, transcripts
from turnkeeper.runtime.actor.edits import Change
from turnkeeper.runtime.actor.lifecycle import Erased
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.summaries import stored_summary
from turnkeeper.runtime.actor.sync import order_abort
from turnkeeper.runtime.handles.erasure import erase_tree
from turnkeeper.runtime.handles.files import File, read_files
from turnkeeper.runtime.handles.info import SessionInfo, describe
from turnkeeper.runtime.handles.inspection import (
    NextRequest,
    TokenHistory,
    next_request,
    token_history,
)
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.validate import (
    as_text,
    check_run_id,
    checked,
    injected_note,
    storable,
)
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.keys import agent_of, is_synthetic
from turnkeeper.sessions.listing import Listed
from turnkeeper.sessions.patch import Changes
from turnkeeper.sessions.routing import Inbound, last_route
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.lock_wait import when_unlocked
from turnkeeper.tools.outputs import output_type
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History
from turnkeeper.transcript.messages import Document, Image, Sender
from turnkeeper.transcript.recall import Hit

T = TypeVar("T")


class Session:
    """One conversation. A handle costs nothing, and reading through it changes nothing."""

    def __init__(self, supervisor: Supervisor, key: str, route: Inbound | None = None) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._storage = supervisor.services.storage
        self.key, self.agent_id, self.route = key, agent_of(key), route

    def __repr__(self) -> str:
        return f"<Session {self.key}>"

    async def send(
        self,
        text: str,
        *,
        sender: Sender | str | None = None,
        metadata: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        images: Sequence[Image] = (),
        files: Sequence[File] = (),
        respond: bool = True,
        authorised: bool | None = None,
        output: Any = None,
        temperature: float | None = None,
        max_output_tokens: int | None = None,
        tool_choice: str | None = None,
    ) -> Run:
        """Return once the message is durable. Its run's id is the idempotency key.

        `sender` and `metadata` are stored with it and given to tools. With `respond=False` it is
        only stored, as context for later. `authorised` says whether its slash commands count; by
        default they do unless it has a sender or a route.

        `files` are PDFs, text files or pictures: each a path, a name with bytes, or a block.
        With an `output`, which is a type or a JSON Schema, the reply's `output` is a checked value
        of it. `tool_choice` is `auto`, `none`, `required` or the name of a tool to force.
        """
        typed = None if output is None else output_type(output)
        settings = Settings(
            temperature, max_output_tokens, tool_choice, typed.stored if typed else None
        )
        request = Request(
            text=text,
            images=tuple(images),
            files=await read_files(files) if files else (),
            settings=None if settings == Settings() else settings,
            sender=Sender(sender) if isinstance(sender, str) else sender,
            metadata=None if metadata is None else dict(metadata),
            route=self.route,
            respond=respond,
        )
        run = await self.submit(request, idempotency_key, authorised=authorised)
        run._output = typed
        return run

    async def submit(
        self,
        request: Request,
        idempotency_key: str | None = None,
        *,
        authorised: bool | None = None,
    ) -> Run:
        """`send`, with every option: a model or a time-out for this run, or another origin."""
        request = checked(request, idempotency_key)
        command = (
            commands.parse_command(request.text) if request.respond and not request.output else None
        )
        if command and authorised is None:
            authorised = commands.may_command(request, self._services.config)

        async def step(state: SessionState) -> intake.Accepted:
            record = state.new_record(Message(), request, idempotency_key)
            if command and authorised:
                return await commands.obey(state, record, *command)
            return await intake.accept(state, record)

        is_stop = bool(command and authorised and command[0].name == "stop")
        return self._handle(*await self._ask(step, urgent=is_stop))

    async def say(
        self, text: str, *, sender: Sender | str | None = None, idempotency_key: str | None = None
    ) -> Run:
        """Send a colleague's reply. Returns once it is durable. No model is called.

        It takes its place in the queue, and is then stored and delivered as the model's replies
        are: to this handle's route, or else to where the last message came from. The model later
        reads it as its own side's. No abort withdraws it. To keep the model out meanwhile, call
        `patch(paused=True)` first.

        Args:
            text: The reply. It is never read as a slash command.
            sender: Who wrote it. The history and the delivery name them.
            idempotency_key: The run's id. The same key again gives the same run.

        Raises:
            InvalidRequestError: The text is blank or too large, or the session takes no messages.
            UnavailableError: The runtime is stopping, or the session's queue is full.
        """
        sender = Sender(sender) if isinstance(sender, str) else sender
        request = checked(Request(text=text, sender=sender, respond=False), idempotency_key)

        async def step(state: SessionState) -> intake.Accepted:
            routed = replace(request, route=self.route or last_route(state.row))
            work = Message(as_assistant=True, is_reply=True)
            return await intake.accept(state, state.new_record(work, routed, idempotency_key))

        return self._handle(*await self._ask(step))

    async def _say(self, request: Request, idempotency_key: str | None = None) -> Run:
        """Queue the request's text, to be stored as the model's own message. No model is called."""
        request = checked(replace(request, respond=False), idempotency_key)

        async def step(state: SessionState) -> intake.Accepted:
            record = state.new_record(Message(as_assistant=True), request, idempotency_key)
            return await intake.accept(state, record)

        return self._handle(*await self._ask(step))

    async def edit(
        self,
        entry_id: str,
        text: str,
        *,
        attachments: Sequence[Image | Document] | None = None,
        idempotency_key: str | None = None,
        by: str | None = None,
    ) -> Run:
        """Replace one of a person's messages, and answer the new one. Returns once that is durable.

        The old message and all that came after it are withdrawn: the model is not sent them again,
        and any run in progress is aborted. What tools have done is not undone. The new message
        keeps the old one's sender and metadata, and is never read as a slash command.

        Args:
            entry_id: The old message's entry. It may be from before a compaction or a rotation.
            text: The new text.
            attachments: The new pictures and documents. By default the old ones stay.
            idempotency_key: The new run's id. The same key again gives the same run.
            by: If given, the old message must be from the sender with this id.

        Raises:
            InvalidRequestError: The conversation has no such message, it is another sender's, the
                new one is blank or too large, or the session takes no messages.
            UnavailableError: The runtime is stopping, or storage takes no writes.
        """
        change = Change(entry_id, as_text(text, "A message"), attachments, by)
        return await self.resubmit(change, Request(text="", route=self.route), idempotency_key)

    async def regenerate(
        self,
        entry_id: str | None = None,
        *,
        idempotency_key: str | None = None,
        by: str | None = None,
    ) -> Run:
        """Withdraw a reply, and have its message answered again. Otherwise this is as `edit`.

        Args:
            entry_id: The person's message to answer again. By default it is the last one.
        """
        change = Change(entry_id, by=by)
        return await self.resubmit(change, Request(text="", route=self.route), idempotency_key)

    async def resubmit(
        self, change: Change, options: Request, idempotency_key: str | None = None
    ) -> Run:
        """`edit` or `regenerate`, with the route, model and other `options` that `submit` takes."""
        # The old content is not known yet, so a stand-in keeps a regenerate from seeming blank.
        text = change.text if change.text and change.text.strip() else "-"
        options = checked(options.with_content(text, change.attachments or ()), idempotency_key)
        accept = partial(edits.accept, change=change, options=options, run_id=idempotency_key)
        return self._handle(*await self._ask(accept))

    async def find_message(self, matches: Callable[[Entry], bool]) -> Entry | None:
        """The newest message of a person that `matches`, among those that `edit` can reach."""
        row = await self._row()
        found = row and await edits.find_message(self._storage, self.key, row, matches)
        return found.entry if found else None

    async def retry(self, run_id: str, *, idempotency_key: str | None = None) -> Run:
        """Give a failed run a new one, which goes on from the last entry that it stored.

        No message is stored twice, and no tool runs again. The new run has the failed one's sender,
        route and options.

        Args:
            run_id: A run of the last 24 hours that ended with an error.
            idempotency_key: The new run's id. Without one, asking twice gives the same run too.

        Raises:
            InvalidRequestError: The run did not fail, or a later message has come.
        """
        check_run_id(idempotency_key)

        async def step(state: SessionState) -> intake.Accepted:
            record = await state.storage.find_run(self.key, run_id)
            if not (failed := record and record.failed_turn):
                raise InvalidRequestError(f"There is no failed run {run_id!r} to retry.")
            new_id = idempotency_key or failed.retry_id
            return await intake.accept(
                state, state.new_record(Retry(failed.message_id), failed.request, new_id)
            )

        return self._handle(*await self._ask(step))

    async def abort(self, run_id: str | None = None) -> Sequence[str]:
        """End one run, or all of them and any compaction. Returns the ids of those that ended."""

        async def step(state: SessionState) -> list[str] | LiveRun:
            return await (state.abort(run_id) if state.is_owner else order_abort(state, run_id))

        stopped = await self._supervisor.ask(self.key, step, urgent=True)
        if isinstance(stopped, list):
            return stopped
        return list((await stopped.ended.wait()).stopped or ())

    async def patch(self, **changes: Unpack[Changes]) -> Row:
        """Change the row, making it if there is none. Returns once that is durable.

        With `paused=True`, messages are stored and no model answers them, now or later. A reply
        that is being written is dropped, and a tool that is running finishes.
        """
        return await self._ask(partial(patches.patch, changes=changes))

    async def reset(self) -> Row:
        """Abort all runs and start a new transcript. The old one is archived."""
        return await self._ask(transcripts.reset)

    async def compact(self, focus: str | None = None) -> Summary | None:
        """Summarise the context, after the messages that wait. `None` if there is nothing to do.

        Raises `CompactionError` if no summary could be made; the context is then as it was.
        """
        work = Compact(None if focus is None else as_text(focus, "A focus") or None)
        entry_id = await self._do(work) if await self._row() else None
        return await stored_summary(self._storage, self.key, await self._row(), entry_id)

    async def create(
        self, *, parent: "Session | None" = None, fork: bool = False, **changes: Unpack[Changes]
    ) -> Row:
        """Make the session, unless it exists. A `fork` starts with its parent's context.

        A parent that is running is refused, unless this is a sub-agent: its tool is that run.
        """

        def parent_is_running() -> bool:
            return bool(parent and parent.active_runs()) and not is_synthetic(self.key)

        async def step(state: SessionState) -> Row:
            await self._supervisor.watch([parent.key] if parent and fork else [])
            return await lifecycle.create(
                state,
                changes,
                parent.key if parent else None,
                fork=fork,
                parent_is_running=parent_is_running,
            )

        return await self._ask(step)

    async def delete(
        self, *, keep_transcript: bool = False, check: Callable[[Row], None] | None = None
    ) -> bool:
        """Abort its runs, remove its row and rename its transcript. `False` if there was none.

        `check` is given the row at the last moment, and refuses by raising a `TurnkeeperError`.
        """
        return await self._ask(lambda state: lifecycle.delete(state, keep_transcript, check))

    async def erase(self) -> Erased:
        """Abort its runs and remove every trace of it, for good, and of its sub-agents.

        Its forks are only named.
        """
        return await erase_tree(self._supervisor, self.key)

    async def restore(self, checkpoint_id: str, *, before: bool = False) -> Row:
        """Go back to the context just after a compaction, or just `before` it."""

        async def step(state: SessionState) -> Row:
            source = await lifecycle.checkpoint_source(
                self._storage, self.key, checkpoint_id, before
            )
            return await lifecycle.continue_from(state, source, "restore")

        return await self._ask(step)

    async def branch(self, checkpoint_id: str, *, before: bool = False) -> "Session":
        """As `restore`, but in a new session, leaving this one as it is."""
        await self._existing_row()
        source = await lifecycle.checkpoint_source(self._storage, self.key, checkpoint_id, before)
        key = f"agent:{self.agent_id}:dashboard:{self._services.clock.new_id()}"
        child = Session(self._supervisor, key)
        await child._ask(lambda state: lifecycle.create(state, {}, self.key, source=source))
        return child

    async def trim(self, max_lines: int) -> int | None:
        """Go on with the last lines only, and no summary. Returns how many, if any had to go."""
        return await self._ask(partial(lifecycle.trim, max_lines=max_lines))

    async def navigate(self, entry_id: str, *, summary: str | bool = True) -> Entry:
        """Carry on from another entry of the transcript. The branch that is left stays in it.

        The model is told of that branch by `summary`: your text, one written now, or nothing.
        """
        entry_id = as_text(entry_id, "An entry's id")
        summary = summary if isinstance(summary, bool) else as_text(summary, "A summary")
        moved_id = await self._do(Navigate(entry_id, summary)) or ""
        moved = await self.entry(moved_id)  # A `leaf` entry is read as its target.
        return (
            moved if moved and moved.id == moved_id else Entry("leaf", moved_id, target_id=entry_id)
        )

    async def inject(self, text: str, label: str | None = None) -> Entry:
        """Add a note that people see in the history, and that no model is sent."""
        return await self._add(injected_note(text, label, self._services.clock))

    async def add_state(self, custom_type: str, data: Any) -> Entry:
        """Keep JSON in the transcript, as a `custom` entry. Neither people nor models see it."""
        entry_id, data = self._services.clock.new_id(), storable(data)
        return await self._add(
            Entry("custom", entry_id, custom_type=as_text(custom_type, "A type"), data=data)
        )

    async def add_context(self, custom_type: str, text: str, *, display: bool = False) -> Entry:
        """Tell the model something, as a `custom_message`. People see it only with `display`."""
        entry = Entry(
            "custom_message",
            self._services.clock.new_id(),
            custom_type=as_text(custom_type, "A type"),
            content=checked(Request(text=text), None).text,
            display=display,
        )
        return await self._add(entry)

    async def entry(self, entry_id: str) -> Entry | None:
        """Any entry of the current transcript."""
        row = await self._row()
        if row is None:
            return None
        branch = await self._storage.tail(self.key, row, bool, entry_id, attachments=False)
        return branch.entries[-1] if branch.entries else None

    async def info(self) -> SessionInfo | None:
        """`None` if the session has no row."""
        await self._supervisor.watch([self.key])
        row = await self._row()
        return describe(self._supervisor, Listed(self.key, self.agent_id, row)) if row else None

    async def history(
        self, limit: int = 200, offset: int | None = None, *, attachments: bool = True
    ) -> History:
        """The newest messages, compacted ones too. `offset` counts back from the newest.

        Without `attachments`, large pictures and documents have empty `data`, which is far quicker.
        """
        if limit < 1 or (offset or 0) < 0:
            raise InvalidRequestError("A page's limit is at least 1, and its offset at least 0.")
        await self._supervisor.watch([self.key])
        row = await self._row()
        if row is None:
            return History()
        return await self._storage.history(self.key, row, limit, offset, attachments=attachments)

    async def entries_after(self, message_id: str, *, attachments: bool = True) -> Sequence[Entry]:
        """The history since that message, across rotations and resets. `""` is the start."""
        row = await (self._existing_row() if message_id else self._row())
        if row is None:
            return []
        return await self._storage.entries_after(self.key, row, message_id, attachments=attachments)

    async def search(self, query: str, *, around: str | None = None) -> Sequence[Hit]:
        """Search this session's whole past, as its model can; or read `around` a message id."""
        row = await self._row()
        return await self._storage.search(self.key, row, query, around) if row else []

    async def context(self) -> Context:
        """What the model still sees."""
        if (row := await self._row()) is None:
            return Context()
        return Context.of((await self._storage.tail(self.key, row, covers_context)).entries)

    async def next_request(self) -> NextRequest:
        """The context as the model would be sent it now, with the system prompt and the tools."""
        return await next_request(self._services, self.key, await self.context())

    async def token_history(self, limit: int = 1000) -> TokenHistory:
        """The size of each model call among the newest `limit` messages, and the compactions."""
        entries, row = (await self.history(limit, attachments=False)).entries, await self._row()
        return token_history(entries, (row and row.compaction_checkpoints) or ())

    def active_runs(self) -> list[Run]:
        """The run in progress, then those that wait. They may be from before a restart."""
        state = self._supervisor.sessions.get(self.key)
        return [self._handle(run, False) for run in state.queue.active] if state else []

    async def _do(self, work: Work) -> str | None:
        """Queue work behind the messages that wait. Returns the id of the entry that it made."""
        accepted = await self._ask(lambda state: intake.accept(state, state.new_record(work)))
        try:
            return (await self._handle(*accepted).reply()).message_id
        except RunFailedError as error:
            for kind in (CompactionError, InvalidRequestError):
                if error.kind == kind.kind:
                    raise kind(str(error)) from None
            raise

    async def _add(self, entry: Entry) -> Entry:
        timeout_ms = self._services.config.session.write_lock.acquire_timeout_ms
        add = partial(self._ask, partial(lifecycle.add_entry, entry=entry))
        return await when_unlocked(add, timeout_ms)

    async def _existing_row(self) -> Row:
        if row := await self._row():
            return row
        raise InvalidRequestError(f"There is no session {self.key!r}.")

    async def _row(self) -> Row | None:
        await self._storage.refresh_row(self.key)
        row = self._storage.row(self.key)
        return row and self._storage.located(self.key, row)

    async def _ask(self, step: Callable[[SessionState], Awaitable[T]], urgent: bool = False) -> T:
        if self.agent_id not in self._services.config.agents:
            known = ", ".join(self._services.config.agents)
            raise InvalidRequestError(f"There is no agent {self.agent_id!r}; there is {known}.")
        return await self._supervisor.ask(self.key, step, urgent=urgent)

    def _handle(self, run: LiveRun, repeated: bool) -> Run:
        return Run(run, self, repeated)
