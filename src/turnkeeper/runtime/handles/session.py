"""The public handle on one session."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack

import trio
from msgspec.structs import replace

from turnkeeper.compaction.job import Summary
from turnkeeper.errors import CompactionError, InvalidRequestError, RunFailedError, UnavailableError
from turnkeeper.runs.quota import Customer, check_size, file_megabytes, routed_customer
from turnkeeper.runs.record import Request
from turnkeeper.runs.settings import Settings
from turnkeeper.runs.work import Compact, Message, Navigate, Retry, Work
from turnkeeper.runtime.actor import commands, edits, intake, lifecycle, patches, transcripts
from turnkeeper.runtime.actor.edits import Change
from turnkeeper.runtime.actor.lifecycle import Erased
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.summaries import told_summary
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
from turnkeeper.runtime.handles.pending import Pending, pending_in
from turnkeeper.runtime.handles.run import Reply, Run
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
from turnkeeper.transcript.history import History, Location, Past
from turnkeeper.transcript.messages import Document, Image, Sender
from turnkeeper.transcript.recall import Hit

T = TypeVar("T")

_CHILDREN_SECONDS = 2


class Session:
    """The handle on one conversation. It costs nothing, and reading through it changes nothing.

    `Runtime.session` and `Runtime.route` make it. Its methods take effect in the order that they
    are called, and a change is durable when its method returns.

    Besides the errors that each names, a method that changes something raises
    `InvalidRequestError` if the key's agent does not exist, `UnavailableError` if the runtime has
    stopped or storage takes no writes, and `SessionBusyError` if another process keeps the lock.

    Attributes:
        key: The whole session key.
        agent_id: The agent that answers it.
        route: The chat that replies are delivered to, if `Runtime.route` made the handle.
    """

    def __init__(self, supervisor: Supervisor, key: str, route: Inbound | None = None) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._storage = supervisor.services.storage
        self.key, self.agent_id, self.route = key, agent_of(key), route
        self._refusal_if_new: Exception | None = None
        """What any change raises while the session has no row, if its holder may not make it."""
        self._end_user: Customer | None = None
        """Set by the gateway, for a handle that acts for an end user's token."""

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
        """Queue a message, and return its run once the message is durable.

        The run goes on whether or not anyone waits for it, and after a crash too.

        Args:
            text: The message, or a slash command.
            sender: Who wrote it, or their id. It is stored with the message, and given to tools.
            metadata: JSON that is stored, and given to tools and deliveries, but not to the model.
            idempotency_key: The run's id. For 24 hours, the same key again gives the same run.
            images: Pictures.
            files: PDFs, text files or pictures: each a path, a name with bytes, or a block.
            respond: With `False` the message is only stored, as context for later.
            authorised: Whether slash commands count. By default they do unless the message has a
                sender or a route that `commands.allowFrom` does not name.
            output: A type or a JSON Schema. The reply's `output` is then a checked value of it.
            temperature: The model's temperature for this run.
            max_output_tokens: The most that each model call of this run may write.
            tool_choice: `auto`, `none`, `required`, or the name of a tool to force.

        Raises:
            InvalidRequestError: The message is blank or too large, the key was used for another
                message, or the session takes no messages.
            UnavailableError: The queue is full, or the runtime is stopping. Nothing was stored.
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
        """Do as `send` does, with every option that a run can have. It returns and raises the same.

        Args:
            request: The message, with such options as a model or a time-out for this run.
            idempotency_key: The run's id. For 24 hours, the same key again gives the same run.
            authorised: Whether slash commands count, as for `send`.
        """
        request = checked(request, idempotency_key)
        customer = self._customer_of(request)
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
        if is_stop or not request.respond:
            return self._handle(*await self._ask(step, urgent=is_stop))
        return await self._start(step, customer, idempotency_key, request)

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
        """Withdraw a reply, and have its message answered again. It returns and raises as `edit`.

        Args:
            entry_id: The person's message to answer again. By default it is the last one.
            idempotency_key: The new run's id. The same key again gives the same run.
            by: If given, that message must be from the sender with this id.
        """
        change = Change(entry_id, by=by)
        return await self.resubmit(change, Request(text="", route=self.route), idempotency_key)

    async def resubmit(
        self, change: Change, options: Request, idempotency_key: str | None = None
    ) -> Run:
        """Do as `edit` or `regenerate` does, with every option that a run can have.

        Args:
            change: Which message, and what replaces it.
            options: The new run's route, model and other options. Its text is not used.
            idempotency_key: The new run's id. The same key again gives the same run.
        """
        # The old content is not known yet, so a stand-in keeps a regenerate from seeming blank.
        text = change.text if change.text and change.text.strip() else "-"
        options = checked(options.with_content(text, change.attachments or ()), idempotency_key)
        customer = self._customer_of(options)
        accept = partial(edits.accept, change=change, options=options, run_id=idempotency_key)
        return await self._start(accept, customer, idempotency_key, options)

    async def find_message(self, matches: Callable[[Entry], bool]) -> Entry | None:
        """Return the newest person's message that `edit` can reach and that matches, or `None`.

        Args:
            matches: A test of one entry.
        """
        row = await self._row()
        found = row and await edits.find_message(self._storage, self.key, row, matches)
        return found.entry if found else None

    async def retry(self, run_id: str, *, idempotency_key: str | None = None) -> Run:
        """Return a new run for a failed one. It goes on from the last entry that was stored.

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

        customer = self._customer_of(Request(text="", route=self.route))
        return await self._start(step, customer, idempotency_key)

    async def abort(self, run_id: str | None = None) -> Sequence[str]:
        """Stop runs for good. Nothing of them starts afterwards, even after a restart.

        Args:
            run_id: The run to stop, with any that share its turn. Without it, all runs and any
                compaction are stopped.

        Returns:
            The ids of the runs that this ended.
        """
        children: list[LiveRun] = []

        async def step(state: SessionState) -> list[str] | LiveRun:
            if (turn := state.queue.turn) and run_id in (None, *(run.id for run in turn.runs)):
                children.extend(turn.leader.children)
            return await (state.abort(run_id) if state.is_owner else order_abort(state, run_id))

        stopped = await self._supervisor.ask(self.key, step, urgent=True)
        if isinstance(stopped, list):
            with trio.move_on_after(_CHILDREN_SECONDS), suppress(UnavailableError):
                for child in children:  # Each aborts itself, now that its parent has ended.
                    await child.ended.wait()
                    children.extend(child.children)
            return stopped
        return list((await stopped.ended.wait()).stopped or ())

    async def patch(self, *, create: bool = True, **changes: Unpack[Changes]) -> Row:
        """Change the session's row, making it if there is none, and return the new row.

        Args:
            create: With `False`, a session that has no row is refused.
            **changes: The fields to set, such as `label`, `model` or `pinned`. `None` clears one.
                With `paused=True`, messages are stored and no model answers them, now or later. A
                reply that is being written is dropped, and a tool that is running finishes.

        Raises:
            InvalidRequestError: A field or a value is not valid. Nothing is changed.
        """

        async def step(state: SessionState) -> Row:
            if self._end_user:
                await self._services.quotas.check_room(self._end_user, self.key)
            return await patches.patch(state, changes=changes, create=create)

        return await self._ask(step)

    async def reset(self) -> Row:
        """Abort all runs, cancel all waits, and start a new transcript. The old one is archived.

        Returns:
            The new row.
        """
        return await self._ask(transcripts.reset)

    async def compact(self, focus: str | None = None) -> Summary | None:
        """Summarise the context, after the messages that wait.

        Args:
            focus: What the summary should take most care of.

        Returns:
            The summary, or `None` if there was nothing to summarise.

        Raises:
            CompactionError: No summary could be made. The context is as it was.
            RunAbortedError: An abort or a reset stopped it.
        """
        work = Compact(None if focus is None else as_text(focus, "A focus") or None)
        if not await self._row():
            return None
        done = await self._do(work)
        return told_summary(done.text, done.message_id, await self._row())

    async def create(
        self, *, parent: "Session | None" = None, fork: bool = False, **changes: Unpack[Changes]
    ) -> Row:
        """Make the session, and return its row. One that exists already is left as it is.

        Args:
            parent: The session that it comes from. It takes over that session's chosen model.
            fork: Start with a copy of the parent's context.
            **changes: Fields of the row, as for `patch`.

        Raises:
            InvalidRequestError: The parent does not exist, or a fork has none.
            UnavailableError: A fork's parent is running. That is allowed only for a sub-agent.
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
        """Abort its runs, remove its row and archive its transcript. `erase` removes that too.

        Args:
            keep_transcript: Leave the transcript under its own name.
            check: Is given the row at the last moment, and refuses by raising a `TurnkeeperError`.

        Returns:
            `False` if there was no such session.

        Raises:
            InvalidRequestError: It is an agent's main session, which can be reset or erased.
        """
        return await self._ask(lambda state: lifecycle.delete(state, keep_transcript, check))

    async def erase(self) -> Erased:
        """Abort its runs and remove every trace of it, for good, and of its sub-agents.

        Returns:
            What was found. It names the session's forks, which are not erased.
        """
        return await erase_tree(self._supervisor, self.key)

    async def restore(self, checkpoint_id: str, *, before: bool = False) -> Row:
        """Abort all runs, and go back to a compaction. The transcript that is left stays on disk.

        Args:
            checkpoint_id: One of the row's `compaction_checkpoints`.
            before: Take the context from just before that compaction, and not from just after.

        Returns:
            The new row.

        Raises:
            InvalidRequestError: There is no such checkpoint, or its transcript is gone.
        """

        async def step(state: SessionState) -> Row:
            source = await lifecycle.checkpoint_source(
                self._storage, self.key, checkpoint_id, before
            )
            return await lifecycle.restore(state, source)

        return await self._ask(step)

    async def pasts(self) -> Sequence[Past]:
        """List what the session has left by a reset, a rotation or going back, newest first.

        `history` reads one, and `restore_past` returns to it. What an edit withdrew is in none.
        """
        row = await self._row()
        return await self._storage.pasts(self.key, row) if row else []

    async def restore_past(self, past_id: str) -> Row:
        """Abort all runs, and go on from the end of a past. What is left becomes a past itself.

        Args:
            past_id: The id of one of `pasts()`.

        Returns:
            The new row.

        Raises:
            InvalidRequestError: The session has no such past.
        """
        past_id = as_text(past_id, "A past's id")

        async def step(state: SessionState) -> Row:
            row = await self._existing_row()
            branch, file = await self._storage.past_tail(self.key, row, past_id, covers_context)
            return await lifecycle.restore(state, (Context.of(branch.entries).entries, file))

        return await self._ask(step)

    async def locate(self, message_id: str) -> Location | None:
        """Return the `past_id` and `offset` with which `history` ends at the message `message_id`.

        Returns `None` if neither the current conversation nor any past shows it.
        """
        row = await self._row()
        return await self._storage.locate(self.key, row, message_id) if row else None

    async def branch(self, checkpoint_id: str, *, before: bool = False) -> "Session":
        """Return a new session that starts from a compaction of this one, which stays as it is.

        Args:
            checkpoint_id: One of the row's `compaction_checkpoints`.
            before: Take the context from just before that compaction, and not from just after.

        Raises:
            InvalidRequestError: There is no such checkpoint, or its transcript is gone.
        """
        await self._existing_row()
        source = await lifecycle.checkpoint_source(self._storage, self.key, checkpoint_id, before)
        key = f"agent:{self.agent_id}:dashboard:{self._services.clock.new_id()}"
        child = Session(self._supervisor, key)
        await child._ask(lambda state: lifecycle.create(state, {}, self.key, source=source))
        return child

    async def trim(self, max_lines: int) -> int | None:
        """Go on with the last lines only, and no summary. If any have to go, all runs are aborted.

        Args:
            max_lines: The most lines that the new transcript may have.

        Returns:
            How many lines it has, or `None` if there was nothing to cut.
        """
        return await self._ask(partial(lifecycle.trim, max_lines=max_lines))

    async def navigate(self, entry_id: str, *, summary: str | bool = True) -> Entry:
        """Carry on from another entry, after the messages that wait.

        The branch that is left stays in the transcript.

        Args:
            entry_id: An entry of the current transcript.
            summary: What the model is told of the branch that is left: this text, with `True` a
                summary that is written now, or with `False` nothing.

        Returns:
            The entry that records the move.

        Raises:
            InvalidRequestError: There is no such entry.
            CompactionError: No summary could be made. The session has not moved.
            RunAbortedError: An abort, a reset or an erase stopped it.
        """
        entry_id = as_text(entry_id, "An entry's id")
        summary = summary if isinstance(summary, bool) else as_text(summary, "A summary")
        moved_id = (await self._do(Navigate(entry_id, summary))).message_id or ""
        moved = await self.entry(moved_id)  # A `leaf` entry is read as its target.
        return (
            moved if moved and moved.id == moved_id else Entry("leaf", moved_id, target_id=entry_id)
        )

    async def inject(self, text: str, label: str | None = None) -> Entry:
        """Add a staff note, which operators see in the history, and return its entry.

        No model is sent it, and no end user sees it.

        Args:
            text: The note.
            label: A heading for it.
        """
        return await self._add(injected_note(text, label, self._services.clock))

    async def add_state(self, custom_type: str, data: Any) -> Entry:
        """Keep JSON in the transcript, and return its `custom` entry. No person or model sees it.

        Args:
            custom_type: Your name for this kind of entry.
            data: The value.

        Raises:
            InvalidRequestError: The value has no form in JSON.
        """
        entry_id, data = self._services.clock.new_id(), storable(data)
        return await self._add(
            Entry("custom", entry_id, custom_type=as_text(custom_type, "A type"), data=data)
        )

    async def add_context(self, custom_type: str, text: str, *, display: bool = False) -> Entry:
        """Tell the model something without starting a turn, and return the `custom_message` entry.

        Args:
            custom_type: Your name for this kind of entry.
            text: What the model is told.
            display: Whether people see it in the history too.
        """
        entry = Entry(
            "custom_message",
            self._services.clock.new_id(),
            custom_type=as_text(custom_type, "A type"),
            content=checked(Request(text=text), None).text,
            display=display,
        )
        return await self._add(entry)

    async def entry(self, entry_id: str, *, past_id: str | None = None) -> Entry | None:
        """Return the entry whose id is `entry_id`, or else `None`.

        It is sought in the current transcript, or in that of the past `past_id`.
        """
        row = await self._row()
        if row is None:
            return None
        if past_id is None:
            branch = await self._storage.tail(self.key, row, bool, entry_id, attachments=False)
        else:
            branch, _ = await self._storage.past_tail(self.key, row, past_id, bool, entry_id)
        return branch.entries[-1] if branch.entries else None

    async def info(self) -> SessionInfo | None:
        """Return the row, the model and the active runs; or `None` if the session has no row."""
        await self._supervisor.watch([self.key])
        row = await self._row()
        return describe(self._supervisor, Listed(self.key, self.agent_id, row)) if row else None

    async def history(
        self,
        limit: int = 200,
        offset: int | None = None,
        *,
        attachments: bool = True,
        past_id: str | None = None,
    ) -> History:
        """Return a page of the newest messages, compacted ones too, with the oldest first.

        Args:
            limit: The most messages on the page.
            offset: How many of the newest to pass over.
            attachments: With `False`, large pictures and documents have empty `data`, which is far
                quicker.
            past_id: Read this one of `pasts()`, and not the current conversation.

        Raises:
            InvalidRequestError: The limit is under 1, the offset under 0, or the past unknown.
        """
        if limit < 1 or (offset or 0) < 0:
            raise InvalidRequestError("A page's limit is at least 1, and its offset at least 0.")
        await self._supervisor.watch([self.key])
        if past_id is not None:
            past = (self.key, await self._existing_row(), as_text(past_id, "A past's id"))
            return await self._storage.past_history(
                *past, limit, offset or 0, attachments=attachments
            )
        row = await self._row()
        if row is None:
            return History()
        return await self._storage.history(self.key, row, limit, offset, attachments=attachments)

    async def entries_after(self, message_id: str, *, attachments: bool = True) -> Sequence[Entry]:
        """Return the history since a message, across rotations and resets.

        Args:
            message_id: The last entry that the caller has seen, or `""` for none.
            attachments: With `False`, large pictures and documents have empty `data`.

        Raises:
            InvalidRequestError: The session's past has no such message.
        """
        row = await (self._existing_row() if message_id else self._row())
        if row is None:
            return []
        return await self._storage.entries_after(self.key, row, message_id, attachments=attachments)

    async def search(self, query: str, *, around: str | None = None) -> Sequence[Hit]:
        """Search this session's whole past, as its model can, and return the best passages.

        Args:
            query: Words to look for.
            around: A message's id. The passages around that message are returned instead.
        """
        row = await self._row()
        return await self._storage.search(self.key, row, query, around) if row else []

    async def context(self) -> Context:
        """Return what the model still sees: the latest summary, and the messages since."""
        if (row := await self._row()) is None:
            return Context()
        return Context.of((await self._storage.tail(self.key, row, covers_context)).entries)

    async def next_request(self) -> NextRequest:
        """Return all that the model would be sent now, with the system prompt and the tools."""
        return await next_request(self._services, self.key, await self.context())

    async def pending(self) -> Pending:
        """Return the messages that wait, and how the run in progress is getting on."""
        await self._supervisor.watch([self.key])
        await self._storage.refresh_row(self.key)
        return pending_in(self._supervisor.sessions.get(self.key))

    async def token_history(self, limit: int = 1000) -> TokenHistory:
        """Return the size of each model call, and the compactions between them.

        Args:
            limit: How many of the newest messages to look at.
        """
        entries, row = (await self.history(limit, attachments=False)).entries, await self._row()
        latest = (await self.context()).compaction
        return token_history(entries, (row and row.compaction_checkpoints) or (), latest)

    def active_runs(self) -> list[Run]:
        """Return the run in progress, then those that wait. They may be from before a restart."""
        state = self._supervisor.sessions.get(self.key)
        return [self._handle(run, False) for run in state.queue.active] if state else []

    def _customer_of(self, request: Request) -> Customer | None:
        """Whose quotas a message counts against. Raises if it is too long for them."""
        quotas = self._services.config.quotas
        if not (quotas.enabled and (self._end_user or request.route)):
            return None
        if customer := self._end_user or routed_customer(request, quotas.senders):
            check_size(request, customer.quota)
        return customer

    async def _start(
        self,
        accept: Callable[[SessionState], Awaitable[intake.Accepted]],
        customer: Customer | None,
        run_id: str | None,
        message: Request | None = None,
    ) -> Run:
        """Have the actor take a run in, within the customer's quotas if there is one."""
        if customer:
            megabytes = file_megabytes(message) if message else 0
            accept = partial(
                intake.within_quotas,
                accept=accept,
                customer=customer,
                run_id=run_id,
                megabytes=megabytes,
            )
        return self._handle(*await self._ask(accept))

    async def _do(self, work: Work) -> Reply:
        """Queue work behind the messages that wait. Its reply names the entry that it made."""
        accepted = await self._ask(lambda state: intake.accept(state, state.new_record(work)))
        try:
            return await self._handle(*accepted).reply()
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
        row = await self._storage.read_row(self.key)
        return row and self._storage.located(self.key, row)

    async def _ask(self, step: Callable[[SessionState], Awaitable[T]], urgent: bool = False) -> T:
        if self.agent_id not in self._services.config.agents:
            known = ", ".join(self._services.config.agents)
            raise InvalidRequestError(f"There is no agent {self.agent_id!r}; there is {known}.")
        if self._refusal_if_new:
            step = partial(_if_it_exists, step, self._refusal_if_new)
        return await self._supervisor.ask(self.key, step, urgent=urgent)

    def _handle(self, run: LiveRun, repeated: bool) -> Run:
        return Run(run, self, repeated)


async def _if_it_exists(
    step: Callable[[SessionState], Awaitable[T]], refusal: Exception, state: SessionState
) -> T:
    if state.row is None:
        raise refusal
    return await step(state)
