"""What the request loop needs of HTTP. Deadlines and size limits are the caller's."""

import ssl
from collections.abc import Callable, Mapping
from typing import Protocol

import msgspec
import trio

from turnkeeper.errors import ConfigError
from turnkeeper.trust import client_context

CONNECT_SECONDS = 15
MAX_IDLE_CONNECTIONS = 256
MAX_IDLE_SECONDS = 55
"""Routers forget quiet connections without a word, and a request on one would hang."""

Take = Callable[[bytes], float]
"""Uses a part of a body. Returns how many seconds the next part should gather, or 0 for none."""


class TransportError(Exception):
    """The connection failed. The message says how, as the end of a sentence."""

    def __init__(self, message: str, *, waiting_helps: bool = True) -> None:
        super().__init__(message)
        self.waiting_helps = waiting_helps


class Route(msgspec.Struct, frozen=True):
    method: str
    target: str
    headers: tuple[tuple[str, str], ...]

    def __repr__(self) -> str:  # It holds credentials.
        return "<Route>"


class Response(Protocol):
    status: int

    @property
    def headers(self) -> Mapping[str, str]:
        """By lower-case name."""

    @property
    def exhausted(self) -> bool:
        """Whether `read` is known to have nothing more."""

    async def gather(self, seconds: float, take: Take | None = None) -> None:
        """Let more of the body arrive before the next `read`. Its end cuts the wait short.

        The response may give `take` what has arrived in that time, in place of a `read`, and go on
        for as long as that asks. It stops when nothing has arrived.
        """

    async def read(self) -> bytes:
        """What has arrived of the body, or `b""` at its end. Raises `TransportError`."""

    async def release(self) -> None:
        """Keep the connection if the body was read to its end. Works when cancelled."""


class Transport(Protocol):
    async def send(self, route: Route, body: bytes) -> Response:
        """Return once the headers have come. Raises `TransportError`."""

    async def aclose(self) -> None: ...


class Tls:
    """The one TLS context. Reading the system's certificates is slow, so it is done late."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._context: ssl.SSLContext | None = None
        self._lock = trio.Lock()

    async def context(self) -> ssl.SSLContext:
        """Raises `TransportError` if `SSL_CERT_FILE` is unusable."""
        if self._context is None:
            async with self._lock:
                if self._context is None:
                    self._context = await trio.to_thread.run_sync(self._load)
        return self._context

    def _load(self) -> ssl.SSLContext:
        try:
            return client_context(self._environ)
        except ConfigError as error:
            raise TransportError(str(error).rstrip("."), waiting_helps=False) from None


def connection_failure(error: BaseException) -> TransportError:
    """`error` in the words of its root cause."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, ssl.SSLError) or not (cause := error.__cause__ or error.__context__):
            break
        else:
            error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return TransportError(
            f"its certificate was refused ({error.verify_message}); "
            "a private authority can be trusted through SSL_CERT_FILE",
            waiting_helps=False,
        )
    if isinstance(error, ConnectionRefusedError):
        return TransportError("the connection was refused")
    return TransportError(getattr(error, "strerror", None) or str(error) or type(error).__name__)
