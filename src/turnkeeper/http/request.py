"""What a route's handler is given."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from turnkeeper.http.exchange import Exchange
from turnkeeper.http.retries import Retries
from turnkeeper.http.run_watch import RunWatches
from turnkeeper.methods import dispatch
from turnkeeper.methods.call import Call
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.reading import read_params

P = TypeVar("P", bound=Params)
T = TypeVar("T")


class HttpRequest(msgspec.Struct, frozen=True):
    """An authenticated request whose body has been read."""

    exchange: Exchange
    call: Call
    name: str
    """The variable part of the route's path: a method, a chat's id or a model."""
    watches: RunWatches
    retries: Retries

    def read(self, decoder: msgspec.json.Decoder[T]) -> T:
        """The body as a type. Raises `InvalidRequestError`, which names the bad field."""
        return read_params("request", self.exchange.body.strip() or b"{}", decoder)

    async def as_method(
        self, method: str, params: P, handler: Callable[[Call, P], Awaitable[T]]
    ) -> T:
        """Run `handler` under the access rules of `method`, as if that were called with `params`.

        The result is not filtered, so a route shows it only through the caller's view.
        """
        return await dispatch.run(self.call, handler, dispatch.admit(self.call, method, params))
