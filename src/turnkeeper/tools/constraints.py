"""The limits in an `Annotated[...]`, whether from `annotated_types`, Pydantic or msgspec."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from turnkeeper.tools.schemas import NotUnderstoodError, Schema, alternatives, types_of

_NUMBERS = {"integer", "number"}
_ORDERED_FORMATS = {"date", "date-time", "time", "duration", "decimal"}
_LENGTHS = {"string": "Length", "array": "Items", "object": "Properties"}
_BOUNDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}


def _in_zone(value: Any, zone: Any) -> bool:
    if zone is None or zone is ...:
        return (value.tzinfo is None) == (zone is None)
    return str(value.tzinfo) == str(zone)


def _is_multiple(value: Any, step: Any) -> bool:
    times = value / step
    return bool(abs(times - round(times)) < 1e-9 if isinstance(step, float) else value % step == 0)


# By the attribute that all three libraries keep it in: its test, and the end of "must ...".
_RULES: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "gt": (operator.gt, "be > {}"),
    "ge": (operator.ge, "be >= {}"),
    "lt": (operator.lt, "be < {}"),
    "le": (operator.le, "be <= {}"),
    "multiple_of": (_is_multiple, "be a multiple of {}"),
    "min_length": (lambda value, limit: len(value) >= limit, "have a length >= {}"),
    "max_length": (lambda value, limit: len(value) <= limit, "have a length <= {}"),
    "pattern": (lambda value, pattern: re.search(pattern, value), "match {}"),
    "tz": (_in_zone, "have the time zone {}"),
    "func": (lambda value, predicate: predicate(value), "satisfy {}"),
}


class Limit(msgspec.Struct, frozen=True):
    """One constraint, such as `Limit("le", 100)`."""

    kind: str
    bound: Any

    def allows(self, value: Any) -> bool:
        try:
            return value is None or bool(_RULES[self.kind][0](value, self.bound))
        except (TypeError, ValueError, ArithmeticError, AttributeError):
            return False

    @property
    def demand(self) -> str:
        if self.kind == "tz" and (self.bound is None or self.bound is ...):
            return f"must have {'no' if self.bound is None else 'a'} time zone"
        shown = getattr(self.bound, "__name__", None) or getattr(self.bound, "pattern", self.bound)
        return f"must {_RULES[self.kind][1].format(shown)}"

    def written_into(self, schema: Schema, root: Schema) -> Schema:
        """`schema` with this limit as a keyword, or in words where JSON Schema has none.

        Raises `NotUnderstoodError` if no value of that schema could be tested against it.
        """
        options = list(alternatives(schema, root))
        types, formats = types_of(options), {option.get("format") for option in options}
        if keywords := self._keywords(types):
            return {**schema, **{key: self._tighter(schema.get(key)) for key in keywords}}
        is_ordered = types & _NUMBERS or formats & _ORDERED_FORMATS
        is_time = formats & {"date-time", "time"} or "string" in types
        in_words = {"func": True, "tz": is_time, **dict.fromkeys(_BOUNDS, is_ordered)}
        if not in_words.get(self.kind):
            names = " or ".join(sorted(types))
            raise NotUnderstoodError(f"the constraint {self.kind}={self.bound!r} is on a {names}")
        sentence = f"It {self.demand}."
        return {**schema, "description": f"{schema.get('description', '')} {sentence}".strip()}

    def _keywords(self, types: set[str]) -> list[str]:
        if self.kind in _BOUNDS and types & _NUMBERS and isinstance(self.bound, int | float):
            return [_BOUNDS[self.kind]]
        if self.kind.endswith("_length"):
            return [self.kind[:3] + noun for name, noun in _LENGTHS.items() if name in types]
        return ["pattern"] if self.kind == "pattern" and "string" in types else []

    def _tighter(self, written: Any) -> Any:
        if self.kind == "pattern":
            return getattr(self.bound, "pattern", self.bound)
        if written is None or self.kind == "multiple_of":
            return self.bound
        return (max if self.kind in ("gt", "ge", "min_length") else min)(written, self.bound)


class Metadata(msgspec.Struct):
    """The items of an `Annotated[...]`, sorted by who enforces them."""

    limits: list[Limit] = []
    notes: Schema = {}
    """Keywords that only describe, such as `description`."""
    for_pydantic: list[Any] = []
    """If any item is Pydantic's alone, such as a validator: all that Pydantic knows, in order."""
    own_limits: list[Limit] = []
    """Those of `limits` that Pydantic would pass over."""

    @classmethod
    def of(cls, items: Iterable[Any]) -> "Metadata":
        """Raises `NotUnderstoodError` for an item of no library that is known here."""
        found, known, needs_pydantic = cls(), [], False
        for item in items:
            if item is None:  # Pydantic's `conint` and its like leave this for an unused option.
                continue
            if isinstance(item, msgspec.Meta):
                found._take_meta(item)
            elif isinstance(text := getattr(item, "documentation", item), str):
                found.notes["description"] = text
            elif is_from(item, "annotated_types") and hasattr(item, "tz"):
                found.own_limits.append(Limit("tz", item.tz))
            elif is_from(item, "annotated_types") and hasattr(item, "unit"):
                found.notes["description"] = f"In {item.unit}."
            else:
                known.append(item)
                needs_pydantic |= found._take_known(item)
        found.limits += found.own_limits
        found.for_pydantic = known if needs_pydantic else []
        return found

    def _take_meta(self, meta: msgspec.Meta) -> None:
        limits = [limit for limit in _limits_of(meta) if limit.kind != "tz"]
        if meta.tz is not None:
            limits.append(Limit("tz", ... if meta.tz else None))
        self.own_limits += limits
        self._take_notes(meta, meta.extra_json_schema)

    def _take_known(self, item: Any) -> bool:
        """Returns whether it takes Pydantic to enforce `item`."""
        if is_pydantic_field(item):
            self._take_notes(item, item.json_schema_extra)
            return any([bool(item.discriminator), *map(self._take_known, item.metadata)])
        if is_from(item, "pydantic") or hasattr(item, "__get_pydantic_core_schema__"):
            self.limits += [limit for limit in _limits_of(item) if limit.kind not in ("func", "tz")]
            return True
        if getattr(item, "__is_annotated_types_grouped_metadata__", False):
            return any([*map(self._take_known, item)])
        if is_from(item, "annotated_types") and (limits := list(_limits_of(item))):
            self.limits += [Limit("func", item)] if type(item).__name__ == "Not" else limits
            return False
        raise NotUnderstoodError(f"the annotation {item!r} is not understood")

    def _take_notes(self, item: Any, extra: Any) -> None:
        for key in ("title", "description", "examples"):
            if (note := getattr(item, key)) is not None:
                self.notes[key] = note
        self.notes |= extra if isinstance(extra, dict) else {}


def is_from(item: object, package: str) -> bool:
    """Whether a class of `item`'s is defined in `package`, which this does not import."""
    return any(base.__module__.partition(".")[0] == package for base in type(item).__mro__)


def is_pydantic_field(item: object) -> bool:
    """Whether `item` is what `pydantic.Field()` returns."""
    return is_from(item, "pydantic") and hasattr(item, "default_factory")


def _limits_of(item: Any) -> Iterator[Limit]:
    for kind in _RULES:
        if (bound := getattr(item, kind, None)) is not None:
            yield Limit(kind, bound)
