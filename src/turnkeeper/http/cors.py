"""Which pages may call the app from a browser. All pure."""

from collections.abc import Mapping, Sequence

from turnkeeper.access.origin import RemotePeer, origin_is_allowed

_EXPOSED = "retry-after, x-should-retry, x-vercel-ai-ui-message-stream"


def is_trusted(headers: Mapping[str, str], allowed: Sequence[str]) -> bool:
    """Whether the request's cookies may identify a user: it is no other site's forgery.

    That holds for a program, a page of the same origin, and an origin that is listed by name.
    """
    origin = headers.get("origin")
    if origin is None or headers.get("sec-fetch-site") == "same-origin":
        return True
    origin = origin.lower()
    is_listed = any(each.lower().rstrip("/") == origin for each in allowed if each != "*")
    return is_listed or origin.partition("://")[2] == headers.get("host", "?").lower()


def response_headers(
    peer: RemotePeer, headers: Mapping[str, str], allowed: Sequence[str]
) -> dict[str, str] | None:
    """The CORS headers of the response, or `None` if the page's origin is refused."""
    if peer.origin is None:
        return {}
    trusted = is_trusted(headers, allowed)
    if not (trusted or origin_is_allowed(peer, allowed)):
        return None
    granted = {"access-control-allow-origin": peer.origin, "vary": "origin"}
    if trusted:
        granted["access-control-allow-credentials"] = "true"
    if "access-control-request-method" not in headers:
        return granted | {"access-control-expose-headers": _EXPOSED}
    return granted | {
        "access-control-allow-methods": "GET, POST, PATCH, DELETE",
        "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
        "access-control-max-age": "600",
    }
