"""Every route: its verb, its path and its handler."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from turnkeeper.config.schema import HttpEndpoints
from turnkeeper.http import chat, completion_format, completions, rpc
from turnkeeper.http.request import HttpRequest
from turnkeeper.protocol.frames import MAX_FRAME_BYTES, Failure

MAX_HISTORY_BYTES = 64 * 1024 * 1024
"""Chat clients send the whole conversation each time, with its pictures."""
_NO_BODY_BYTES = 64 * 1024

ErrorBody = Callable[[Failure, int], tuple[bytes, str]]
"""From a refusal and its status to a body and its content type."""


class Route(NamedTuple):
    verb: str
    path: str
    """`{name}` is one segment, and `{name...}` the rest of the path."""
    handler: Callable[[HttpRequest], Awaitable[None]]
    max_body_bytes: int = _NO_BODY_BYTES


class Endpoint(NamedTuple):
    """A family of routes, which `gateway.http.endpoints.<setting>.enabled` turns off."""

    setting: str
    prefix: str
    error_body: ErrorBody
    routes: tuple[Route, ...]


ENDPOINTS = (
    Endpoint(
        "chat",
        "/api/",
        chat.error_body,
        (
            Route("POST", "/api/chat", chat.post, MAX_HISTORY_BYTES),
            Route("GET", "/api/chat", chat.listing),
            Route("GET", "/api/chat/{name}", chat.history),
            Route("PATCH", "/api/chat/{name}", chat.rename),
            Route("DELETE", "/api/chat/{name}", chat.delete),
            Route("GET", "/api/chat/{name}/stream", chat.resume),
            Route("POST", "/api/chat/{name}/stop", chat.stop),
        ),
    ),
    Endpoint(
        "chat_completions",
        "/v1/",
        completion_format.error_body,
        (
            Route("POST", "/v1/chat/completions", completions.post, MAX_HISTORY_BYTES),
            Route("GET", "/v1/models", completions.models),
            Route("GET", "/v1/models/{name...}", completions.model),
        ),
    ),
    Endpoint(
        "rpc",
        "/rpc/",
        rpc.error_body,
        (Route("POST", "/rpc/{name}", rpc.call_method, MAX_FRAME_BYTES),),
    ),
)
PREFIXES = tuple(endpoint.prefix for endpoint in ENDPOINTS)

_PATTERNS = {
    route.path: re.compile(route.path.replace("{name}", "([^/]+)").replace("{name...}", "(.+)"))
    for endpoint in ENDPOINTS
    for route in endpoint.routes
}


def matching(path: str, settings: HttpEndpoints) -> tuple[dict[str, Route], str]:
    """The routes that are turned on at `path`, by verb, and the variable part of the path."""
    found, name = {}, ""
    if (endpoint := _endpoint_of(path)) and getattr(settings, endpoint.setting).enabled:
        for route in endpoint.routes:
            if match := _PATTERNS[route.path].fullmatch(path):
                found[route.verb], name = route, "".join(match.groups())
    return found, name


def error_body(path: str) -> ErrorBody:
    """How the clients of `path` expect a refusal."""
    endpoint = _endpoint_of(path)
    return endpoint.error_body if endpoint else rpc.error_body


def _endpoint_of(path: str) -> Endpoint | None:
    return next((each for each in ENDPOINTS if path.startswith(each.prefix)), None)
