"""What the loss of a node's direct connection does to its lease, on a real server."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.storage.postgres.databases import ask
from turnkeeper.disk import Disk
from turnkeeper.storage.postgres import lease as leases
from turnkeeper.storage.postgres.direct import DirectConnection
from turnkeeper.storage.postgres.lease import Lease
from turnkeeper.storage.postgres.lifecycle import open_database
from turnkeeper.tasks import open_services

pytestmark = pytest.mark.postgres

END_DIRECT_SESSIONS = """SELECT pg_terminate_backend(pid, 5000) FROM pg_locks
WHERE locktype = 'advisory' AND mode = 'ShareLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class Node:
    """It renews its lease only when a test tells it to."""

    def __init__(self, url, database):
        self.url, self.database = url, database
        self.lapsed, self.saw_a_death = trio.Event(), trio.Event()
        self.lease = Lease(database, self.lapsed.set, self.saw_a_death.set)

    def stored(self, expression):
        statement = f"SELECT {expression} FROM nodes WHERE id = %s"
        return ask(self.url, statement, self.database.node_id)[0][0]

    async def take_lock(self, nursery):
        await self.lease.renew()
        nursery.start_soon(DirectConnection(self.database).listen, print)
        with trio.fail_after(30):
            while not self.stored("holds_lock"):  # noqa: ASYNC110
                await trio.sleep(0.01)


@pytest.fixture(params=["direct", "pooled"])
def nodes(request, database, pooler, monkeypatch):
    """A node that holds its lock, and one that watches it."""
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    url = database if request.param == "direct" else pooler(database)

    @asynccontextmanager
    async def open_nodes():
        async with (
            open_database(url, Disk(), direct_url=database) as first,
            open_database(url, Disk()) as second,
            open_services() as nursery,
        ):
            await (holder := Node(database, first)).take_lock(nursery)
            yield holder, Node(database, second), nursery

    return open_nodes


async def test_a_node_that_loses_its_lock_and_falls_silent_is_soon_given_up_and_learns_so(nodes):
    async with nodes() as (holder, watcher, nursery):
        full = holder.stored("expires_at")
        assert not await watcher.lease.renew(), "a frozen node still holds its lock"
        ask(holder.url, END_DIRECT_SESSIONS)
        nursery.start_soon(watcher.lease.keep)
        with trio.fail_after(30):
            await watcher.saw_a_death.wait()
        assert (full - holder.stored("expires_at")).total_seconds() == 6.5
        assert holder.stored("expires_at < now()")
        await holder.lease.renew()
        assert (holder.lapsed.is_set(), holder.stored("expires_at > now()")) == (True, True)


async def test_a_node_that_renews_without_its_lock_has_a_whole_lease(nodes):
    async with nodes() as (holder, watcher, _):
        ask(holder.url, END_DIRECT_SESSIONS)
        assert await watcher.lease.renew()
        await holder.lease.renew()
        assert (await watcher.lease.renew(), holder.stored("lapses")) == (False, 0)
