"""A gateway's waits, with the methods that `runtime.waits` has."""

import builtins
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from turnkeeper.runs.waits import Wait
from turnkeeper.runtime.handles.run import Run
from turnkeeper.tools.results import to_json

Ask = Callable[[str, dict[str, object]], Awaitable[Any]]
Start = Callable[[str, str, str, dict[str, object]], Awaitable[Run]]


class RemoteWaits:
    """This is `client.waits`. A decision is sent again on each new connection, and counts once."""

    def __init__(self, ask: Ask, start: Start) -> None:
        self._ask, self._start = ask, start

    async def list(self, session_key: str | None = None) -> builtins.list[Wait]:
        """Return the open waits that this client may settle: those of `session_key`, or all."""
        waits, after = [], None
        while True:
            page = await self._ask("waits.list", _given(sessionKey=session_key, after=after))
            waits += msgspec.convert(page["waits"], builtins.list[Wait])
            if not (after := page.get("nextAfter")):
                return waits

    async def get(self, wait_id: str) -> Wait:
        """Return the wait `wait_id` as it is now. Raises `RefusedError` if there is none."""
        return msgspec.convert((await self._ask("waits.get", {"id": wait_id}))["wait"], Wait)

    async def approve(self, wait: Wait | str, by: str | None = None) -> Run:
        """Approve `wait` as `Waits.approve` does, and return the follow-up run.

        With an end user's token, `by` is that user.
        """
        return await self._settle("waits.approve", wait, _given(by=by))

    async def deny(self, wait: Wait | str, reason: str | None = None, by: str | None = None) -> Run:
        """Deny `wait` as `Waits.deny` does with `reason` and `by`, and return the follow-up run."""
        return await self._settle("waits.deny", wait, _given(reason=reason, by=by))

    async def resolve(self, wait: Wait | str, result: object, by: str | None = None) -> Run:
        """Resolve `wait` as `Waits.resolve` does with `by`, and return the follow-up run.

        The `result` must have a form in JSON.
        """
        return await self._settle(
            "waits.resolve", wait, {"result": to_json(result), **_given(by=by)}
        )

    async def _settle(self, method: str, wait: Wait | str, params: dict[str, object]) -> Run:
        wait = wait if isinstance(wait, Wait) else await self.get(wait)
        params = {"id": wait.id, **params}
        return await self._start(method, wait.session_key, wait.follow_up_id, params)


def _given(**params: object) -> dict[str, object]:
    return {name: value for name, value in params.items() if value is not None}
