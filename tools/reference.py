"""Writes docs/methods.md from the method table, and docs/api.md: `python -m tools.reference`."""

import inspect
import json
from pathlib import Path

from msgspec import inspect as types

from tools import api_reference
from turnkeeper.access.token_policy import END_USER_PARAMS
from turnkeeper.methods.table import METHODS, Method

PAGE = Path(__file__).parents[1] / "docs/methods.md"

_INTRODUCTION = """\
# Methods

<!-- Written by `python -m tools.reference` from the method table. Edit the handlers, not this. -->

Call a method in a [WebSocket request](protocol.md), by [`POST /rpc/<method>`](http.md), or from
the command line:

```sh
turnkeeper gateway call chat.history --params '{"sessionKey": "main", "limit": 20}'
```

A param that is not required may be left out. An `entry` in a result is the session's row as the
store has it, with the fields that Turnkeeper does not know. The params that are accepted only for
the sake of OpenClaw's clients are listed in [the protocol](protocol.md#methods).
"""

_PLAIN: dict[type, str] = {
    types.StrType: "string",
    types.IntType: "integer",
    types.FloatType: "number",
    types.BoolType: "boolean",
    types.NoneType: "null",
    types.DictType: "object",
    types.AnyType: "any",
    types.RawType: "any",
}


def page() -> str:
    return "\n".join([_INTRODUCTION, *(_section(name, each) for name, each in METHODS.items())])


def _section(name: str, method: Method) -> str:
    params = types.type_info(method.decoder.type)
    assert isinstance(params, types.StructType)
    assert method.handler.__doc__, f"The handler of {name} needs a docstring."
    needs = f"Needs `{method.scope}`."
    if name in END_USER_PARAMS:
        allowed = [f"`{f.encode_name}`" for f in params.fields if f.name in END_USER_PARAMS[name]]
        needs += f" An end user may call it{', with ' * bool(allowed)}{', '.join(allowed)}."
    lines = [f"## `{name}`", "", inspect.cleandoc(method.handler.__doc__), "", needs, ""]
    if params.fields:
        lines += ["| Param | Type | Default |", "|---|---|---|"]
        lines += [f"| `{f.encode_name}` | {_type(f.type)} | {_default(f)} |" for f in params.fields]
        lines += [""]
    return "\n".join(lines)


def _default(field: types.Field) -> str:
    if field.required:
        return "required"
    is_plain = isinstance(field.default, str | int | float) and field.default != ""
    return f"`{json.dumps(field.default)}`" if is_plain else ""


def _type(kind: types.Type) -> str:
    match kind:
        case types.Metadata():
            return _type(kind.type)
        case types.UnionType():
            return " or ".join(map(_type, kind.types))
        case types.LiteralType():
            return " or ".join(f"`{json.dumps(value)}`" for value in kind.values)
        case types.CollectionType():
            return f"list of {_type(kind.item_type)}"
        case types.StructType():
            tag = [f"`{kind.tag_field}`: `{json.dumps(kind.tag)}`"] if kind.tag_field else []
            fields = [
                f"`{f.encode_name}{'?' * (not f.required)}`: {_type(f.type)}" for f in kind.fields
            ]
            return f"{{{'; '.join(tag + fields)}}}"
        case types.IntType(ge=int(least), le=int(most)) if most < 2**53:
            return f"integer from {least:,} to {most:,}"
    return _PLAIN[type(kind)]


if __name__ == "__main__":
    PAGE.write_text(page())
    api_reference.PAGE.write_text(api_reference.page())
