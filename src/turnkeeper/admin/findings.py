"""What the doctor has to say."""

from typing import Literal

import msgspec

Kind = Literal[
    "config",
    "model",
    "database",
    "legacy-setting",
    "damaged-store",
    "damaged-journal",
    "journal",
    "legacy-key",
    "moved-paths",
    "stale-lock",
    "damaged-transcript",
    "unanswered",
    "openclaw-database",
    "openclaw-empties",
    "openclaw-prunes",
]
Status = Literal["fixable", "fixed", "problem", "note"]
"""A `problem` needs a person. A `note` needs nothing; most are about going back to OpenClaw."""


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    status: Status
    message: str
    details: tuple[str, ...] = ()
    backup: str | None = None
