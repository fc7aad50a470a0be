"""The built-in tool with which a model searches its session's past."""

from datetime import tzinfo
from functools import cache, partial

from turnkeeper.errors import ToolError
from turnkeeper.storage.interface import Storage
from turnkeeper.tools.function import FunctionTool
from turnkeeper.tools.tool import Arguments, Tool
from turnkeeper.transcript.recall import TOOL_NAME, Hit, answer


def history_tool(storage: Storage, key: str, zone: tzinfo | None) -> Tool:
    """A tool that reaches the past of `key` and nothing else. It dates its hits in `zone`."""
    # Every turn needs one, and reading a signature is slow.
    return _prototype().with_call(partial(_search, storage, key, zone))


@cache
def _prototype() -> Tool:
    def signature(query: str = "", around: str | int = "") -> None:
        """Search all earlier messages of this conversation by keywords. To read on around a hit, pass its #number as `around`."""  # noqa: E501

    return FunctionTool(signature, TOOL_NAME)


async def _search(
    storage: Storage, key: str, zone: tzinfo | None, arguments: Arguments, _: object
) -> str:
    query, around = arguments["query"], arguments["around"]
    if not query.strip() and not around:
        raise ToolError("Give a query, or a hit's number as `around`.")
    hits: list[Hit] = []
    if row := storage.row(key):
        # Some models fill in every parameter, so an `around` that names nothing is passed over.
        hits += await storage.search(key, row, "", str(around)) if around else ()
        hits = hits or [*await storage.search(key, row, query)]
    found = [hit for hit in hits if hit.role != "note"]  # No model is sent a staff note.
    return answer(found, zone) or "Nothing was found. Try other words."
