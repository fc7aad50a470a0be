"""The handlers of `agents.*`, `models.*` and `commands.*`: what there is to talk to."""

import msgspec

from turnkeeper.config.schema import AgentConfig
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.system import Commands, DeleteAgent, Models
from turnkeeper.protocol.rows import defaults_of, model_of
from turnkeeper.runtime.actor.commands import COMMANDS


async def agents_list(call: Call, params: Params) -> Json:
    """Gives `{defaultId, mainKey, agents}`."""
    config = call.config
    return {
        "defaultId": config.default_agent_id,
        "mainKey": config.session.main_key,
        "scope": "per-sender",
        "agents": [_agent(call, agent) for agent in config.agents.values()],
    }


async def agents_delete(call: Call, params: DeleteAgent) -> Json:
    """Delete an agent's sessions, and rewrite the config without it.

    Gives `{removedSessions, removedBindings, backups, trash}`.
    """
    deleted = await call.runtime.delete_agent(params.agent_id, delete_files=params.delete_files)
    return {"ok": True, **msgspec.to_builtins(deleted)}


async def models_list(call: Call, params: Models) -> Json:
    """Gives `{models}`."""
    providers = call.config.models.providers
    broken = {name for name, provider in providers.items() if provider.problem}
    infos = call.runtime.models.infos()
    return {
        "models": [model_of(each) | {"available": each.provider not in broken} for each in infos]
    }


async def commands_list(call: Call, params: Commands) -> Json:
    """Gives the slash `{commands}`."""
    commands = [
        {
            "name": command.name,
            "nativeName": command.name,
            "textAliases": [f"/{command.name}"],
            "description": command.description,
            "category": "session",
            "source": "native",
            "scope": "both",
            "acceptsArgs": bool(command.arguments),
        }
        for command in COMMANDS.values()
    ]
    return {"commands": commands}


def _agent(call: Call, agent: AgentConfig) -> Json:
    model = call.runtime.models.describe(agent)
    return {
        **defaults_of(model),
        "id": agent.id,
        **({"name": agent.name} if agent.name else {}),
        "workspace": str(agent.workspace),
        "model": {"primary": model and model.ref, "fallbacks": agent.model.fallbacks},
    }
