"""Makes docs/api.md from the source: signatures as they are written, and docstrings.

A docstring is Markdown, with Google's sections (`Args:`, `Returns:`, `Raises:`). A field's
description is the string that follows it.
"""

import ast
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import dedent
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import turnkeeper
from turnkeeper import client, testing
from turnkeeper.client.waits import RemoteWaits
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.runtime.background.heartbeat import Heartbeats
from turnkeeper.runtime.background.maintenance.service import Maintenance
from turnkeeper.runtime.handles.customers import Customers
from turnkeeper.storage.files.writer import TranscriptWriter

PAGE = Path(__file__).parents[1] / "docs/api.md"

Function = ast.FunctionDef | ast.AsyncFunctionDef

_INTRODUCTION = """\
# API reference

<!-- Written by `python -m tools.reference` from the docstrings. Edit those, not this. -->

[The library](library.md) introduces these names. On trio and asyncio, await what is marked
`async`. In a plain `with` block the same methods block, and their classes are those of
`turnkeeper.blocking`.

Only a call's own errors are listed. Any call on a runtime can also raise `StorageError`, or
`UnavailableError` if it should be tried again later.
"""

_TOPICS = {
    "Opening": "open_runtime App open_gateway Gateway asgi_app connect lock_transcript",
    "Runtime, sessions and runs": "Runtime Session Run Reply Outcome Request Settings Sender",
    "Tools and waits": "tool subagent ToolContext Tool Waits Wait",
    "Channels": "Inbound Deliveries Delivery",
    "Listings and usage": "Query SessionInfo Row SearchResults SessionHit Past Summary "
    "UsageReport Spend Usage",
    "Messages": "Entry UserMessage AssistantMessage ToolResultMessage Text Image Document ToolCall",
    "Plugins": "Plugins ModelCall ModelCallResult ToolUse ToolUseResult RefuseCall "
    "CompactionRequest CompactionResult CancelCompaction",
    "Your own model": "Model ModelInfo ModelRequest Completion",
    "Errors": " ".join(name for name in turnkeeper.__all__ if name.endswith("Error")),
}
"""The names of `turnkeeper` itself, in the page's order."""

_MODULES = (turnkeeper.cron, turnkeeper.events, client, testing)

_HANDLES = {
    "runtime.cron": Cron,
    "client.waits": RemoteWaits,
    "TranscriptWriter": TranscriptWriter,
}
"""Classes that users hold and never import."""

_LENT = {
    turnkeeper.Runtime: (
        *(Heartbeats.wake, Maintenance.cleanup),
        *(Customers.link, Customers.unlink, Customers.holdings, Customers.export, Customers.erase),
    ),
    testing.Simulation: (testing.Simulation.cut_power, testing.Simulation.fill_disk),
}
"""Methods that a class has from another, by binding them to the instance or by inheritance."""

_INTERNAL = re.compile(
    r"""Plugins\.(?!on$|register_compaction_provider$|usage$).*
    | Tool\.(with_call|adapted|arguments_of|run|answer) | (Query|JobQuery|Request|Entry|Summary)\..*
    | Session\.(resubmit|find_message) | Simulation\.(at_step|disarm|strike)
    | (SimulatedDisk|InlineDisk)\..* | .*\.serve""",
    re.VERBOSE,
)
"""Methods that only Turnkeeper's own packages call."""


class Item(NamedTuple):
    """A class, a function or a method."""

    name: str
    thing: Any
    """The class or the function; for a method, its class."""
    node: Any
    """Its definition in the source."""
    members: tuple["Item", ...] = ()

    @property
    def doc(self) -> str:
        return ast.get_docstring(self.node) or ""

    @property
    def parameters(self) -> list[str]:
        """The names of what a caller passes to a function."""
        names = (each.arg for each in ast.walk(self.node.args) if isinstance(each, ast.arg))
        return [name for name in names if name not in ("self", "cls")]

    @property
    def is_property(self) -> bool:
        return any("property" in ast.unparse(each) for each in self.node.decorator_list)


def topics() -> dict[str, list[Item]]:
    """All that the page describes, by heading."""
    found = {
        title: [_item(name, getattr(turnkeeper, name)) for name in names.split()]
        for title, names in _TOPICS.items()
    }
    for module in _MODULES:
        prefix, things = module.__name__.rpartition(".")[2], vars(module)
        found[f"`{module.__name__}`"] = [
            _item(f"{prefix}.{name}", things[name])
            for name in module.__all__
            if callable(things[name]) and things[name] is not client.connect
        ]
    others = [_item(name, kind) for name, kind in _HANDLES.items()]
    known = [*others, *(item for items in found.values() for item in items)]
    return found | {"Other handles, options and results": [*others, *_types_named_by(known)]}


def page() -> str:
    contents, parts = ["| Topic | Names |", "|---|---|"], []
    headings = Counter[str]()

    def add(level: int, title: str, *text: str) -> str:
        """Add a section, and return a link to it. GitHub numbers anchors that would be equal."""
        parts.extend([f"{'#' * level} {title}", *text])
        anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        earlier, headings[anchor] = headings[anchor], headings[anchor] + 1
        return f"[{title}](#{anchor}{f'-{earlier}' if earlier else ''})"

    for title, items in topics().items():
        topic, links = add(2, title), []
        for item in items:
            links.append(add(3, f"`{item.name}`", *_described(item)))
            for method in item.members:
                if not method.is_property:
                    add(4, f"`{method.name}`", *_described(method))
        contents.append(f"| {topic} | {', '.join(links)} |")
    return "\n\n".join([_INTRODUCTION.strip(), "\n".join(contents), *parts]) + "\n"


# Reading the source


def _item(name: str, thing: Any) -> Item:
    thing = inspect.unwrap(thing)
    node = _node(thing)
    if not isinstance(node, ast.ClassDef):
        return Item(name, thing, node)
    methods = [(thing, each) for each in node.body if isinstance(each, Function)]
    methods += [(method, _node(method)) for method in _LENT.get(thing, ())]
    members = (
        Item(f"{name}.{method.name}", owner, method)
        for owner, method in methods
        if method.name[0] != "_"
        and not _INTERNAL.fullmatch(f"{thing.__name__}.{method.name}")
        and not any(ast.unparse(each) == "overload" for each in method.decorator_list)
    )
    return Item(name, thing, node, tuple(members))


def _node(thing: Any) -> Any:
    """The last definition, as any before it are overloads."""
    node: Any = _tree(sys.modules[thing.__module__])
    for name in thing.__qualname__.split("."):
        node = [each for each in node.body if getattr(each, "name", None) == name][-1]
    return node


@cache
def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(Path(module.__file__ or "").read_text())


def _types_named_by(items: list[Item]) -> list[Item]:
    """The other data classes that the functions return, or take as `**options`."""
    known, found = {item.thing for item in items}, {}
    for item in (each for top in items for each in (top, *top.members)):
        if isinstance(item.node, Function):
            written = (item.node.returns, item.node.args.kwarg)
            for name in re.findall(r"\w+", " ".join(ast.unparse(each) for each in written if each)):
                kind = getattr(sys.modules[item.thing.__module__], name, None)
                if _is_our_class(kind) and kind not in known and any(_fields(kind)):
                    found[kind] = _item(name, kind)._replace(members=())
    return sorted((item for item in found.values() if item.name != "Opening"), key=lambda i: i.name)


def _is_our_class(thing: object) -> bool:
    return inspect.isclass(thing) and thing.__module__.startswith("turnkeeper.")


def _fields(kind: type) -> Iterator[tuple[ast.AnnAssign, str]]:
    """Each field, inherited ones first, with its description."""
    node = _node(kind)
    for base in node.bases:
        parent = getattr(sys.modules[kind.__module__], ast.unparse(base), None)
        if _is_our_class(parent) and not issubclass(kind, Exception):
            yield from _fields(parent)
    for field, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(field, ast.AnnAssign) and ast.unparse(field.target)[0] != "_":
            is_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            yield field, " ".join(after.value.value.split()) if is_text else ""


# Writing Markdown


def _described(item: Item) -> Iterator[str]:
    node, owner = item.node, item.thing
    if isinstance(node, Function):
        yield _signature(node, node.name, owner)
    elif "\nArgs:" in item.doc:
        yield _signature(_node(owner.__init__), node.name, owner)
    yield from _markdown(item.doc)
    if isinstance(node, ast.ClassDef):
        if issubclass(owner, Exception):
            yield f"It is a subclass of `{owner.__base__.__name__}`."
        lines = [_field_line(field, text, owner) for field, text in _fields(owner)]
        lines += [_property_line(member) for member in item.members if member.is_property]
        yield from ["\n".join(lines)] * bool(lines)


def _signature(function: Function, name: str, owner: Any) -> str:
    start = "async " * isinstance(function, ast.AsyncFunctionDef)
    end = "" if function.name == "__init__" else f" -> {_written(function.returns, owner)}"
    if "contextmanager" in " ".join(map(ast.unparse, function.decorator_list)):
        start, end = f"{start}with ", re.sub(r" -> \w+\[(.*)\]", r" as \1", end)
    taken = re.sub(r"^(self|cls)(, |$)", "", _written(function.args, owner))
    taken = re.sub(r"(?<=[\w\]'])=(?=\S)", " = ", taken)
    if len(line := f"{start}{name}({taken}){end}") > 100:
        each = re.split(r", (?=\*|/|\w+: )", taken)
        line = "\n".join([f"{start}{name}(", *(f"    {part}," for part in each), f"){end}"])
    return f"```python\n{line}\n```"


def _field_line(field: ast.AnnAssign, text: str, owner: type) -> str:
    default = field.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        given = {each.arg: each.value for each in default.keywords}
        factory = given.get("default_factory")
        default = ast.Call(factory, [], []) if factory else given.get("default")
    written = f"{ast.unparse(field.target)}: {_written(field.annotation, owner)}"
    written += f" = {_written(default, owner)}" if default else ""
    return f"- `{written}`{f': {text}' if text else ''}"


def _property_line(member: Item) -> str:
    kind = _written(member.node.returns, member.thing)
    return f"- `{member.node.name}: {kind}`: {' '.join(member.doc.split())}"


def _written(node: ast.AST, owner: Any) -> str:
    """The source of a type or a value, with what a reader could not look up spelled out."""
    names = vars(sys.modules[owner.__module__])

    def spelled(match: re.Match[str]) -> str:
        value = names.get(match[0])
        if get_origin(value) is Annotated:
            return get_args(value)[0].__name__
        is_plain = get_origin(value) is Literal or isinstance(value, int | float)
        return repr(value).removeprefix("typing.") if is_plain else match[0]

    text = re.sub(r"'([A-Z][^']*)'", r"\1", ast.unparse(node))  # Forward references.
    return re.sub(r"\b[A-Z]\w+", spelled, text).replace("builtins.", "")


def _markdown(doc: str) -> Iterator[str]:
    for paragraph in doc.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Returns:", "Yields:"):
            yield f"**{heading}** {' '.join(body.split())}"
        elif heading in ("Args:", "Attributes:", "Raises:"):
            entries = (" ".join(each.split()) for each in re.split(r"\n(?=\S)", dedent(body)))
            lines = (re.sub(r"^(.*?): ", r"- `\1`: ", entry) for entry in entries)
            yield "\n".join([f"**{heading}**", "", *lines])
        else:
            yield paragraph
