"""Keeps the manual in step with the method table."""

from pathlib import Path

from tools import reference
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol.events import EVENTS
from turnkeeper.protocol.params import Params

PAGE = (Path(__file__).parents[2] / "docs/protocol.md").read_text()


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run `python -m tools.reference`."


def test_the_page_names_every_event():
    assert [event for event in EVENTS if f"| `{event}` |" not in PAGE] == []


def test_only_the_methods_that_openclaw_leaves_open_take_unknown_params():
    configs = {name: method.decoder.type.__struct_config__ for name, method in METHODS.items()}
    left_open = {name for name, config in configs.items() if not config.forbid_unknown_fields}
    assert left_open == {"wake", "system-event"}


def test_the_params_of_an_ordered_method_name_its_session():
    ordered = {name: method.decoder.type for name, method in METHODS.items() if method.ordered}
    assert [name for name, params in ordered.items() if params.target is Params.target] == []
