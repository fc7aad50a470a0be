"""Settings as they were written. Each value remembers its file and path through every merge."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from turnkeeper.errors import ConfigError


class Node(msgspec.Struct, frozen=True):
    """A scalar, or a dict or list of nodes. `None` stands for a key that is not set."""

    value: Any
    source: str
    path: str = ""

    def __repr__(self) -> str:  # It may hold a credential.
        return f"<Node {self.place}>"

    def __getitem__(self, key: str) -> "Node":
        return self.members.get(key) or Node(None, self.source, _join(self.path, key))

    def at(self, *keys: str) -> "Node":
        """The setting at this path, unset if something on the way there is no object."""
        node = self
        for key in keys:
            node = node[key] if isinstance(node.value, dict) else node.holding(None)
        return node

    @property
    def is_set(self) -> bool:
        return self.value is not None

    @property
    def members(self) -> dict[str, "Node"]:
        if self.is_set and not isinstance(self.value, dict):
            raise self.error("expected an object")
        return self.value or {}

    @property
    def elements(self) -> list["Node"]:
        if self.is_set and not isinstance(self.value, list):
            raise self.error("expected a list")
        return self.value or []

    @property
    def place(self) -> str:
        return f"{self.source}: {self.path}" if self.path else self.source

    def error(self, problem: str) -> ConfigError:
        """`problem` must not quote the value: any value may be a misplaced credential."""
        return ConfigError(f"{self.place}: {problem}.")

    def holding(self, value: Any) -> "Node":
        return Node(value, self.source, self.path)

    def updated(self, **members: "Node") -> "Node":
        return self.holding(self.members | members)

    def without(self, *keys: str) -> "Node":
        return self.holding({key: node for key, node in self.members.items() if key not in keys})


def build(value: object, source: str, path: str = "") -> Node:
    """The tree of a parsed file, or of settings given in code."""
    if isinstance(value, Mapping):
        value = {
            str(key): build(member, source, _join(path, str(key))) for key, member in value.items()
        }
    elif isinstance(value, list | tuple):
        value = [build(item, source, f"{path}[{index}]") for index, item in enumerate(value)]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    return Node(value, source, path)


def _match_by_id(below: list[Node], above: list[Node]) -> list[Node]:
    """Agents and models are matched by `id`. Any other list is replaced."""
    if not above or not all(map(_id, below + above)):
        return above
    merged = list(below)
    unmatched = {_id(node): index for index, node in enumerate(below)}
    for node in above:
        index = unmatched.pop(_id(node), None)
        if index is None:
            merged.append(node)
        else:
            merged[index] = merge(below[index], node)
    return merged


def merge(
    below: Node,
    above: Node,
    combine_lists: Callable[[list[Node], list[Node]], list[Node]] = _match_by_id,
) -> Node:
    """Lay `above` over `below`, key by key. A `null` takes away the key below it."""
    if isinstance(below.value, list) and isinstance(above.value, list):
        return above.holding(combine_lists(below.value, above.value))
    if not (isinstance(below.value, dict) and isinstance(above.value, dict)):
        return above
    members = dict(below.members)
    for key, node in above.members.items():
        if key not in members:
            members[key] = node
        elif not node.is_set:
            del members[key]
        elif key == "model" and isinstance(node.value, dict):
            members[key] = merge(as_model_choice(members[key]), node, combine_lists)
        else:
            members[key] = merge(members[key], node, combine_lists)
    return above.holding(members)


def as_model_choice(node: Node) -> Node:
    """`model: "a/b"` is short for `model: {primary: "a/b"}`."""
    return node.holding({"primary": node}) if isinstance(node.value, str) else node


def _id(node: Node) -> str | None:
    identifier = node["id"].value if isinstance(node.value, dict) else None
    return identifier.lower() if isinstance(identifier, str) else None


def _join(path: str, key: str) -> str:
    if not re.fullmatch(r"[\w$-]+", key):
        return f"{path}[{key!r}]"
    return f"{path}.{key}" if path else key
