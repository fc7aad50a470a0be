"""Reading parameters' descriptions from a docstring in Google's, NumPy's or Sphinx's style."""

import re
import textwrap
from collections.abc import Collection
from functools import partial

from turnkeeper.patterns import lazy_pattern

_TITLES = "(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Attributes)"
_INDENTED = r"(?:\n+[ \t]+.*)"
_GOOGLE = lazy_pattern(rf"^{_TITLES}:[ \t]*({_INDENTED}+)", re.MULTILINE)
_GOOGLE_ENTRY = lazy_pattern(rf"^(\w+) *(?:\(.*?\))? *:(.*{_INDENTED}*)", re.MULTILINE)
_NUMPY = lazy_pattern(rf"^{_TITLES}\n-+\n((?:(?!.+\n-{{3,}}$).*\n?)*)", re.MULTILINE)
_NUMPY_ENTRY = lazy_pattern(rf"^(\w+)(?: *:.*)?({_INDENTED}+)", re.MULTILINE)
_SPHINX_ENTRY = lazy_pattern(rf"^:(?:param|arg) (?:[^:\n]* )?(\w+):(.*{_INDENTED}*)", re.MULTILINE)
_SPHINX_TYPE = lazy_pattern(r"^:type \w+:.*", re.MULTILINE)


def split_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The docstring without what it says of the parameters `names`, and that by name."""
    described: dict[str, str] = {}

    def take_entry(entry: re.Match[str]) -> str:
        if entry[1] not in names:
            return entry[0]
        described[entry[1]] = " ".join(entry[2].split())
        return ""

    def take_section(entries: re.Pattern[str], section: re.Match[str]) -> str:
        return entries.sub(take_entry, textwrap.dedent(section[1]))

    rest = _GOOGLE.sub(partial(take_section, _GOOGLE_ENTRY), docstring)
    rest = _NUMPY.sub(partial(take_section, _NUMPY_ENTRY), rest)
    rest = _SPHINX_TYPE.sub("", _SPHINX_ENTRY.sub(take_entry, rest))
    if not described:
        return docstring, {}
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), described
