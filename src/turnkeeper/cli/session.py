"""The subcommands of `turnkeeper sessions` that act on one session, or search them."""

import json
import sys
import textwrap

import click
import trio

from turnkeeper.cli.calling import Ask, call, calling, given
from turnkeeper.cli.customers import say_others
from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.options import (
    Target,
    agent_option,
    confirm,
    json_option,
    state_dir_option,
    target_options,
)
from turnkeeper.cli.rows import context, notes, reading, views
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted, moment, print_facts
from turnkeeper.cli.terminal import one_line, print_json, remark, say
from turnkeeper.errors import CompactionError, InvalidRequestError
from turnkeeper.sessions.keys import agent_of, canonical_key
from turnkeeper.sessions.listing import Listed
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    Text,
    ToolCall,
    UserMessage,
)

_PROGRESS_SECONDS = 1
_LONGEST_KEY = 512


@click.command("show")
@click.argument("key")
@agent_option
@click.option("--limit", type=click.IntRange(1), default=20, help="How many messages. Default: 20.")
@json_option
@state_dir_option
@in_trio
async def show(
    key: str, agent: str | None, limit: int, as_json: bool, state_dir: str | None
) -> None:
    """Show a session and its last messages. This only reads, and needs no gateway."""
    config = load_settings(state_dir)
    key = canonical_key(key, config, agent)
    async with reading(config) as storage:
        if (row := await storage.read_row(key)) is None:
            raise InvalidRequestError(f"There is no session {key!r}.")
        history = await storage.history(key, row, limit)
        listed = Listed(key, agent_of(key), storage.located(key, row))
        (view,) = views([listed], config, storage.clock.now_ms())
    if as_json:
        entries = [json.loads(entry.line.decode(errors="replace")) for entry in history.entries]
        print_json({"session": view, "entries": entries, "hasMore": history.has_more})
        return
    print_facts(
        {
            "Session": key,
            "Notes": notes(view) or None,
            "Model": "/".join(filter(None, (view["modelProvider"], view["model"]))) or None,
            "Context": context(view),
            "Compactions": row.compaction_count or 0,
            "Started": moment(row.session_started_at),
            "Updated": moment(row.updated_at),
            "Parent": row.parent_session_key,
            "Transcript": view["sessionFile"],
        }
    )
    if history.has_more:
        say("\n…")
    for entry in history.entries:
        speaker, text = _spoken(entry)
        _print_message(speaker, epoch_ms(entry.timestamp), text)


@click.command("search")
@click.argument("words", nargs=-1, required=True, metavar="[KEY] WORDS...")
@click.option("--all", "everywhere", is_flag=True, help="Never take the first word as a key.")
@click.option("--limit", type=click.IntRange(1, 100), help="The most hits.")
@agent_option
@json_option
@target_options
@in_trio
async def search(
    words: tuple[str, ...],
    everywhere: bool,
    limit: int | None,
    agent: str | None,
    as_json: bool,
    target: Target,
) -> None:
    """Find the sessions in which all the words were said, before a reset too. If the first of
    several words is a session's key, search only that session. Exits with 1 if nothing is found.
    """
    async with calling(target, slow=True) as ask:
        has_key = len(words) > 1 and not everywhere and await _is_key(ask, words[0], agent)
        key, query = (words[0], words[1:]) if has_key else (None, words)
        params = given(key=key, agentId=agent, query=" ".join(query), limit=limit)
        found = await ask("sessions.search", params)
        while progress := found.get("indexing"):
            remark(f"Indexing: {progress['done']:,} of {counted(progress['total'], 'session')}.")
            await trio.sleep(_PROGRESS_SECONDS)
            found = await ask("sessions.search", params)
    if as_json:
        print_json(found)
    elif not found["results"]:
        remark(f"Nothing was found in {found['key']}." if key else "Nothing was found.")
    else:
        for hit in found["results"]:
            speaker = hit["role"] if key else f"{hit['sessionKey']} {hit['role']}"
            _print_message(speaker, hit["timestamp"], hit["text"])
    if not found["results"]:
        sys.exit(FAILED)


@click.command("compact")
@click.argument("key")
@agent_option
@click.option(
    "--max-lines", type=click.IntRange(1), help="Keep this many lines, and write no summary."
)
@json_option
@target_options
@in_trio
async def compact(
    key: str, agent: str | None, max_lines: int | None, as_json: bool, target: Target
) -> None:
    """Summarise a session's context now."""
    params = given(key=key, agentId=agent, maxLines=max_lines)
    done = await call(target, "sessions.compact", params, slow=True)
    if as_json:
        print_json(done)
    if not done["ok"] or "reason" in done:
        raise CompactionError(f"{done['key']} was not compacted. {done.get('reason', '')}")
    if as_json:
        return
    if not done["compacted"]:
        say(f"{done['key']} has no more lines than that.")
    elif max_lines:
        say(f"{done['key']} goes on with its last {counted(done['kept'], 'line')}.")
    else:
        before, after = done["result"]["tokensBefore"], done["result"]["tokensAfter"]
        say(f"Compacted {done['key']} from {before:,} to {after:,} tokens.")


@click.command("erase")
@click.argument("key")
@agent_option
@click.option("--force", is_flag=True, help="Do not ask first.")
@json_option
@target_options
@in_trio
async def erase(key: str, agent: str | None, force: bool, as_json: bool, target: Target) -> None:
    """End a session's runs, and remove its row, transcripts, archives and notes for good."""
    confirm(f"Erase {key} and all its history? This cannot be undone.", force)
    erased = await call(target, "sessions.erase", given(key=key, agentId=agent), slow=True)
    if as_json:
        print_json(erased)
    if not (erased["hadRow"] or erased["removedFiles"]):
        raise InvalidRequestError(f"There is no trace of a session {erased['key']!r}.")
    if as_json:
        return
    say(f"Erased {erased['key']}: {counted(erased['removedFiles'], 'file')} removed.")
    say_others(erased)


async def _is_key(ask: Ask, word: str, agent: str | None) -> bool:
    if word.startswith("agent:"):
        return True
    if word.split() != [word] or len(word) > _LONGEST_KEY:
        return False
    return bool((await ask("sessions.describe", given(key=word, agentId=agent)))["session"])


def _print_message(speaker: str, at_ms: int | None, text: str) -> None:
    """The text is indented, so that none of it can pose as another speaker."""
    click.secho(f"\n{one_line(speaker)}", bold=True, nl=False)
    click.secho(f"  {moment(at_ms) or ''}", dim=True)
    say(textwrap.indent(text, "  "))


def _spoken(entry: Entry) -> tuple[str, str]:
    if (message := entry.message) is None:
        return entry.type, entry.summary or UserMessage(entry.content or "").text
    parts = []
    for block in message.blocks:
        match block:
            case Text():
                parts.append(block.text)
            case Image() | Document():
                parts.append(f"[{block.mime_type}]")
            case ToolCall():
                parts.append(
                    f"[calls {block.name} {json.dumps(block.arguments, ensure_ascii=False)}]"
                )
    if isinstance(message, UserMessage):
        sender = message.sender
        return f"user {sender.name or sender.id}" if sender else "user", "\n".join(parts)
    if isinstance(message, AssistantMessage):
        failure = [f"[{message.error_message or message.stop_reason}]"] if message.failed else []
        return "assistant", "\n".join([*parts, *failure])
    return f"tool {message.tool_name}", "\n".join(parts)
