"""Steps that change a row at a caller's request."""

from turnkeeper.errors import ConfigError, InvalidRequestError
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.sessions import keys
from turnkeeper.sessions.patch import Changes, patched
from turnkeeper.sessions.rows import Row


async def patch(state: SessionState, changes: Changes, create: bool = True) -> Row:
    """A session that has no row gets one, if `create`."""
    if not (create or state.row):
        raise InvalidRequestError(f"There is no session {state.key!r}.")
    row = patched_row(state, state.row_or_new(), changes)
    await state.save(row, "patch")
    state.stop_models_if_paused()
    return state.row or row


def patched_row(state: SessionState, row: Row, changes: Changes) -> Row:
    """Commit the result with no `await` in between, so that its label is still free."""
    if isinstance(name := changes.get("model"), str):
        changes = {**changes, "model": model_ref(state, name)}
    row = patched(
        row,
        changes,
        state.clock.now_ms(),
        is_main=keys.is_main(state.key, state.services.config),
        is_running=bool(state.queue.active),
    )
    owner = changes.get("label") and state.storage.label_owner(state.agent.id, row.label or "")
    if owner and owner != state.key:
        raise InvalidRequestError(f"The label {row.label!r} is already in use.")
    return row


def model_ref(state: SessionState, name: str) -> str | None:
    """The `provider/model` that a name or alias stands for; `None` for `default`."""
    if name.strip().lower() == "default":
        return None
    try:
        return state.services.catalog.resolve(name, state.agent).info.ref
    except ConfigError as error:
        raise InvalidRequestError(str(error)) from None
