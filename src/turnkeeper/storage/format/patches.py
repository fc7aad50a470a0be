"""Rows as bytes, and the patches that change them.

- A patch holds absolute values, so applying it twice does no harm.
- A patch names the session id that it was made for, and is ignored once the row has another.
- Fields that Turnkeeper does not know, and values of the wrong type, stay in the row.
"""

from itertools import compress
from operator import is_not
from typing import Any, TypeVar

import msgspec
from msgspec.structs import astuple

from turnkeeper import jsontext
from turnkeeper.sessions.listing import Facts
from turnkeeper.sessions.rows import Row

S = TypeVar("S", Row, Facts)

_ROW = msgspec.json.Decoder(Row, strict=False)
_FACTS = msgspec.json.Decoder(Facts, strict=False)
_NAMES = Row.__struct_encode_fields__
_NO_ROW = astuple(Row())


class RowPatch(msgspec.Struct, frozen=True, array_like=True):
    """A change to one row."""

    key: str
    session_id: str | None
    """The session that it was meant for; `None` if it makes the row."""
    fields: dict[str, Any] | None
    """A value of `None` removes its field. No fields at all removes the row."""

    @classmethod
    def between(cls, key: str, before: Row | None, after: Row | None) -> "RowPatch":
        session_id = before.session_id if before else None
        if after is None:
            return cls(key, session_id, None)
        old, new = astuple(before) if before else _NO_ROW, astuple(after)
        replaced = compress(range(len(new)), map(is_not, old, new))  # Far quicker than `!=` on all.
        return cls(key, session_id, {_NAMES[at]: new[at] for at in replaced if old[at] != new[at]})

    @property
    def makes_row(self) -> bool:
        return self.session_id is None and "sessionId" in (self.fields or ())

    def with_cost(self, dollars: float | None) -> "RowPatch":
        """The same change, which also gives the row its session's total in the usage ledger."""
        if dollars is None or self.fields is None:
            return self
        return RowPatch(self.key, self.session_id, self.fields | {"estimatedCostUsd": dollars})

    def applied_to(self, data: bytes | None) -> bytes | None:
        """The row afterwards. One that is gone, or is now another session's, stays as it is."""
        current = (read_facts(data).session_id if data else None) or None
        if current not in (self.session_id, (self.fields or {}).get("sessionId", self.session_id)):
            return data
        if self.fields is None:
            return None
        fields: dict[str, Any] = (
            jsontext.RAW_OBJECT.decode(data) if data and data[:1] == b"{" else {}
        )
        for name, value in self.fields.items():
            if value is None:
                fields.pop(name, None)
            else:
                fields[name] = value
        return msgspec.json.format(jsontext.encode(fields)).replace(b"\n", b"\n  ")


def read_row(data: bytes) -> Row:
    return _read(data, _ROW, Row)


def session_row(data: bytes | None) -> Row | None:
    """The row; or `None` if there is no row, or it has no session id."""
    row = read_row(data) if data else None
    return row if row and row.session_id else None


def read_facts(data: bytes) -> Facts:
    return _read(data, _FACTS, Facts)


def _read(data: bytes, decoder: msgspec.json.Decoder[S], shape: type[S]) -> S:
    """A value of the wrong type reads as unset, and stays in the file."""
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        fields = msgspec.json.Decoder(float_hook=_whole_if_large).decode(data)
    pairs = fields.items() if isinstance(fields, dict) else ()
    valid = {name: value for name, value in pairs if jsontext.converts({name: value}, shape)}
    return msgspec.convert(valid, shape, strict=False)


def _whole_if_large(number: str) -> float | int:
    """A time with a fraction of a millisecond is still a time."""
    value = float(number)
    return round(value) if 1e9 < value < 1e18 else value
