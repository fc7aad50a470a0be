"""Replies that wait for a channel adapter to confirm them, in SQL."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.runs.record import Origin, RunRecord
from turnkeeper.runs.work import Command
from turnkeeper.sessions.routing import Inbound
from turnkeeper.storage.sql.backlogs import Backlog
from turnkeeper.storage.sql.connection import Sql, Transact, for_each_row, storable, write
from turnkeeper.storage.steady_clock import SteadyClock
from turnkeeper.transcript.messages import Sender

KEPT_MS = 7 * 24 * 3600 * 1000

_BUSY = "Sorry, I am too busy to answer right now. Please try again in a moment."
_APOLOGIES = {
    "rate_limit": _BUSY,
    "overloaded": _BUSY,
    "busy": _BUSY,
    "timeout": "Sorry, that took too long. Please try again.",
    "overflow": "Sorry, that was too much for me to read at once. Please try a shorter message.",
    "filtered": "Sorry, I cannot answer that.",
    "output_limit": "Sorry, that was too much for me to do at once. Please ask for a part of it.",
}
_APOLOGY = "Sorry, something went wrong and I could not answer. Please try again."
_INCOMPLETE = "\n\n[This reply is incomplete.]"


class Delivery(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    """A finished reply, and where it goes."""

    id: str
    session_key: str
    run_id: str
    route: Inbound
    status: Literal["reply", "error"]
    text: str
    """Safe to show a customer. For an error it is an apology, and holds none of the cause."""
    error_kind: str | None = None
    stop_reason: str | None = None
    """As in `Reply`. The text of a reply that is not whole ends by saying so."""
    origin: Origin = "person"
    metadata: dict[str, Any] | None = None
    """That of the message which it answers."""
    sender: Sender | None = None
    """The colleague who wrote it, if no model did."""
    created_at: int


_DELIVERY = msgspec.json.Decoder(Delivery)


def apology(error_kind: str | None) -> str:
    """What a customer is told of an error."""
    return _APOLOGIES.get(error_kind or "", _APOLOGY)


def delivery_of(run: RunRecord) -> Delivery | None:
    """Only routed runs are delivered, and not silence or an abort.

    Nor is the failure of a heartbeat or a job. The scheduler tells a job's chat of that, once.
    """
    outcome, address = run.outcome, run.reply_to
    if not outcome or not address or outcome.answered_by:
        return None
    status = outcome.status
    if status != "reply" and (status != "error" or address.origin in ("heartbeat", "cron")):
        return None
    is_own_text = status == "reply" or isinstance(run.work, Command)
    is_whole = outcome.stop_reason not in ("length", "refused", "filtered")
    text = outcome.text if is_whole else outcome.text + _INCOMPLETE
    return Delivery(
        id=run.entry_id,
        session_key=run.session_key,
        run_id=run.run_id,
        route=address.route,
        status=status,
        text=text if is_own_text else apology(outcome.error_kind),
        error_kind=outcome.error_kind,
        stop_reason=outcome.stop_reason,
        origin=address.origin,
        metadata=address.metadata,
        sender=address.said_by,
        created_at=outcome.ended_at,
    )


def chat_of(channel: str, account: str | None, peer: str) -> int:
    """A hash of where a delivery goes. Chats that share one are merely kept in order together."""
    address = f"{channel.strip().lower()}\n{account or ''}\n{peer}"
    return zlib.crc32(address.encode(errors="surrogatepass"))


def add(sql: Sql, finished: Sequence[Delivery], floor_ms: int) -> None:
    """Call it in the transaction that saves the runs' outcomes."""
    for_each_row(
        sql,
        """INSERT INTO deliveries
        (entry_id, session_key, channel, account, chat, created_at, delivery)
        VALUES {} ON CONFLICT DO NOTHING""",
        [
            (
                delivery.id,
                delivery.session_key,
                delivery.route.channel.strip().lower(),
                delivery.route.account or "",
                chat_of(delivery.route.channel, delivery.route.account, delivery.route.peer),
                max(delivery.created_at, floor_ms),
                jsontext.encode(delivery),
            )
            for delivery in finished
        ],
    )


def forget_expired(sql: Sql, now_ms: int) -> None:
    sql.execute("DELETE FROM deliveries WHERE created_at < ?", (now_ms - KEPT_MS,))


class Outbox:
    """`Storage.deliveries`. A delivery is added by the commit of its run's outcome."""

    def __init__(self, transact: Transact, clock: SteadyClock) -> None:
        self._transact, self._clock = transact, clock

    def unconfirmed(self, channel: str | None, account: str | None) -> Backlog[Delivery]:
        """The deliveries of a channel and an account. `None` stands for any."""
        filters = (channel and storable(channel.strip().lower()), account and storable(account))
        return Backlog(
            table="deliveries",
            # The sum keeps a planner from choosing the index on `created_at`, which all rows pass.
            condition=f"""created_at + {KEPT_MS} >= ?
            AND channel = coalesce(?, channel) AND account = coalesce(?, account)""",
            values=lambda: (self._clock.now_ms(), *filters),
            columns="delivery",
            item_of=_DELIVERY.decode,
            ordered_by="chat",
            read_ahead=100,
        )

    async def confirm(self, delivery_id: str) -> bool:
        """Delete the delivery. Returns `False` if there is none with this id."""
        statement = "DELETE FROM deliveries WHERE entry_id = ?"
        return await write(self._transact, statement, storable(delivery_id)) > 0
