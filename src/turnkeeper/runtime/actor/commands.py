"""Slash commands. None of them reaches the transcript, so none is part of a model's context."""

import math
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper import __version__
from turnkeeper.compaction.fullness import fullness_of
from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs import work
from turnkeeper.runs.record import Outcome, Request, RunRecord, unanswered
from turnkeeper.runs.usage import UsageQuery, dollars
from turnkeeper.runtime.actor import intake, transcripts
from turnkeeper.runtime.actor.intake import Accepted
from turnkeeper.runtime.actor.outcomes import stop_outcome
from turnkeeper.runtime.actor.patches import model_ref, patched_row
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import become_owner, order_abort
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.sessions.patch import Changes
from turnkeeper.sessions.rows import Row, is_paused

_SYNTAX = re.compile(r"\s*/([a-z]+)(?:@\w+)?(?::\s*|\s+|\Z)(.*)", re.IGNORECASE | re.DOTALL)

Handler = Callable[[SessionState, RunRecord, str], Awaitable[Accepted]]


class Command(NamedTuple):
    name: str
    arguments: str
    description: str
    handler: Handler


def parse_command(text: str) -> tuple[Command, str] | None:
    """`None` for anything else that starts with a slash: that is for the model."""
    match = _SYNTAX.match(text)
    command = match and COMMANDS.get(match[1].lower())
    return (command, match[2].strip()) if match and command else None


def may_command(request: Request, config: Config) -> bool:
    """The operator may. Anyone with a route or a sender has to be in `commands.allowFrom`."""
    if request.origin != "person" or not request.respond:
        return False
    if not (request.route or request.sender):
        return True
    route, lists = request.route, config.commands.allow_from
    channel = route.channel.lower() if route else "*"
    direct_peer = route.peer if route and route.chat_type == "direct" else None
    person = request.sender.id if request.sender else direct_peer
    names = {"*", person, f"{channel}:{person}"} if person else {"*"}
    return any(str(allowed) in names for allowed in lists.get(channel, lists.get("*", ())))


async def obey(state: SessionState, record: RunRecord, command: Command, argument: str) -> Accepted:
    if known := await intake.find_repeat(state, record):
        return known, True
    try:
        return await command.handler(state, record, argument)
    except InvalidRequestError as error:
        return await _answer(state, record, Outcome("error", str(error), error.kind))


async def _answer(
    state: SessionState, record: RunRecord, answer: str | Outcome, row: Row | None = None
) -> Accepted:
    outcome = Outcome("reply", answer) if isinstance(answer, str) else answer
    run = await state.queue.answer_at_once(replace(record, work=work.Command()), outcome, row)
    if row:
        state.publish(RowChanged(state.key, "patch"))
    return run, False


async def _status(state: SessionState, record: RunRecord, argument: str) -> Accepted:
    spent = (await state.storage.usage.report(UsageQuery(session=state.key))).total
    row, services, turn = state.row_or_new(), state.services, state.queue.turn
    model = services.catalog.describe(state.agent, row.chosen_model)
    uptime = timedelta(seconds=max(state.clock.now_ms() - services.started_at, 0) // 1000)
    used = row.used_tokens or row.total_tokens or 0
    context = f"{'about ' if used and not row.total_tokens_fresh else ''}{used:,} tokens"
    if model:
        window = fullness_of(row, model, state.agent).window_tokens
        context += f" of {window:,} ({used / window:.0%})"
    active = state.queue.active
    parked = active[0].parked if active else None
    doing = "answering" if turn else "tidying up" if state.compaction else "idle"
    lines = [
        f"Turnkeeper {__version__}, up {uptime}",
        f"Session: {state.key}",
        f"Model: {model.ref if model else 'none'}",
        f"Last turn: {row.input_tokens or 0:,} tokens in, {row.output_tokens or 0:,} out, "
        f"{row.cache_read or 0:,} cached",
        f"Usage: {spent.tokens:,} tokens, {dollars(spent.cost_usd)}",
        f"Context: {context}",
        f"🧹 Compactions: {row.compaction_count or 0}",
        f"Queue: {'waiting for the model' if parked else doing}, "
        f"{len(active) - bool(turn or parked)} waiting "
        f"({state.queue_settings(record.request).mode})",
    ]
    if is_paused(row):
        lines.append("Paused: a person has taken over, and no model answers.")
    if parked:
        minutes = math.ceil(max(parked.until_ms - state.clock.now_ms(), 0) / 60_000)
        # The error's text names the model's address, which is the operator's business.
        is_operator = not (record.request and (record.request.sender or record.request.route))
        cause = parked.reason if is_operator else f"{parked.kind.replace('_', ' ')}."
        lines.append(f"Outage: {cause} The reply waits for up to {minutes} more min.")
    return await _answer(state, record, "\n".join(lines))


async def _help(state: SessionState, record: RunRecord, argument: str) -> Accepted:
    lines = [f"/{c.name} {c.arguments}".rstrip() + f": {c.description}" for c in COMMANDS.values()]
    return await _answer(state, record, "\n".join(lines))


async def _stop(state: SessionState, record: RunRecord, argument: str) -> Accepted:
    if not state.is_owner:
        return await order_abort(state, command=record), False
    return await _answer(state, record, stop_outcome(await state.abort()))


async def _compact(state: SessionState, record: RunRecord, argument: str) -> Accepted:
    if state.row is None:
        return await _answer(state, record, "There is nothing to compact yet.")
    return await intake.accept(state, replace(record, work=work.Compact(argument or None)))


async def _reset(
    state: SessionState, record: RunRecord, argument: str, changes: Changes | None = None
) -> Accepted:
    """Any text after the command is the new session's first message."""
    assert record.request is not None
    if argument:
        record, answer = replace(record, request=replace(record.request, text=argument)), None
        intake.check_open(state, record)
        record = unanswered(record) if is_paused(state.row) else record
    else:
        record = replace(record, work=work.Command())
        answer = Outcome("reply", "A new session has started.")
    if not state.is_owner:
        await become_owner(state, aborting=True)
        if known := await intake.find_repeat(state, record):  # The owner was sent it too.
            return known, True
    await transcripts.clear_for_good(state)
    row = patched_row(state, transcripts.fresh_row(state), changes or {})
    run = await transcripts.move(state, row, "reset", "reset", command=record, answer=answer)
    assert run is not None
    return run, False


async def _new(state: SessionState, record: RunRecord, argument: str) -> Accepted:
    first, *rest = argument.split(maxsplit=1) or [""]
    if rest and first.lower() == "default":  # It is a word of the message.
        return await _reset(state, record, argument)
    try:
        ref = model_ref(state, first)
    except InvalidRequestError:
        return await _reset(state, record, argument)
    return await _reset(state, record, "".join(rest), {"model": ref})


def _setting(
    title: str, show: Callable[[SessionState, Row], object], change: Callable[[str], Changes]
) -> Handler:
    """A command that sets one thing, or with no argument reports it."""

    async def handler(state: SessionState, record: RunRecord, argument: str) -> Accepted:
        row = state.row_or_new()
        changed = patched_row(state, row, change(argument)) if argument else None
        return await _answer(state, record, f"{title}: {show(state, changed or row)}", changed)

    return handler


def _model_of(state: SessionState, row: Row) -> str:
    model = state.services.catalog.describe(state.agent, row.chosen_model)
    return f"{model.ref if model else 'none'}{'' if row.chosen_model else ' (default)'}"


def _unless_default(argument: str) -> str | None:
    return None if argument.lower() in ("default", "reset") else argument


_model = _setting("Model", _model_of, lambda name: {"model": _unless_default(name)})
_think = _setting(
    "Thinking",
    lambda state, row: row.thinking_level or "default",
    lambda level: {"thinking_level": _unless_default(level)},
)
_verbose = _setting(
    "Verbose",
    lambda state, row: row.verbose_level or state.agent.verbose_default,
    lambda level: {"verbose_level": _unless_default(level)},
)
_queue = _setting(
    "Queue",
    lambda state, row: row.queue_mode or "default",
    lambda mode: {"queue_mode": _unless_default(mode)},
)

COMMANDS = {
    command.name: command
    for command in (
        Command("status", "", "Show the model, the context and the queue", _status),
        Command("stop", "", "Abort the reply and all that waits", _stop),
        Command("compact", "[focus]", "Summarise the conversation now", _compact),
        Command("new", "[model] [message]", "Start a new session", _new),
        Command("reset", "[message]", "Start a new session", _reset),
        Command("model", "[name|default]", "Show or choose the session's model", _model),
        Command("think", "[level|default]", "Show or set how hard the model thinks", _think),
        Command("verbose", "[on|full|off]", "Show or set whether compactions are told", _verbose),
        Command("queue", "[mode|default]", "Show or set what a busy session does", _queue),
        Command("help", "", "List these commands", _help),
    )
}
