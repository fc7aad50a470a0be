"""Keeps docs/protocol.md in step with the table. A failure prints the row that the page needs."""

import re
from pathlib import Path

import msgspec

from turnkeeper.gateway.hub import EVENTS
from turnkeeper.methods.table import METHODS

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()


def row_of(name):
    method = METHODS[name]
    fields = msgspec.structs.fields(method.decoder.type)
    params = " ".join(field.encode_name + ("" if field.required else "?") for field in fields)
    return f"| `{name}` | {method.scope.removeprefix('operator.')} | {params and f'`{params}` '}|"


def test_the_reference_has_each_methods_scope_and_params_and_no_other_method():
    rows = re.findall(r"^\| `[\w.-]+` \| (?:read|write|admin) \|[^|]*\|", PAGE, re.MULTILINE)
    assert rows == list(map(row_of, METHODS))


def test_the_page_names_every_event():
    assert [event for event in EVENTS if f"| `{event}` |" not in PAGE] == []


def test_only_the_methods_that_openclaw_leaves_open_take_unknown_params():
    configs = {name: method.decoder.type.__struct_config__ for name, method in METHODS.items()}
    left_open = {name for name, config in configs.items() if not config.forbid_unknown_fields}
    assert left_open == {"wake", "system-event"}
