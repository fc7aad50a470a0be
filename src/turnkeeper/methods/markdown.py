"""The handler of `markdown.parse`."""

from typing import Annotated

import trio
from msgspec import Meta

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.markdown import tree_of
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params

MAX_CHARS = 200_000

_OPERATORS_THREAD = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("markdown", None)
_END_USERS_THREAD = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("markdown", None)


class Parse(Params, frozen=True):
    texts: Annotated[tuple[str, ...], Meta(max_length=10_000)]


async def markdown_parse(call: Call, params: Parse) -> Json:
    """Parse up to 200,000 characters of Markdown. Gives `{trees}`: a list of nodes for each text.

    A node is a string, or `[tag, attribute, children]`. The attribute is an address, a code block's
    language, a list's first number, a cell's alignment, or null. HTML stays text.
    """
    if sum(map(len, params.texts)) > MAX_CHARS:
        raise InvalidRequestError(f"At most {MAX_CHARS:,} characters are parsed at once.")
    # Parsing cannot take the threads that storage needs, nor end users the operators' one.
    thread = _END_USERS_THREAD if call.caller.grant.token else _OPERATORS_THREAD
    if not (limiter := thread.get()):
        thread.set(limiter := trio.CapacityLimiter(1))
    trees = await trio.to_thread.run_sync(list, map(tree_of, params.texts), limiter=limiter)
    return {"trees": trees}
