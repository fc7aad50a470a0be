"""Clearing away what dead nodes, old runs and deleted sessions leave in the database."""

import logging
from functools import partial

import trio

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.storage.postgres.database import FROZEN_SECONDS, Database
from turnkeeper.storage.postgres.lease import IS_ALIVE
from turnkeeper.storage.postgres.schema import VACUUMING
from turnkeeper.storage.sql import inbox
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.steady_clock import SteadyClock

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 2
TOMBSTONE_SECONDS = 600
"""How long the key of a deleted session stays, so that a late answer cannot revive its row."""

# A node that froze half way through a statement is not idle, so no time-out frees its locks.
_END_FROZEN = f"""SELECT pg_terminate_backend(pid) FROM nodes
JOIN pg_stat_activity ON application_name = 'turnkeeper ' || id
WHERE expires_at < now() AND datname = current_database() AND usename = current_user
AND xact_start < now() - interval '{FROZEN_SECONDS} seconds'"""
_UNSUBSCRIBE_DEAD = """DELETE FROM peer_subscriptions
WHERE node IN (SELECT id FROM nodes WHERE expires_at < now() - interval '10 seconds')"""
_FORGET_DELETED = f"""WITH spare AS (
    SELECT session_key FROM sessions
    WHERE NOT has_row AND touched_at < now() - ? * interval '1 second' AND NOT {IS_ALIVE}
    AND NOT EXISTS (SELECT FROM runs
        WHERE session_key = sessions.session_key AND expires_at IS NULL)
    LIMIT 1000 FOR UPDATE SKIP LOCKED
), gone AS (DELETE FROM sessions WHERE session_key IN (TABLE spare))
DELETE FROM session_rows WHERE session_key IN (TABLE spare) AND data IS NULL"""


async def keep_vacuumed(database: Database, clock: SteadyClock) -> None:
    while True:
        await trio.sleep(PAUSE_SECONDS)
        try:
            await database.transact(partial(_vacuum, clock.earliest_ms()), urgent=True)
        except UnavailableError:
            pass  # The lease says so in the log.
        except Exception as error:
            unexpected = not isinstance(error, TurnkeeperError)
            logger.warning("Could not tidy the database. %s", error, exc_info=unexpected)


def _vacuum(now_ms: int, sql: Sql) -> None:
    sql.execute(_END_FROZEN)
    if sql.execute("SELECT pg_try_advisory_xact_lock(?)", (VACUUMING,)).fetchone()[0]:
        sql.execute("DELETE FROM peer_mail WHERE sent_at < now() - interval '10 seconds'")
        sql.execute(_UNSUBSCRIBE_DEAD)
        sql.execute("DELETE FROM nodes WHERE expires_at < now() - interval '1 day'")
        inbox.forget_expired(sql, now_ms)
        sql.execute(_FORGET_DELETED, (TOMBSTONE_SECONDS,))
