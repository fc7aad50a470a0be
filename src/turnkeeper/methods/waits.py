"""The handlers of `waits.*`."""

from collections.abc import Awaitable, Callable
from functools import partial

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.methods.submission import acknowledgement, start_run
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params.waits import Approve, Deny, ListWaits, OfWait, Resolve
from turnkeeper.runtime.handles.run import Run


async def waits_list(call: Call, params: ListWaits) -> Json:
    """List the open waits, oldest first. Gives `{waits, nextAfter?}`.

    `user` keeps the approvals that this sender must settle, and `unconfirmed` the waits that no
    adapter has confirmed. To read on, pass `nextAfter` as `after`. `settled`, which takes only
    `limit`, lists the waits that closed in the last 30 days, newest first. An operator needs admin
    unless `user` is set.
    """
    if params.settled:
        if params.session_key or params.user or params.unconfirmed or params.after:
            raise InvalidRequestError("With settled, only limit can be given.")
        return {"waits": await call.runtime.storage.waits.settled(params.limit)}
    found = await call.runtime.waits.list(
        params.session_key and call.session(params.session_key).key,
        user=params.user,
        unconfirmed=params.unconfirmed,
        after=params.after,
        limit=params.limit + 1,
    )
    page = found[: params.limit]
    more = {"nextAfter": page[-1].id} if len(found) > len(page) else {}
    return {"waits": list(filter(call.reaches, page)), **more}


async def waits_get(call: Call, params: OfWait) -> Json:
    """Read a wait, which may have been settled up to 30 days ago. Gives `{wait}`.

    Any wait but a `"user"` approval needs admin.
    """
    return {"wait": await call.wait(params.id)}


async def waits_approve(call: Call, params: Approve) -> Json:
    """Let the call run. Gives what `chat.send` does, for the follow-up run, and `wait`.

    Any wait but a `"user"` approval needs admin.
    """
    approve = partial(call.runtime.waits.approve, params.id, params.by)
    return await _settle(call, params.id, approve)


async def waits_deny(call: Call, params: Deny) -> Json:
    """Refuse the call, or report that its job failed. Otherwise as `waits.approve`."""
    deny = partial(call.runtime.waits.deny, params.id, params.reason, params.by)
    return await _settle(call, params.id, deny)


async def waits_resolve(call: Call, params: Resolve) -> Json:
    """Give a deferred call its result, as any JSON. Gives what `waits.approve` does."""
    resolve = partial(call.runtime.waits.resolve, params.id, params.result, params.by)
    return await _settle(call, params.id, resolve)


async def waits_confirm(call: Call, params: OfWait) -> Json:
    """Record that staff have been told of a wait. This settles nothing. Gives `{confirmed}`."""
    return {"ok": True, "confirmed": await call.runtime.waits.confirm(params.id)}


async def _settle(call: Call, wait_id: str, decide: Callable[[], Awaitable[Run]]) -> Json:
    wait = await call.wait(wait_id)
    run = await start_run(call, call.session(wait.session_key), wait.follow_up_id, decide)
    settled = await call.runtime.waits.get(wait_id) or wait
    return acknowledgement(run) | {"wait": settled}
