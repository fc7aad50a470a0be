import socket
import time
import traceback
from contextlib import nullcontext

import pytest
import trio

import turnkeeper
from tests.storage.postgres.databases import ask, new_database
from turnkeeper import ConfigError, StorageError, UnavailableError
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.errors import WritesRefusedError
from turnkeeper.storage.postgres import vacuum
from turnkeeper.storage.postgres.lease import Lease
from turnkeeper.storage.postgres.lifecycle import open_database
from turnkeeper.storage.steady_clock import SteadyClock
from turnkeeper.testing import ScriptedModel

SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("postgresql://me:{secret}@127.0.0.1:{port}/db", UnavailableError),
        ("postgresql://127.0.0.1:{port}/db?password={secret}", UnavailableError),
        ("host=127.0.0.1 port={port} password={secret}", UnavailableError),
        ("postgresql://me:a@{secret}@127.0.0.1:{port}/db", ConfigError),
        ("postgresql://127.0.0.1:{port}/{secret}@127.0.0.1/db", ConfigError),
        ("postgresql://127.0.0.1:{secret}/x", ConfigError),
        ("postgresql://me:%{secret}@127.0.0.1:{port}/db", ConfigError),
        ("mysql://me:{secret}@127.0.0.1:{port}/db", ConfigError),
    ],
)
async def test_no_error_holds_the_password(tmp_path, url, kind):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = url.format(secret=SECRET, port=deaf.getsockname()[1])
        with pytest.raises(kind) as raised:
            async with turnkeeper.open_runtime(tmp_path, database=url):
                pass
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.postgres
async def test_nodes_that_start_together_make_the_tables_once(database_server, tmp_path):
    async def start(name):
        async with turnkeeper.open_runtime(tmp_path / name, database=url, models=[ScriptedModel()]):
            pass

    with new_database(database_server) as url:
        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(start, name)
        assert ask(url, "SELECT version FROM turnkeeper_versions") == [(1,), (2,)]
        ask(url, "INSERT INTO turnkeeper_versions VALUES (3)")
        with pytest.raises(StorageError, match="newer Turnkeeper"):
            await start("e")


@pytest.mark.postgres
async def test_a_database_that_cannot_hold_every_key_is_refused(database_server):
    latin = "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"
    with new_database(database_server, latin) as url, pytest.raises(StorageError, match="UTF8"):
        async with open_database(url, Disk()):
            pass


@pytest.mark.postgres
async def test_commits_wait_for_the_disk_whatever_the_server_prefers(database):
    url = f"{database}?options=-csynchronous_commit%3Doff"
    async with open_database(url, Disk()) as pool:
        shown = await pool.run(lambda sql: sql.execute("SHOW synchronous_commit").fetchone())
    assert shown == ("on",)


@pytest.mark.postgres
async def test_a_connection_that_died_while_idle_fails_nobody(database):
    async with open_database(database, Disk()) as pool:
        (pid,) = await pool.run(lambda sql: sql.execute("SELECT pg_backend_pid()").fetchone())
        ask(database, "SELECT pg_terminate_backend(%s, 5000)", pid)
        assert await pool.transact(lambda sql: sql.execute("SELECT 1").fetchone()) == (1,)


@pytest.mark.postgres
async def test_a_statement_that_gets_no_answer_is_cut_and_not_repeated(database):
    async def cut():
        while True:
            await trio.sleep(0.01)
            pool.cut_silent_connections(0.1)

    async with open_database(database, Disk()) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(cut)
        with pytest.raises(UnavailableError, match="not available"):
            await pool.run(lambda sql: sql.execute("SELECT pg_sleep(20)"))
        nursery.cancel_scope.cancel()


@pytest.mark.postgres
@pytest.mark.parametrize(("seconds_to_fail", "is_cut"), [(1.6, True), (0, False)])
async def test_a_statement_is_cut_if_the_lease_meets_silence_but_not_a_full_server(
    database, seconds_to_fail, is_cut
):
    def refuse():
        time.sleep(seconds_to_fail)
        raise WritesRefusedError("No connection.")

    def slow(sql):
        pool.close()
        pool.connect = refuse
        sql.execute(f"SELECT pg_sleep({20 if is_cut else 2.5})")

    async with open_database(database, Disk()) as pool, trio.open_nursery() as nursery:
        nursery.start_soon((lease := Lease(pool, list, list)).keep)
        with pytest.raises(UnavailableError) if is_cut else nullcontext():
            await pool.run(slow)
        assert lease.trouble == "No connection."
        assert pool.silence == (lease.trouble if is_cut else None)
        nursery.cancel_scope.cancel()


@pytest.mark.postgres
async def test_a_statement_that_a_pooler_keeps_waiting_is_cut_while_the_lease_is_refused(
    database, monkeypatch
):
    def refuse():
        raise WritesRefusedError("Try again later.")

    def kept_waiting(sql):
        pool.close()
        pool.connect = refuse
        sql.execute("SELECT pg_sleep(20)")

    monkeypatch.setattr("turnkeeper.storage.postgres.lease._SILENT_SECONDS", 0.2)
    async with open_database(database, Disk()) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(Lease(pool, list, list).keep)
        with pytest.raises(UnavailableError, match="not available"):
            await pool.run(kept_waiting)
        nursery.cancel_scope.cancel()


@pytest.mark.postgres
async def test_while_the_database_is_silent_only_urgent_jobs_ask_it(database):
    async with open_database(database, Disk()) as pool:
        pool.silence = "No answer."
        with pytest.raises(UnavailableError, match="No answer"):
            await pool.run(lambda sql: sql.execute("SELECT 1"))
        assert await pool.run(lambda sql: sql.execute("SELECT 1").fetchone(), urgent=True) == (1,)


@pytest.mark.postgres
async def test_a_frozen_nodes_locks_are_freed_even_in_the_middle_of_a_statement(database):
    def freeze(in_a_statement, sql):
        sql.execute("SELECT pg_advisory_xact_lock(?)", (in_a_statement,))
        if in_a_statement:
            sql.execute("SELECT pg_sleep(20)")
            raise AssertionError("The statement ran to its end.")
        while ask(database, "SELECT 1 FROM pg_locks WHERE pid = %s", sql.raw.info.backend_pid):
            time.sleep(0.1)
        sql.execute("SELECT 1")

    async def frozen(pool, in_a_statement):
        with pytest.raises(UnavailableError):
            await pool.transact(lambda sql: freeze(in_a_statement, sql))

    async with (
        open_database(database, Disk()) as living,
        open_database(database, Disk()) as lapsed,
        trio.open_nursery() as tidier,
    ):
        ask(database, "INSERT INTO nodes VALUES (%s, now(), 2)", lapsed.node_id)
        tidier.start_soon(vacuum.keep_vacuumed, living, SteadyClock(Clock()))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(frozen, living, 0)
            nursery.start_soon(frozen, lapsed, 1)
        tidier.cancel_scope.cancel()


@pytest.mark.postgres
async def test_an_old_server_is_refused_with_the_version_that_is_needed(database, monkeypatch):
    monkeypatch.setattr("psycopg.ConnectionInfo.server_version", 120_022)
    with pytest.raises(StorageError, match=r"needs PostgreSQL 13 or later, .* is version 12"):
        async with open_database(database, Disk()):
            pass
