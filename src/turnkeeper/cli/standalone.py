"""One of the gateway's methods, answered in this process when there is no gateway."""

import json
from collections.abc import Mapping
from typing import Any, cast

import msgspec

from turnkeeper import jsontext
from turnkeeper.access.auth import Grant
from turnkeeper.config.schema import Config
from turnkeeper.gateway.hub import open_hub
from turnkeeper.gateway.subscriptions import Client
from turnkeeper.gateway.wire import Wire
from turnkeeper.methods.call import Call
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import ADMIN, RequestFrame
from turnkeeper.protocol.reading import read_params
from turnkeeper.runtime.opening import open_runtime


async def answer(config: Config, name: str, params: Mapping[str, object]) -> Any:
    """Raises `StateDirInUseError` under another runtime. No timer starts, and no run resumes."""
    method = METHODS[name]
    request = RequestFrame("1", name, msgspec.Raw(jsontext.encode(params)))
    checked = read_params(request, method.decoder)
    # Nothing listens, so no secret is asked for; and the handler's value needs no wire to travel.
    caller = Client(cast(Wire, None), Grant([ADMIN]), ())
    async with (
        open_runtime(config=config, resume=False) as runtime,
        open_hub(runtime, Credential("token", "")) as hub,
    ):
        payload = await method.handler(Call(hub, caller, request.id), checked)
    return json.loads(jsontext.encode(payload))
