"""The gateway's methods, answered in this process when there is no gateway."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from turnkeeper import jsontext
from turnkeeper.access.grant import OPERATOR
from turnkeeper.config.schema import Config
from turnkeeper.methods.call import Call
from turnkeeper.methods.caller import Caller
from turnkeeper.methods.dispatch import invoke
from turnkeeper.methods.hub import open_hub
from turnkeeper.runtime.opening import open_runtime


@asynccontextmanager
async def answering(
    config: Config, seconds: float
) -> AsyncIterator[Callable[[str, Mapping[str, object]], Awaitable[Any]]]:
    """Raises `StateDirInUseError` under another runtime. No timer starts, and no run resumes.

    Work that a method starts, such as an approved call, is given `seconds` to finish.
    """

    async def answer(name: str, params: Mapping[str, object]) -> Any:
        payload = await invoke(Call(hub, Caller(OPERATOR)), name, jsontext.encode(params))
        return json.loads(jsontext.encode(payload))

    opening = open_runtime(config=config, resume=False, drain_seconds=seconds)
    async with opening as runtime, open_hub(runtime) as hub:
        yield answer
