"""Values that the config points to: `${VAR}`, `.env`, the `env` block and secret references."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from turnkeeper.config.files import absolute_path, read_json5, read_text
from turnkeeper.config.tree import Node
from turnkeeper.errors import ConfigError

_NAME = r"[A-Z_][A-Z0-9_]*"
_VARIABLE = re.compile(rf"\$(\$?)\{{({_NAME})\}}")
_SHORT_REFERENCE = re.compile(rf"(?:\$|secretref-env:)({_NAME})")


class UnresolvedError(ConfigError):
    """The config is sound, but something that it points to cannot be had."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(str(node.error(problem)))


def combine_environment(
    process: Mapping[str, str], dotenv_path: Path, block: Node
) -> dict[str, str]:
    """The process's variables, over the `.env` file's, over the block's. Blank means unset."""
    environ = _read_dotenv(dotenv_path) | _filled(process)
    declared = {}
    for name, node in (block["vars"].members | block.without("vars", "shellEnv").members).items():
        if node.is_set and not isinstance(node.value, str):
            raise node.error("expected text in quotes")
        try:
            declared[name] = substitute(node, environ) if node.is_set else ""
        except UnresolvedError:
            continue  # It stays unset, which is reported where it is needed.
    return _filled(declared) | environ


def substitute(node: Node, environ: Mapping[str, str]) -> str:
    """The node's text, with `${VAR}` replaced and `$${VAR}` read as a literal `${VAR}`."""
    return _VARIABLE.sub(
        lambda match: match[0][1:] if match[1] else _look_up(match[2], node, environ),
        str(node.value),
    )


class Secrets:
    """Resolves a credential that is written out, or referred to as `{source, provider, id}`."""

    def __init__(self, section: Node, environ: Mapping[str, str], folder: Path) -> None:
        self._section = section
        self._environ = environ
        self._folder = folder

    def resolve(self, node: Node) -> str:
        if isinstance(node.value, dict):
            return self._follow(node).strip()
        if not isinstance(node.value, str):
            raise node.error("expected text in quotes, or a secret reference")
        if short := _SHORT_REFERENCE.fullmatch(node.value):
            return _look_up(short[1], node, self._environ).strip()
        return substitute(node, self._environ).strip()

    def _follow(self, reference: Node) -> str:
        source, identifier = self._text(reference["source"]), self._text(reference["id"])
        if source == "exec":
            raise UnresolvedError(reference, 'commands are not run; use source "env" or "file"')
        if source not in ("env", "file"):
            raise reference["source"].error('expected "env" or "file"')
        name = reference["provider"]
        if not name.is_set:
            name = self._section["defaults"][source]
        provider = self._section["providers"][self._text(name) if name.is_set else "default"]
        if source == "file":
            return self._from_file(reference, provider, identifier)
        if not re.fullmatch(_NAME, identifier):
            raise reference["id"].error("expected the name of a variable, in capitals")
        allowlist = provider["allowlist"]
        if allowlist.is_set and identifier not in map(self._text, allowlist.elements):
            raise UnresolvedError(reference, f"{identifier} is not in {allowlist.path}")
        return _look_up(identifier, reference, self._environ)

    def _from_file(self, reference: Node, provider: Node, pointer: str) -> str:
        if not provider["path"].is_set:
            raise UnresolvedError(reference, f"{provider['path'].path} is not set")
        path = absolute_path(self._text(provider["path"]), self._environ, self._folder)
        try:
            single = provider["mode"].value == "singleValue"
            value = read_text(path) if single else _point(read_json5(path), pointer)
        except ConfigError as error:
            raise UnresolvedError(reference, str(error).rstrip(".")) from None
        if not isinstance(value, str) or not value.strip():
            raise UnresolvedError(reference, f"{path} has no text under this reference's id")
        return value

    def _text(self, node: Node) -> str:
        if not isinstance(node.value, str) or not node.value.isprintable():
            raise node.error("expected text")
        return substitute(node, self._environ)


def _point(document: Any, pointer: str) -> object:
    """What a JSON pointer (RFC 6901) names, or `None`."""
    root, *steps = pointer.split("/")
    for step in steps:
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        if not isinstance(document, dict):
            return None
        document = document.get(step.replace("~1", "/").replace("~0", "~"))
    return None if root else document


def _look_up(name: str, node: Node, environ: Mapping[str, str]) -> str:
    if not environ.get(name):
        raise UnresolvedError(node, f"the environment variable {name} is not set")
    return environ[name]


def _read_dotenv(path: Path) -> dict[str, str]:
    if not os.path.isfile(path):  # A folder of this name is somebody's virtual environment.
        return {}
    from dotenv import dotenv_values  # Most starts have no such file.

    return _filled(dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False))


def _filled(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value and value.strip()}
