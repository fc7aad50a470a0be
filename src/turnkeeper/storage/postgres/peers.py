"""Notices and mail from the other nodes, and for them. Neither goes to a node that it is not for.

- A notice says that a session has news. Nothing depends on one arriving: a poll finds every session
  that has work and no living owner, or whose runs have changed.
- A poll reads all the cluster's unfinished runs, so a node with N peers makes only every Nth. It
  makes one each second while a lease has lately run out, or a notice may have been lost.
- Mail carries events. It may be lost, and nothing durable relies on it. A notification holds under
  8,000 bytes, so mail goes through a table, and an empty notification says that there is some.
- A node that cannot `LISTEN`, as behind a pooler, subscribes to the topic `_NOTICES`. It is then
  sent its notices as mail too, and polls for its mail.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple, Protocol

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.ownership import Correspondent, Letter
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.direct import CHANNEL, NODE_CHANNEL_PREFIX, DirectConnection
from turnkeeper.storage.postgres.lease import IS_ALIVE, Lease
from turnkeeper.storage.postgres.subscriptions import StoredSubscriptions, hash_of
from turnkeeper.storage.sql.connection import Sql, for_each_row

logger = logging.getLogger(__name__)

POLL_SECONDS = 1
READ_PAUSE_SECONDS = 0.025
"""After reading mail, so that a busy node reads it in batches."""
MAIL_POLL_SECONDS = 0.05
IDLE_MAIL_POLL_SECONDS = 0.2
"""Without `LISTEN`: while mail is expected, and once there has been none for `_IDLE_SECONDS`."""

News = Literal["unowned", "for owner", "for watchers", "joined", "left"]

_IDLE_SECONDS = 10
_POLLS_IN_DOUBT = 5
_NOTICES = "notices"

_AT_WORK = f"""SELECT session_key, {IS_ALIVE}, runs_version FROM sessions
WHERE session_key IN (SELECT session_key FROM runs WHERE expires_at IS NULL)
AND (owner = ? OR NOT {IS_ALIVE})
AND (? OR EXISTS (
    SELECT FROM nodes WHERE expires_at BETWEEN now() - interval '30 seconds' AND now()
))"""
_OURS = "SELECT session_key, runs_version FROM sessions WHERE owner = ?"
_EACH_NOTICE = "unnest(?::text[], ?::text[]) AS notices (reader, notice)"
_NOTIFY = f"""SELECT pg_notify(
    CASE reader WHEN '' THEN {CHANNEL} ELSE '{NODE_CHANNEL_PREFIX}' || reader END, notice
) FROM {_EACH_NOTICE}"""
_MAIL_NOTICES = f"""INSERT INTO peer_mail (reader, notice)
SELECT node, notice FROM {_EACH_NOTICE}, peer_subscriptions
WHERE topic = {hash_of(_NOTICES)} AND reader IN ('', node) AND node <> ?"""
_SEND = f"""INSERT INTO peer_mail (reader, message) VALUES {{}} RETURNING
pg_notify('{NODE_CHANNEL_PREFIX}' || reader, ''), set_config('synchronous_commit', 'off', true)"""
_TAKE = "DELETE FROM peer_mail WHERE reader = ? RETURNING sent_at, notice, message"


class Notice(NamedTuple):
    news: News
    key: str = ""
    reader: str = ""
    """The id of the node that it is for. By default it is for all."""


class PeerListener(Protocol):
    def notified(self, key: str, news: str) -> None: ...

    def polled(self, unowned: list[str], own: dict[str, int]) -> None: ...


class Peers:
    def __init__(self, database: Database, lease: Lease) -> None:
        self._id, self._database, self._lease = database.node_id, database, lease
        self._direct = DirectConnection(database)
        self.subscriptions = StoredSubscriptions(database)
        self._correspondent: Correspondent | None = None
        self._has_mail, self._look_now = trio.Event(), trio.Event()
        self._expects_mail_until = -math.inf
        self._idle_polls_due = 0
        self._polls_skipped = 0
        self._polls_owed = _POLLS_IN_DOUBT
        """So many of the next polls are made, however many peers there are."""

    async def join(self) -> None:
        """Take a lease, and tell the others. They keep events for this node once they know."""
        self._ask_for_notices_if_deaf()
        await self.subscriptions.store()
        await self._lease.renew()
        if await self._database.run(partial(announce, self._id, [Notice("joined")])):
            await trio.sleep(IDLE_MAIL_POLL_SECONDS + MAIL_POLL_SECONDS)

    async def depart(self) -> None:
        """Hand over every session at once. If this fails, the lease runs out."""

        def resign(sql: Sql) -> None:
            self._lease.resign(sql)
            self.subscriptions.resign(sql)
            announce(self._id, [Notice("left")], sql)

        if self._lease.trouble:
            return
        with suppress(TurnkeeperError):
            if self._correspondent:
                await self._correspondent.send_last()
            await self._database.run(resign, urgent=True)

    async def at_work(self, *, surely: bool = True) -> tuple[list[str], dict[str, int]]:
        """The sessions that have work and no owner; and ours, with the version of their runs.

        Unless `surely`, it finds none if no lease has lately run out.
        """
        found = await self._database.run(
            lambda sql: sql.execute(_AT_WORK, (self._id, surely)).fetchall(), urgent=True
        )
        unowned = [key for key, is_owned, _ in found if not is_owned]
        return unowned, {key: runs_version for key, is_owned, runs_version in found if is_owned}

    def poll_now(self) -> None:
        """Look for sessions to take over, without waiting for the next poll."""
        self._look_now.set()

    def lapsed(self) -> None:
        """This node was out of touch. The next poll tells of its sessions without work too."""
        self._idle_polls_due += 1
        self._polls_owed = _POLLS_IN_DOUBT
        self.subscriptions.store_again()

    def watch(self, key: str, since: float) -> None:
        """Get the events of a session that another node works on, for some seconds more."""
        self.subscriptions.renew(key, since)
        self._expects_mail_until = since + _IDLE_SECONDS

    async def send(self, letters: Sequence[Letter]) -> None:
        copies = [(reader, letter.message) for letter in letters for reader in letter.readers]
        await self._database.run(lambda sql: for_each_row(sql, _SEND, copies), urgent=True)

    async def serve(self, listener: PeerListener, correspondent: Correspondent) -> None:
        self._correspondent = correspondent
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_for_ever, partial(self._listen, listener))
            nursery.start_soon(_for_ever, partial(self._poll, listener))
            nursery.start_soon(_for_ever, partial(self._read_mail, listener, correspondent))
            nursery.start_soon(_for_ever, self.subscriptions.store_and_wait)
            nursery.start_soon(_for_ever, correspondent.send_and_wait)

    async def _poll(self, listener: PeerListener) -> None:
        self._look_now = trio.Event()
        is_due = self._polls_owed > 0 or self._polls_skipped + 1 >= self._lease.peers
        unowned, own = await self.at_work(surely=is_due)
        self._polls_skipped = 0 if is_due else self._polls_skipped + 1
        self._polls_owed = max(self._polls_owed - is_due, 1 if unowned else 0)
        if due := self._idle_polls_due:
            own |= await self._database.run(lambda sql: sql.execute(_OURS, (self._id,)).fetchall())
            self._idle_polls_due -= due
        listener.polled(unowned, own)
        if self._lease.peers or not self._direct.can_listen:
            self._has_mail.set()
        with trio.move_on_after(POLL_SECONDS):
            await self._look_now.wait()

    async def _listen(self, listener: PeerListener) -> None:
        await self._direct.listen(partial(self._hear, listener=listener))
        self._polls_owed = _POLLS_IN_DOUBT
        await trio.sleep(POLL_SECONDS)

    def _hear(self, text: str, listener: PeerListener) -> None:
        node, news, key = [*text.split("\t", 2), "", ""][:3]
        if node == self._id:
            return
        if key:
            listener.notified(key, news)
        elif news == "joined":
            self._lease.peers += 1
        elif news == "left":
            self._lease.peers = max(self._lease.peers - 1, 0)
            self._look_now.set()
        else:
            self._has_mail.set()

    async def _read_mail(self, listener: PeerListener, correspondent: Correspondent) -> None:
        self._ask_for_notices_if_deaf()
        with trio.move_on_after(self._seconds_to_mail_poll()):
            await self._has_mail.wait()
        self._has_mail = trio.Event()
        mail = await self._database.run(lambda sql: sql.execute(_TAKE, (self._id,)).fetchall())
        if not mail:
            return
        self._expects_mail_until = trio.current_time() + _IDLE_SECONDS
        mail.sort(key=itemgetter(0))
        for _, notice, _ in mail:
            if notice:
                self._hear(notice, listener)
        await correspondent.receive([message for _, _, message in mail if message])
        if self._direct.can_listen:
            await trio.sleep(READ_PAUSE_SECONDS)

    def _seconds_to_mail_poll(self) -> float:
        if self._direct.can_listen:
            return math.inf
        is_expected = trio.current_time() < self._expects_mail_until
        return MAIL_POLL_SECONDS if is_expected else IDLE_MAIL_POLL_SECONDS

    def _ask_for_notices_if_deaf(self) -> None:
        if not self._direct.can_listen:
            self.subscriptions.renew(_NOTICES, trio.current_time())


def announce(node: str, notices: Sequence[Notice], sql: Sql) -> int:
    """Send `node`'s notices, as its transaction commits. Returns how many went as mail."""
    readers = [notice.reader for notice in notices]
    texts = [f"{node}\t{notice.news}\t{notice.key}" for notice in notices]
    sql.execute(_NOTIFY, (readers, texts))
    return sql.execute(_MAIL_NOTICES, (readers, texts, node)).rowcount


async def _for_ever(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except TurnkeeperError:  # The lease says so in the log.
            await trio.sleep(POLL_SECONDS)
        except Exception:  # An error that left this task would stop the runtime.
            logger.exception("Could not exchange news with the other nodes")
            await trio.sleep(POLL_SECONDS)
