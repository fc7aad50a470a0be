"""The methods that say how the gateway is: `health`, `status` and their like."""

import platform

from msgspec import to_builtins

from turnkeeper import __version__
from turnkeeper.config.schema import AgentConfig
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.system import Activity, Probe, Status
from turnkeeper.protocol.rows import defaults_of, row_of
from turnkeeper.runtime.handles.info import SessionInfo
from turnkeeper.sessions.listing import Query

_LOCKS_LOOKED_AT = 200
_NO_CHANNELS: Json = {"channels": {}, "channelOrder": [], "channelLabels": {}}


async def health(call: Call, params: Probe) -> Json:
    """Gives `{ok, agents, sessions, models}`. `ok` is about the gateway, and not its models.

    Each model is `{model, isOut, parkedRuns}`, with `kind`, `reason` and `outForMs` if it is out.
    """
    config, now = call.config, call.now_ms()
    agents: dict[str, Json] = {}
    for agent in list(config.agents.values()):
        page = await call.sessions(Query(agent_ids=[agent.id], limit=5))
        recent = [_age(info, now) for info in page.sessions]
        agents[agent.id] = {
            "agentId": agent.id,
            "isDefault": agent.id == config.default_agent_id,
            "heartbeat": _heartbeat(agent),
            "sessions": {
                "path": call.store_path([agent.id]),
                "count": page.total,
                "recent": recent,
            },
        }
    default = agents[config.default_agent_id]
    return {
        "ok": True,
        "ts": now,
        "durationMs": call.now_ms() - now,
        **_NO_CHANNELS,
        "heartbeatSeconds": (default["heartbeat"]["everyMs"] or 0) // 1000,
        "defaultAgentId": config.default_agent_id,
        "agents": list(agents.values()),
        "sessions": default["sessions"],
        "models": to_builtins(call.runtime.outages.statuses()),
    }


async def status(call: Call, params: Status) -> Json:
    """Gives `{runtimeVersion, uptimeMs, connections, sessions}`."""
    config, now = call.config, call.now_ms()

    async def recent(agent_ids: list[str]) -> Json:
        page = await call.sessions(Query(agent_ids=agent_ids, limit=10))
        return {"count": page.total, "recent": [_usage(info, now) for info in page.sessions]}

    paths = {agent_id: call.store_path([agent_id]) for agent_id in config.agents}
    beats = [{"agentId": agent.id, **_heartbeat(agent)} for agent in config.agents.values()]
    return {
        "runtimeVersion": __version__,
        "uptimeMs": now - call.runtime.started_at,
        "connections": len(call.hub.audience.callers),
        "heartbeat": {"defaultAgentId": config.default_agent_id, "agents": beats},
        "channelSummary": [],
        "queuedSystemEvents": [],
        "sessions": {
            "paths": list(paths.values()),
            "defaults": defaults_of(call.runtime.models.describe(call.agent())),
            **await recent(list(paths)),
            "byAgent": [
                {"agentId": agent_id, "path": path, **await recent([agent_id])}
                for agent_id, path in paths.items()
            ],
        },
    }


async def channels_status(call: Call, params: Probe) -> Json:
    """Gives no channels, because channel adapters are clients."""
    accounts: Json = {"channelAccounts": {}, "channelDefaultAccountId": {}}
    looks: Json = {"channelDetailLabels": {}, "channelSystemImages": {}, "channelMeta": []}
    return {"ts": call.now_ms(), **_NO_CHANNELS, **accounts, **looks}


async def question_list(call: Call, params: Params) -> Json:
    """Gives no `{questions}`. OpenClaw 2026.9's terminal shows an error without this method."""
    return {"questions": []}


async def system_presence(call: Call, params: Params) -> list[Json]:
    """Gives only the gateway's own entry, because clients are not told of one another."""
    host = {"host": platform.node(), "platform": platform.system().lower()}
    own = {"mode": "gateway", "reason": "self", "version": __version__, "ts": call.now_ms()}
    return [{**host, **own, "text": f"Turnkeeper {__version__}"}]


async def runtime_activity(call: Call, params: Activity) -> Json:
    """Gives the busy actors, their queues and their locks, with `connections` and `loopLagMs`.

    `foreignLocks` has those of the 200 newest sessions whose write lock another process holds.
    """
    storage, view = call.runtime.storage, call.caller.grant.view

    def named(key: str) -> Json:
        return {"key": key, "title": (row := storage.row(key)) and view.title(row)}

    newest = (await storage.select(Query(limit=_LOCKS_LOOKED_AT))).sessions if params.limit else ()
    locks = await storage.foreign_locks([listed.key for listed in newest])
    activity = call.runtime.activity(params.limit)
    return {
        **to_builtins(activity),
        "busiest": [to_builtins(actor) | named(actor.key) for actor in activity.busiest],
        "foreignLocks": [named(key) | {"pid": pid} for key, pid in locks.items()],
        "connections": len(call.hub.audience.callers),
        "loopLagMs": round(call.runtime.statistics.loop_lag.last_seconds * 1000, 1),
    }


def _heartbeat(agent: AgentConfig) -> Json:
    seconds = agent.heartbeat.every
    every_ms = round(seconds * 1000) if seconds else None
    timing = {"enabled": bool(seconds), "every": f"{(seconds or 0) / 60:g}m", "everyMs": every_ms}
    return timing | {"target": agent.heartbeat.target}


def _age(info: SessionInfo, now: int) -> Json:
    updated_at = info.row.updated_at
    return {"key": info.key, "updatedAt": updated_at, "age": updated_at and now - updated_at}


def _usage(info: SessionInfo, now: int) -> Json:
    view = row_of(info) | _age(info, now)
    used, window = info.row.total_tokens, view["contextTokens"]
    known = used is not None and window
    return view | {
        "totalTokens": used,
        "remainingTokens": max(window - used, 0) if known else None,
        "percentUsed": round(100 * (used or 0) / window) if known else None,
        "selectedModel": info.model.ref if info.model else None,
        "flags": [f"id:{info.row.session_id}"],
    }
