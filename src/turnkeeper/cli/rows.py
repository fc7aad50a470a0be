"""Rows as the commands that only read show them. None of this needs a runtime."""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from turnkeeper.cli.tables import print_table, relative
from turnkeeper.clock import Clock
from turnkeeper.compaction.fullness import fullness_of
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.models.catalog import Catalog
from turnkeeper.sessions.keys import is_group, name_of
from turnkeeper.sessions.listing import Listed
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.format.table import RowTable
from turnkeeper.storage.interface import Storage
from turnkeeper.storage.opening import read_storage

View = dict[str, Any]

_BULKY = ("compactionCheckpoints", "usageFamilySessionIds", "route", "origin", "deliveryContext")


def reading(config: Config) -> AbstractAsyncContextManager[Storage]:
    return read_storage(config, Clock(), Disk())


def newest(
    tables: Iterable[tuple[str, RowTable]], limit: int | None, since_ms: int = 0
) -> tuple[list[Listed], int]:
    """The rows of each agent's table that were updated last, and how many there are in all."""
    by_agent = dict(tables)
    ranks = [
        (-(facts.updated_at or 0), key, agent_id)
        for agent_id, table in by_agent.items()
        for key, facts in table.facts.items()
        if (facts.updated_at or 0) >= since_ms
    ]
    best = heapq.nsmallest(len(ranks) if limit is None else limit, ranks)
    listed = [Listed(key, agent, read_row(by_agent[agent].rows[key])) for _, key, agent in best]
    return listed, len(ranks)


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
