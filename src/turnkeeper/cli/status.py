"""`turnkeeper status`."""

import sys
from functools import partial
from typing import Any

import click
import trio

from turnkeeper import __version__
from turnkeeper.admin.offline import has_runtime
from turnkeeper.cli.attaching import connect_to
from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.rows import newest, print_rows, reading, views
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import print_facts, span
from turnkeeper.cli.terminal import print_json, say
from turnkeeper.config.schema import Config
from turnkeeper.errors import TurnkeeperError
from turnkeeper.models.catalog import Catalog
from turnkeeper.protocol.discovery import find_gateway
from turnkeeper.sessions.listing import Query
from turnkeeper.storage.format.layout import Layout

RECENT_SESSIONS = 10
PROBE_SECONDS = 3


@click.command("status")
@json_option
@state_dir_option
@in_trio
async def command(as_json: bool, state_dir: str | None) -> None:
    """Show the gateway, the agents and the last sessions.

    Exits with 1 if a gateway is running and cannot be reached.
    """
    config = load_settings(state_dir)
    async with reading(config) as storage:
        disk, now_ms = storage.disk, storage.clock.now_ms()
        counts = await storage.row_counts()
        query = Query(agent_ids=list(config.agents), limit=RECENT_SESSIONS)
        listed, count = await newest(storage.select, query)
        unfinished = await storage.unfinished_runs()
    running = await disk.run(partial(has_runtime, disk, Layout(config.state_dir)))
    # A gateway on a database does not lock its state directory.
    running |= bool(config.storage.url and find_gateway(config))
    gateway = await _probe(config, running)
    recent, catalog = views(listed, config, now_ms), Catalog(config)
    models = {name: catalog.describe(agent) for name, agent in config.agents.items()}
    if as_json:
        default = models[config.default_agent_id]
        by_agent = [
            {"agentId": name, "path": storage.location(name), "count": counts.get(name, 0)}
            for name in config.agents
        ]
        agents = [{"id": name, "model": info and info.ref} for name, info in models.items()]
        print_json(
            {
                "runtimeVersion": __version__,
                "stateDir": str(config.state_dir),
                "running": running,
                "gateway": gateway,
                "unfinishedRuns": len(unfinished),
                "agents": {"defaultId": config.default_agent_id, "agents": agents},
                "sessions": {
                    "paths": [store["path"] for store in by_agent],
                    "count": count,
                    "defaults": {
                        "model": default and default.id,
                        "contextTokens": default and default.context_window,
                    },
                    "recent": recent,
                    "byAgent": by_agent,
                },
            }
        )
    else:
        resumes = "" if running or config.storage.url else ", which resume at the next start"
        waiting = f"{len(unfinished):,}{resumes}"
        print_facts(
            {
                "Turnkeeper": __version__,
                "State": config.state_dir,
                "Database": config.storage.url and storage.location(config.default_agent_id),
                "Gateway": _in_words(gateway, running, config),
                **{f"Agent {name}": m.ref if m else "no model" for name, m in models.items()},
                **{
                    f"Outage of {m['model']}": _outage_in_words(m)
                    for m in gateway.get("models", ())
                    if m["isOut"]
                },
                "Sessions": f"{count:,}",
                "Unfinished runs": waiting if unfinished else None,
            }
        )
        if recent:
            say()
            print_rows(recent, now_ms)
    if gateway["error"]:
        sys.exit(FAILED)


async def _probe(config: Config, running: bool) -> dict[str, Any]:
    address = find_gateway(config) if running else None
    found = {"url": address and address.url, "reachable": False, "error": None}
    if address is None:
        return found
    started = trio.current_time()
    try:
        async with connect_to(address, PROBE_SECONDS) as client:
            return found | {
                "reachable": True,
                "connectLatencyMs": round((trio.current_time() - started) * 1000),
                "models": (await client.call("health")).get("models", []),
                "version": client.hello.server.version,
                "uptimeMs": round(client.hello.snapshot.uptime_ms),
            }
    except TurnkeeperError as error:
        return found | {"error": str(error)}


def _outage_in_words(model: dict[str, Any]) -> str:
    return f"for {span(model['outForMs'])}, {model['parkedRuns']:,} parked. {model['reason']}"


def _in_words(gateway: dict[str, Any], running: bool, config: Config) -> str:
    if gateway["reachable"]:
        return f"{gateway['url']}, version {gateway['version']}, up {span(gateway['uptimeMs'])}"
    if gateway["error"]:
        return str(gateway["error"])
    if running:
        return "none; a chat or another program is using the state directory"
    if config.storage.url:
        return "none of this state directory's; `turnkeeper doctor` counts the database's"
    return "not running"
