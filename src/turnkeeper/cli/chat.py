"""`turnkeeper chat`."""

import io
import math
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import click
import trio

from turnkeeper.cli.apps import Program, app_option, open_program
from turnkeeper.cli.conversation import Conversation, open_conversation
from turnkeeper.cli.exits import complain
from turnkeeper.cli.options import agent_option, state_dir_option
from turnkeeper.cli.running import in_trio, warnings_to
from turnkeeper.cli.screen import PROMPT, Screen
from turnkeeper.cli.selecting import session_key
from turnkeeper.cli.terminal import plain, say
from turnkeeper.disk import Disk
from turnkeeper.errors import RunAbortedError, TurnkeeperError, UnavailableError
from turnkeeper.runtime.handles.run import Run
from turnkeeper.storage.given_agents import with_given_agents
from turnkeeper.tasks import open_services

SHOWN_MESSAGES = 6
SHOWN_CHARS = 600
OUTAGE_SECONDS = 12
"""The longest that a script waits for a model that is out. A person waits until Ctrl-C."""
SILENCE_SECONDS = 12
"""A model that has said nothing for this long is named. It may be thinking, so it is not left."""
QUIT = ("/quit", "/exit")


@click.command("chat")
@click.option("--session", metavar="KEY", default="main", show_default=True, help="Its session.")
@agent_option
@click.option(
    "-m", "--message", "messages", metavar="TEXT", multiple=True, help="Send this, and exit."
)
@click.option(
    "--timeout-seconds",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="With -m or piped input, stop a message that has no reply after this long.",
)
@app_option
@state_dir_option
def command(
    session: str,
    agent: str | None,
    messages: Sequence[str],
    timeout_seconds: float | None,
    app: str | None,
    state_dir: str | None,
) -> None:
    """Talk to an agent, through the state directory's gateway or else in this process.

    Each line of piped input is one message. Then, and with -m, stdout has only the replies.
    """
    with open_program(app, state_dir) as program:
        if not app:
            program = Program(with_given_agents(program.config, Disk()), {})
        _chat(program, session, agent, messages, timeout_seconds or math.inf)


@in_trio
async def _chat(
    program: Program, session: str, agent: str | None, messages: Sequence[str], seconds: float
) -> None:
    config, screen = program.config, Screen()
    key = session_key(config, session, agent)
    with warnings_to(screen.remark):
        async with open_conversation(program, key, screen.remark) as conversation:
            if messages:
                for text in messages:
                    await _answer(conversation, screen, text, seconds)
            elif sys.stdin.isatty() and sys.stdout.isatty():
                screen.remark(f"{key}, {conversation.where}. /help lists commands; Ctrl-D quits.")
                await _converse(conversation, screen)
            else:
                await _answer_lines(conversation, screen, seconds)


async def _answer_lines(conversation: Conversation, screen: Screen, seconds: float) -> None:
    lines = sys.stdin
    assert isinstance(lines, io.TextIOWrapper)
    lines.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    while line := await trio.to_thread.run_sync(lines.readline, abandon_on_cancel=True):
        if line.strip():
            await _answer(conversation, screen, line.removesuffix("\n"), seconds)


async def _answer(conversation: Conversation, screen: Screen, text: str, seconds: float) -> None:
    run, outage, why_given_up = await conversation.send(text), conversation.outage, ""

    async def give_up(why: str) -> None:
        nonlocal why_given_up
        why_given_up = why
        await run.abort()  # Or it would be answered later, with nobody there to read the reply.

    async def give_up_in_an_outage() -> None:
        await trio.sleep(OUTAGE_SECONDS)
        while not outage.is_parked:  # noqa: ASYNC110
            await trio.sleep(OUTAGE_SECONDS)
        await give_up(f"The model has not come back, so the message was stopped. {outage.cause}")

    async def give_up_in_time() -> None:
        await trio.sleep(seconds)
        await give_up(f"No reply came within {seconds:g} s, so the message was stopped.")

    try:
        async with _until_ctrl_c() as ctrl_c, open_services() as nursery:
            nursery.start_soon(give_up_in_an_outage)
            nursery.start_soon(give_up_in_time)
            nursery.start_soon(_tell_of_silence, conversation, screen)
            if sys.stdout.isatty():
                await _stream(run, screen)
            else:
                say((await run.reply()).text)
    except RunAbortedError:
        if not why_given_up:
            raise
        raise UnavailableError(why_given_up) from None
    if ctrl_c.is_set():
        await run.abort()
        raise KeyboardInterrupt


async def _tell_of_silence(conversation: Conversation, screen: Screen) -> None:
    """Say, once, that the model has been asked and says nothing."""
    quiet_seconds = 0.0
    while quiet_seconds < SILENCE_SECONDS:
        await trio.sleep(SILENCE_SECONDS - quiet_seconds)
        model, quiet_seconds = None, 0.0
        with suppress(TurnkeeperError):  # The run itself says what is wrong.
            if asked := [run for run in await conversation.pending() if run.silent_ms]:
                model, quiet_seconds = asked[0].model, (asked[0].silent_ms or 0) / 1000
    screen.remark(f"{model} has said nothing for {quiet_seconds:.0f} s. Still waiting.")


async def _converse(conversation: Conversation, screen: Screen) -> None:
    from turnkeeper.runtime.actor.commands import COMMANDS

    screen.start_editing(
        history=[text for role, text in conversation.earlier if role == "user"],
        completions=[*QUIT, *(f"/{name}" for name in COMMANDS)],
    )
    _show_earlier(conversation)
    for run in conversation.unfinished:
        screen.remark("Picking up an unfinished reply…")
        await _watch(conversation, run, screen)
    approvals = conversation.approvals
    while True:
        with suppress(TurnkeeperError):  # The next message says what is wrong.
            if question := await approvals.next_question():
                screen.remark(question)
        try:
            if (text := await _prompt(screen)) is None or text.strip().lower() in QUIT:
                return
            if text.strip():
                run = await approvals.answer(text) or await conversation.send(text)
                await _watch(conversation, run, screen)
        except TurnkeeperError as error:
            complain(error)


def _show_earlier(conversation: Conversation) -> None:
    said = [
        each for each in conversation.earlier if each.role in ("user", "assistant") and each.text
    ]
    for role, text in said[-SHOWN_MESSAGES:]:
        text = plain(text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}…")
        click.secho(f"\n{PROMPT}{text}" if role == "user" else text, dim=True)


async def _prompt(screen: Screen) -> str | None:
    say()
    async with _until_ctrl_c():
        return await screen.read()
    return None


async def _watch(conversation: Conversation, run: Run, screen: Screen) -> None:
    try:
        async with _until_ctrl_c() as ctrl_c, open_services() as nursery:
            nursery.start_soon(_tell_of_silence, conversation, screen)
            await _stream(run, screen)
        if ctrl_c.is_set():
            await run.abort()
            screen.write((await run.reply()).text)  # It ended just before the abort.
            screen.end_line()
    except RunAbortedError:
        screen.remark("Aborted.")
    except TurnkeeperError as error:
        complain(error)


async def _stream(run: Run, screen: Screen) -> None:
    try:
        async for piece in run.stream():
            screen.write(piece)
    finally:
        screen.end_line()


@asynccontextmanager
async def _until_ctrl_c() -> AsyncIterator[trio.Event]:
    """Ctrl-C ends this block, and not the program."""
    pressed = trio.Event()

    async def watch() -> None:
        await anext(signals)
        pressed.set()
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT) as signals:
        async with open_services() as nursery:
            nursery.start_soon(watch)
            yield pressed
