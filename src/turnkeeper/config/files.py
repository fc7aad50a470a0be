"""Reads config files: JSON5, with `$include`."""

import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path

from turnkeeper.config.tree import Node, build, merge
from turnkeeper.errors import ConfigError

MAX_FILE_BYTES = 4 * 1024 * 1024
_MAX_INCLUDE_DEPTH = 10


def absolute_path(
    path: str | os.PathLike[str], environ: Mapping[str, str], folder: Path = Path()
) -> Path:
    """`path` with `~` expanded, taken from `folder` if it is relative."""
    text = os.fspath(path)
    if text.partition("/")[0] == "~" and environ.get("HOME"):
        text = environ["HOME"] + text[1:]
    return Path(os.path.abspath(folder / os.path.expanduser(text)))


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            text = "" if too_large else file.read(MAX_FILE_BYTES)
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
    return text


def read_json5(path: Path) -> object:
    import pyjson5  # Slow to import, and many starts have no file to read.

    text = read_text(path)
    try:
        return pyjson5.decode(text)
    except pyjson5.Json5DecoderException as error:
        # The library's own error is left out, because it carries what was parsed so far.
        message = error.message or ""
    if message.startswith("No JSON data"):
        raise ConfigError(f"{path} is empty. A file with no settings holds {{}}.")
    raise ConfigError(f"{path}, {_locate(message, text)}: not valid JSON5: {_explain(message)}.")


def read_settings(path: Path, including: tuple[Path, ...] = ()) -> Node:
    """The tree of the file at `path`, with each `$include` replaced by what it names."""
    return _expand(build(read_json5(path), str(path)), (*including, path))


def _expand(node: Node, files: tuple[Path, ...]) -> Node:
    if isinstance(node.value, list):
        return node.holding([_expand(element, files) for element in node.elements])
    if not isinstance(node.value, dict):
        return node
    own = {key: _expand(member, files) for key, member in node.without("$include").members.items()}
    include = node["$include"]
    if not include.is_set:
        return node.holding(own)
    names = include.elements if isinstance(include.value, list) else [include]
    result = node.holding({})
    for name in names:
        result = merge(result, _include(name, files), operator.add)
    return merge(result.holding(result.members), node.holding(own), operator.add) if own else result


def _include(name: Node, files: tuple[Path, ...]) -> Node:
    if not isinstance(name.value, str) or not name.value.isprintable():
        raise name.error("expected the path of a file, or a list of them")
    path = Path(os.path.normpath(files[-1].parent / name.value))
    if path in files:
        raise name.error(f"{path} includes itself")
    if len(files) > _MAX_INCLUDE_DEPTH:
        raise name.error(f"includes are nested more than {_MAX_INCLUDE_DEPTH} deep")
    if not os.path.exists(path):
        raise name.error(f"{path} does not exist")
    return read_settings(path, files)


def _locate(message: str, text: str) -> str:
    near = re.search(r"near (\d+)", message)  # Counts characters, from 1.
    offset = max(int(near[1]) - 1, 0) if near else len(text)
    if message.startswith("Extra data"):  # This one points at the end of the value before it.
        offset = len(text) - len(text[offset + 1 :].lstrip())
    lines = text[:offset].split("\n")
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"


def _explain(message: str) -> str:
    if "nesting" in message:
        return "it is nested too deeply"
    if message.startswith("Extra data"):
        return "there is text after the end"
    if unclosed := re.match(r"Unclosed b'(\w+)'", message):
        kind = unclosed[1]
        return "this number is malformed" if "Numeric" in kind else f"this {kind} is not closed"
    if expected := re.match(r"Expected b'(comma|colon)'", message):
        return f"expected a {expected[1]}"
    return "unexpected character"
