"""The `sessions.*` methods that make, change and remove a session."""

import msgspec

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.methods.submission import acknowledgement, submit
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions
from turnkeeper.protocol.reading import DetailedError
from turnkeeper.protocol.rows import defaults_of
from turnkeeper.runs.record import Request
from turnkeeper.sessions.patch import Changes
from turnkeeper.sessions.rows import Row


async def sessions_create(call: Call, params: sessions.Create) -> Json:
    """Make a session, and send it `task` or `message`. One that exists is left as it is.

    Gives `{key, sessionId, entry, runStarted, runId?}`.
    """
    new_id = call.runtime.clock.new_id
    parent = call.session(params.parent_session_key) if params.parent_session_key else None
    if params.key:
        session = call.session(params.key, params.agent_id)
    else:
        agent_id = params.agent_id or (parent.agent_id if parent else None)
        session = call.session(f"dashboard:{new_id()}", agent_id)
    changes: Changes = {}
    if params.label:
        changes["label"] = params.label
    if params.model:
        changes["model"] = params.model
    row = await session.create(parent=parent, fork=params.fork, **changes)
    text = params.first_message
    made = {"ok": True, "key": session.key, "sessionId": row.session_id}
    made |= {"entry": call.stored_row(session, row), "runStarted": bool(text)}
    if text:
        return made | acknowledgement(await submit(call, session, Request(text=text), new_id()))
    return made


async def sessions_patch(call: Call, params: sessions.Patch) -> Json:
    """Change a session's row, where null clears a field. Gives `{key, entry, resolved}`.

    Fields other than `title`, `label`, `category`, `pinned`, `archived`, `paused` and `unread` need
    admin. A session that does not exist is made, unless `create` is false.
    """
    session, changes = call.session(params.key, params.agent_id), params.changes
    row = await session.patch(create=params.create, **changes)
    model = call.runtime.models.describe(call.agent(session.agent_id), row.chosen_model)
    return {
        "ok": True,
        "path": call.store_path([session.agent_id]),
        "key": session.key,
        "entry": call.stored_row(session, row),
        "resolved": defaults_of(model),
    }


async def sessions_reset(call: Call, params: sessions.Reset) -> Json:
    """Abort a session's runs and start a new transcript. Gives `{key, entry}`."""
    session = call.session(params.key, params.agent_id)
    return {
        "ok": True,
        "key": session.key,
        "entry": call.stored_row(session, await session.reset()),
    }


async def sessions_delete(call: Call, params: sessions.Delete) -> Json:
    """Remove a session's row and rename its transcript. Gives `{deleted}`.

    An operator needs admin unless `archivedOnly` is set. An end user cannot delete a session that
    is paused or whose `sendPolicy` is `deny`, as that would lift it.
    """
    session = call.session(params.key, params.agent_id)

    def check(row: Row) -> None:
        if params.archived_only and row.archived_at is None:
            raise InvalidRequestError(f"Session {session.key} is not archived. Archive it first.")
        if call.caller.grant.token and (row.paused_at is not None or row.send_policy == "deny"):
            raise InvalidRequestError("This chat cannot be deleted while the staff are holding it.")
        if not (
            params.expected_session_id in (None, row.session_id)
            and params.expected_lifecycle_revision in (None, row.lifecycle_revision)
            and params.expected_session_updated_at in (None, row.updated_at)
        ):
            why = f"Session {session.key} has changed since it was read, so it was not deleted."
            raise DetailedError(why, reason="session-changed")

    deleted = await session.delete(keep_transcript=not params.delete_transcript, check=check)
    return {"ok": True, "key": session.key, "deleted": deleted, "archived": []}


async def sessions_erase(call: Call, params: sessions.OfSession) -> Json:
    """Erase a session and its sub-agents' sessions for good.

    Gives `{hadRow, removedFiles, forks, unattributed, subagents}`.
    """
    erased = await call.session(params.key, params.agent_id).erase()
    return {"ok": True, **msgspec.to_builtins(erased)}


async def sessions_cleanup(call: Call, params: sessions.Cleanup) -> object:
    """Run maintenance. Gives a report for one agent, or `{stores}` for several."""
    if params.fix_dm_scope:
        raise InvalidRequestError("fixDmScope is not supported: no chat is retired by its key.")
    if params.agent and params.all_agents:
        raise InvalidRequestError("Give agent or allAgents, not both.")
    reports = await call.runtime.cleanup(
        agent_ids=None if params.all_agents else [call.agent(params.agent).id],
        dry_run=params.dry_run,
        enforce=params.enforce,
        active_key=params.active_key,
        fix_missing=params.fix_missing,
    )
    if len(reports) == 1:
        return reports[0]
    return {"allAgents": True, "mode": reports[0].mode, "dryRun": params.dry_run, "stores": reports}
