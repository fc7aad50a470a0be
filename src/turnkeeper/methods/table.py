"""Every method: its name, scope and handler. The handler's annotation is its schema.

`features.methods` and the reference in docs/protocol.md are made from this. A handler asks for
`operator.admin` where only some params need it.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, get_type_hints

import msgspec

from turnkeeper.methods import (
    agent,
    agents,
    changing,
    compacting,
    finding,
    following,
    history,
    inspecting,
    sending,
    system,
    timers,
    tokens,
)
from turnkeeper.methods.call import Call
from turnkeeper.protocol.frames import ADMIN, READ, WRITE


class Method(msgspec.Struct, frozen=True, dict=True):
    scope: str
    handler: Callable[[Call, Any], Awaitable[object]]

    @cached_property
    def decoder(self) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(get_type_hints(self.handler)["params"])


METHODS = {
    "chat.send": Method(WRITE, sending.chat_send),
    "chat.abort": Method(WRITE, sending.chat_abort),
    "chat.history": Method(READ, history.chat_history),
    "chat.startup": Method(READ, history.chat_startup),
    "chat.metadata": Method(READ, agents.chat_metadata),
    "chat.message.get": Method(READ, history.chat_message_get),
    "chat.inject": Method(ADMIN, history.chat_inject),
    "agent": Method(WRITE, agent.agent),
    "agent.wait": Method(WRITE, agent.agent_wait),
    "sessions.list": Method(READ, finding.sessions_list),
    "sessions.describe": Method(READ, finding.sessions_describe),
    "sessions.resolve": Method(READ, finding.sessions_resolve),
    "sessions.route": Method(READ, finding.sessions_route),
    "sessions.get": Method(READ, history.sessions_get),
    "sessions.preview": Method(READ, history.sessions_preview),
    "sessions.search": Method(READ, history.sessions_search),
    "sessions.context": Method(ADMIN, inspecting.sessions_context),
    "sessions.tokens": Method(READ, inspecting.sessions_tokens),
    "sessions.subscribe": Method(READ, finding.subscribe),
    "sessions.unsubscribe": Method(READ, finding.unsubscribe),
    "sessions.messages.subscribe": Method(READ, following.messages_subscribe),
    "sessions.messages.unsubscribe": Method(READ, following.messages_unsubscribe),
    "sessions.create": Method(WRITE, changing.sessions_create),
    "sessions.send": Method(WRITE, sending.sessions_send),
    "sessions.steer": Method(WRITE, sending.sessions_steer),
    "sessions.abort": Method(WRITE, sending.sessions_abort),
    "sessions.patch": Method(WRITE, changing.sessions_patch),
    "sessions.reset": Method(ADMIN, changing.sessions_reset),
    "sessions.delete": Method(WRITE, changing.sessions_delete),
    "sessions.erase": Method(ADMIN, changing.sessions_erase),
    "sessions.cleanup": Method(ADMIN, changing.sessions_cleanup),
    "sessions.compact": Method(ADMIN, compacting.sessions_compact),
    "sessions.compaction.list": Method(READ, compacting.checkpoints_list),
    "sessions.compaction.get": Method(READ, compacting.checkpoint_get),
    "sessions.compaction.branch": Method(WRITE, compacting.checkpoint_branch),
    "sessions.compaction.restore": Method(ADMIN, compacting.checkpoint_restore),
    "deliveries.subscribe": Method(WRITE, following.deliveries_subscribe),
    "deliveries.confirm": Method(WRITE, following.deliveries_confirm),
    "tokens.create": Method(ADMIN, tokens.create),
    "tokens.list": Method(ADMIN, tokens.every),
    "tokens.revoke": Method(ADMIN, tokens.revoke),
    "cron.add": Method(ADMIN, timers.cron_add),
    "cron.update": Method(ADMIN, timers.cron_update),
    "cron.remove": Method(ADMIN, timers.cron_remove),
    "cron.run": Method(ADMIN, timers.cron_run),
    "cron.get": Method(READ, timers.cron_get),
    "cron.list": Method(READ, timers.cron_list),
    "cron.runs": Method(READ, timers.cron_runs),
    "cron.status": Method(READ, timers.cron_status),
    "wake": Method(WRITE, timers.wake),
    "system-event": Method(ADMIN, timers.system_event),
    "last-heartbeat": Method(READ, timers.last_heartbeat),
    "agents.list": Method(READ, agents.agents_list),
    "agents.delete": Method(ADMIN, agents.agents_delete),
    "agent.identity.get": Method(READ, agents.identity),
    "models.list": Method(READ, agents.models_list),
    "commands.list": Method(READ, agents.commands_list),
    "health": Method(READ, system.health),
    "status": Method(READ, system.status),
    "channels.status": Method(READ, system.channels_status),
    "question.list": Method(READ, system.questions),
    "system-presence": Method(READ, system.presence),
    "runtime.activity": Method(READ, inspecting.runtime_activity),
    "logs.tail": Method(READ, system.logs_tail),
}
