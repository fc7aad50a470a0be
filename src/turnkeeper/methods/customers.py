"""The handlers of `customers.*`: all that is held under a key, a pattern or a person's id."""

import secrets

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Name, Params
from turnkeeper.protocol.params.chat import Route
from turnkeeper.runtime.handles.customers import AllErased
from turnkeeper.runtime.handles.export import Format, Held

MAX_OPEN_EXPORTS = 8


class What(Params, frozen=True):
    what: Name


class ExportPage(Params, frozen=True):
    what: Name
    format: Format = "json"
    cursor: Name | None = None


class Chats(Params, frozen=True):
    chats: list[Route]


class Link(Chats, frozen=True):
    person: Name


async def customers_find(call: Call, params: What) -> Held:
    """Gives the `{person, sessions, chats, tokens}` of a key, a pattern or a person."""
    return await call.runtime.holdings(params.what)


async def customers_export(call: Call, params: ExportPage) -> Json:
    """Gives a page of a document of all that is held: `{text, cursor?}`.

    Call it again on the same gateway with each `cursor`, and join the texts.
    """
    exports = call.hub.exports
    if params.cursor is None:
        export = await call.runtime._customers._open_export(params.what, params.format)
    elif params.cursor in exports:
        export = exports.pop(params.cursor)
    else:
        raise InvalidRequestError("That cursor has been used, or has expired. Export again.")
    text = await export.next_page()
    if export.is_done:
        return {"text": text}
    exports[cursor := secrets.token_hex(8)] = export
    if len(exports) > MAX_OPEN_EXPORTS:
        del exports[next(iter(exports))]
    return {"text": text, "cursor": cursor}


async def customers_erase(call: Call, params: What) -> AllErased:
    """Erase all that is held, for good.

    Gives `{sessions, removedFiles, revokedTokens, unlinkedChats, forks, unattributed}`.
    """
    erased = await call.runtime.erase(params.what)
    call.hub.exports.clear()
    await call.hub.disconnect_lapsed_tokens()
    return erased


async def customers_link(call: Call, params: Link) -> Json:
    """Have a person's direct chats share one session. Gives its `{key}`."""
    chats = [chat.inbound() for chat in params.chats]
    await call.runtime.link(params.person, *chats)
    return {"ok": True, "key": call.session(chats[0]).key}


async def customers_unlink(call: Call, params: Chats) -> Json:
    """Give each chat its own session again. Gives `{unlinked}`, a count."""
    count = await call.runtime.unlink(*(chat.inbound() for chat in params.chats))
    return {"ok": True, "unlinked": count}
