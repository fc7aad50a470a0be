"""Rows as the commands that only read show them. None of this needs a runtime."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper.cli.tables import print_table, relative
from turnkeeper.clock import Clock
from turnkeeper.compaction.fullness import fullness_of
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.models.catalog import Catalog
from turnkeeper.sessions.keys import is_group, name_of
from turnkeeper.sessions.listing import Listed, Listing, Query
from turnkeeper.storage.interface import Storage
from turnkeeper.storage.opening import read_storage

View = dict[str, Any]

_BULKY = ("compactionCheckpoints", "usageFamilySessionIds", "route", "origin", "deliveryContext")


def reading(config: Config) -> AbstractAsyncContextManager[Storage]:
    return read_storage(config, Clock(), Disk())


async def newest(
    select: Callable[[Query], Awaitable[Listing]], query: Query
) -> tuple[list[Listed], int]:
    """The matching rows that were updated last, pinned and archived or not, and their total."""
    found, total, limit = list[Listed](), 0, query.limit
    for archived in (False, True):
        page = await select(wider := replace(query, archived=archived))
        # A listing puts pinned rows first, so it has to be longer by as many.
        while limit and len(page.sessions) == wider.limit and _unpinned(page) < limit:
            page = await select(wider := replace(wider, limit=2 * len(page.sessions)))
        found, total = [*found, *page.sessions], total + page.total
    found.sort(key=lambda each: (-(each.row.updated_at or 0), each.key, each.agent_id))
    return found[:limit], total


def views(sessions: Iterable[Listed], config: Config, now_ms: int) -> list[View]:
    """In the shape of OpenClaw's `sessions --json`."""
    catalog = Catalog(config)
    return [_view(listed, config, catalog, now_ms) for listed in sessions]


def print_rows(rows: Sequence[View], now_ms: int) -> None:
    print_table(
        ["Key", "Updated", "Model", "Context", "Notes"],
        (
            (row["key"], relative(row["updatedAt"], now_ms), row["model"], context(row), notes(row))
            for row in rows
        ),
    )


def context(row: View) -> str | None:
    used, window = row.get("usedTokens") or row["totalTokens"], row["contextTokens"]
    if used is None:
        return None
    text = f"{'' if row['totalTokensFresh'] else '~'}{used:,}"
    return f"{text}/{window:,} ({used / window:.0%})" if window else text


def notes(row: View) -> str:
    flags = {"pinnedAt": "pinned", "archivedAt": "archived", "abortedLastRun": "aborted"}
    name = row.get("label") or row.get("title") or row.get("displayName") or row.get("subject")
    marks = [word for field, word in flags.items() if row.get(field)]
    return ", ".join([*marks, f'"{name}"'] if name else marks)


def _unpinned(page: Listing) -> int:
    return sum(not each.row.pinned_at for each in page.sessions)


def _view(listed: Listed, config: Config, catalog: Catalog, now_ms: int) -> View:
    row, agent = listed.row, config.agents.get(listed.agent_id)
    model = catalog.describe(agent, row.chosen_model) if agent else None
    view: View = {
        "key": listed.key,
        "agentId": listed.agent_id,
        "kind": _kind(listed),
        "updatedAt": None,
        "ageMs": now_ms - row.updated_at if row.updated_at else None,
        "model": model and model.id,
        "modelProvider": model and model.provider,
        "totalTokens": None,
        "totalTokensFresh": row.total_tokens is not None,
        "contextTokens": model and model.context_window,
        **msgspec.to_builtins(row),
    }
    if model and agent and not row.context_tokens:
        view["contextTokens"] = fullness_of(row, model, agent).window_tokens
    if row.chosen_model and model:
        view |= {"model": model.id, "modelProvider": model.provider}
    return {name: value for name, value in view.items() if name not in _BULKY}


def _kind(listed: Listed) -> str:
    if name_of(listed.key).startswith("cron:"):
        return "cron"
    if listed.row.spawned_by:
        return "spawn-child"
    grouped = is_group(listed.key) or listed.row.chat_type in ("group", "channel")
    return "group" if grouped else "direct"
