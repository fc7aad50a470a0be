"""Every method: its name, scope and handler.

A handler's `params` annotation is the method's schema, and its docstring is the method's entry in
docs/methods.md, which `python -m tools.reference` writes. A handler checks no rights: the params
that need admin are in `access.scopes`, and what end users may call is in `access.token_policy`.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, get_type_hints

import msgspec

from turnkeeper.methods import (
    agent,
    agents,
    chat,
    cron,
    customers,
    deliveries,
    heartbeat,
    logs,
    markdown,
    system,
    tokens,
    waits,
)
from turnkeeper.methods.call import Call
from turnkeeper.methods.sessions import (
    changes,
    compaction,
    contents,
    past,
    queries,
    runs,
    subscriptions,
    usage,
)
from turnkeeper.protocol.frames import ADMIN, READ, WRITE


class Method(msgspec.Struct, frozen=True, dict=True):
    scope: str
    handler: Callable[[Call, Any], Awaitable[object]]
    ordered: bool = False
    """It changes the session that its params' `target` names. One caller's ordered requests for a
    session run one at a time, each until it returns or calls `Call.leave_place`."""
    subscribes: bool = False
    """It starts events, so over HTTP its response is a stream."""

    @cached_property
    def decoder(self) -> msgspec.json.Decoder[Any]:
        return msgspec.json.Decoder(get_type_hints(self.handler)["params"])


METHODS = {
    "chat.send": Method(WRITE, chat.chat_send, ordered=True),
    "chat.say": Method(WRITE, chat.chat_say, ordered=True),
    "chat.retry": Method(WRITE, chat.chat_retry, ordered=True),
    "chat.edit": Method(WRITE, chat.chat_edit, ordered=True),
    "chat.regenerate": Method(WRITE, chat.chat_regenerate, ordered=True),
    "chat.abort": Method(WRITE, chat.chat_abort, ordered=True),
    "chat.history": Method(READ, chat.chat_history),
    "chat.pending": Method(READ, chat.chat_pending),
    "chat.startup": Method(READ, chat.chat_startup),
    "chat.metadata": Method(READ, chat.chat_metadata),
    "chat.message.get": Method(READ, chat.chat_message_get),
    "chat.inject": Method(ADMIN, chat.chat_inject, ordered=True),
    "agent": Method(WRITE, agent.agent, ordered=True),
    "agent.wait": Method(WRITE, agent.agent_wait),
    "sessions.list": Method(READ, queries.sessions_list),
    "sessions.describe": Method(READ, queries.sessions_describe),
    "sessions.resolve": Method(READ, queries.sessions_resolve),
    "sessions.route": Method(READ, queries.sessions_route),
    "sessions.get": Method(READ, contents.sessions_get),
    "sessions.preview": Method(READ, contents.sessions_preview),
    "sessions.search": Method(READ, contents.sessions_search),
    "sessions.context": Method(ADMIN, contents.sessions_context),
    "sessions.tokens": Method(READ, contents.sessions_tokens),
    "sessions.usage": Method(READ, usage.sessions_usage),
    "sessions.subscribe": Method(READ, subscriptions.sessions_subscribe, subscribes=True),
    "sessions.unsubscribe": Method(READ, subscriptions.sessions_unsubscribe),
    "sessions.messages.subscribe": Method(READ, subscriptions.messages_subscribe, subscribes=True),
    "sessions.messages.unsubscribe": Method(READ, subscriptions.messages_unsubscribe),
    "sessions.create": Method(WRITE, changes.sessions_create, ordered=True),
    "sessions.send": Method(WRITE, runs.sessions_send, ordered=True),
    "sessions.steer": Method(WRITE, runs.sessions_steer, ordered=True),
    "sessions.abort": Method(WRITE, runs.sessions_abort, ordered=True),
    "sessions.patch": Method(WRITE, changes.sessions_patch, ordered=True),
    "sessions.reset": Method(ADMIN, changes.sessions_reset, ordered=True),
    "sessions.delete": Method(WRITE, changes.sessions_delete, ordered=True),
    "sessions.erase": Method(ADMIN, changes.sessions_erase, ordered=True),
    "sessions.cleanup": Method(ADMIN, changes.sessions_cleanup),
    "sessions.compact": Method(ADMIN, compaction.sessions_compact, ordered=True),
    "sessions.compaction.list": Method(READ, compaction.compaction_list),
    "sessions.compaction.get": Method(READ, compaction.compaction_get),
    "sessions.compaction.branch": Method(WRITE, compaction.compaction_branch),
    "sessions.compaction.restore": Method(ADMIN, compaction.compaction_restore, ordered=True),
    "sessions.past.list": Method(READ, past.past_list),
    "sessions.past.restore": Method(ADMIN, past.past_restore, ordered=True),
    "deliveries.subscribe": Method(WRITE, deliveries.deliveries_subscribe, subscribes=True),
    "deliveries.confirm": Method(WRITE, deliveries.deliveries_confirm),
    "waits.list": Method(READ, waits.waits_list),
    "waits.get": Method(READ, waits.waits_get),
    "waits.approve": Method(WRITE, waits.waits_approve),
    "waits.deny": Method(WRITE, waits.waits_deny),
    "waits.resolve": Method(ADMIN, waits.waits_resolve),
    "waits.confirm": Method(ADMIN, waits.waits_confirm),
    "customers.find": Method(ADMIN, customers.customers_find),
    "customers.export": Method(ADMIN, customers.customers_export),
    "customers.erase": Method(ADMIN, customers.customers_erase),
    "customers.link": Method(ADMIN, customers.customers_link),
    "customers.unlink": Method(ADMIN, customers.customers_unlink),
    "tokens.create": Method(ADMIN, tokens.tokens_create),
    "tokens.list": Method(ADMIN, tokens.tokens_list),
    "tokens.revoke": Method(ADMIN, tokens.tokens_revoke),
    "cron.add": Method(ADMIN, cron.cron_add),
    "cron.update": Method(ADMIN, cron.cron_update),
    "cron.remove": Method(ADMIN, cron.cron_remove),
    "cron.run": Method(ADMIN, cron.cron_run),
    "cron.get": Method(READ, cron.cron_get),
    "cron.list": Method(READ, cron.cron_list),
    "cron.runs": Method(READ, cron.cron_runs),
    "cron.status": Method(READ, cron.cron_status),
    "wake": Method(WRITE, heartbeat.wake),
    "system-event": Method(ADMIN, heartbeat.system_event),
    "last-heartbeat": Method(READ, heartbeat.last_heartbeat),
    "agents.list": Method(READ, agents.agents_list),
    "agents.delete": Method(ADMIN, agents.agents_delete),
    "agent.identity.get": Method(READ, agent.agent_identity_get),
    "markdown.parse": Method(READ, markdown.markdown_parse),
    "models.list": Method(READ, agents.models_list),
    "commands.list": Method(READ, agents.commands_list),
    "health": Method(READ, system.health),
    "status": Method(READ, system.status),
    "channels.status": Method(READ, system.channels_status),
    "question.list": Method(READ, system.question_list),
    "system-presence": Method(READ, system.system_presence),
    "runtime.activity": Method(READ, system.runtime_activity),
    "logs.tail": Method(READ, logs.logs_tail),
}
