"""The methods that say what there is to talk to, and with."""

import msgspec

from turnkeeper.config.schema import AgentConfig
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.system import Commands, DeleteAgent, Identity, Models, OfAgent
from turnkeeper.protocol.rows import defaults_of, model_of
from turnkeeper.runtime.commands import COMMANDS


async def agents_list(call: Call, params: Params) -> Json:
    config = call.config
    return {
        "defaultId": config.default_agent_id,
        "mainKey": config.session.main_key,
        "scope": "per-sender",
        "agents": [_agent(call, agent) for agent in config.agents.values()],
    }


async def agents_delete(call: Call, params: DeleteAgent) -> Json:
    deleted = await call.runtime.delete_agent(params.agent_id, delete_files=params.delete_files)
    return {"ok": True, **msgspec.to_builtins(deleted)}


async def identity(call: Call, params: Identity) -> Json:
    key = params.session_key
    agent = call.agent(call.session(key, params.agent_id).agent_id if key else params.agent_id)
    name = agent.name or "Assistant"
    return {"agentId": agent.id, "name": name, "avatar": name[0].upper(), "avatarStatus": "none"}


async def models_list(call: Call, params: Models) -> Json:
    providers = call.config.models.providers
    broken = {name for name, provider in providers.items() if provider.problem}
    infos = call.runtime.models.infos()
    return {
        "models": [model_of(each) | {"available": each.provider not in broken} for each in infos]
    }


async def commands_list(call: Call, params: Commands) -> Json:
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


async def chat_metadata(call: Call, params: OfAgent) -> Json:
    return await models_list(call, Models()) | await commands_list(call, Commands())


def _agent(call: Call, agent: AgentConfig) -> Json:
    model = call.runtime.models.describe(agent)
    return {
        **defaults_of(model),
        "id": agent.id,
        **({"name": agent.name} if agent.name else {}),
        "workspace": str(agent.workspace),
        "model": {"primary": model and model.ref, "fallbacks": agent.model.fallbacks},
    }
