"""What the doctor has to say."""

from typing import Literal

import msgspec

Kind = Literal[
    "config",
    "legacy-setting",
    "damaged-store",
    "journal",
    "legacy-key",
    "moved-paths",
    "stale-lock",
    "damaged-transcript",
    "unanswered",
    "openclaw-empties",
    "openclaw-prunes",
]
Status = Literal["fixable", "fixed", "problem", "note"]
"""A `problem` needs a person. A `note` matters only to someone who goes back to OpenClaw."""


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    status: Status
    message: str
    details: tuple[str, ...] = ()
    backup: str | None = None
