"""The console: static files that hold no data. The page gets everything over the WebSocket."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = (("Content-Security-Policy", POLICY), ("Referrer-Policy", "no-referrer"))

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class File(NamedTuple):
    body: bytes
    content_type: str


@cache
def files() -> Mapping[str, File]:
    """By the path of a request, which is only ever looked up here and never on disk."""
    root = Path(__file__).parent
    found = {
        f"/console/{path.relative_to(root).as_posix()}": File(
            path.read_bytes(), f"{_TYPES[path.suffix]}; charset=utf-8"
        )
        for path in root.rglob("*")
        if path.suffix in _TYPES
    }
    found["/"] = found.pop("/console/index.html")
    return found
