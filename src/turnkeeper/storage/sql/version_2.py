"""The migration from version 1 of the schema to version 2. See `migrations` for the rules."""

from contextlib import suppress
from typing import Any

import msgspec

from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.deliveries import chat_of

SHARED = """
-- The SHA-256 of each model address that has ever answered. '*' stands for every address.
CREATE TABLE answered_addresses (digest TEXT PRIMARY KEY);

-- The sessions of sub-agents, each with a hash of its parent's key.
CREATE TABLE children (child_key TEXT PRIMARY KEY, parent_digest TEXT NOT NULL);
CREATE INDEX children_by_parent ON children (parent_digest);

-- A hash of a delivery's channel, account and peer.
ALTER TABLE deliveries ADD COLUMN chat BIGINT NOT NULL DEFAULT 0;

-- The direct chats that `Runtime.link` has joined, and one row that counts the changes to them.
CREATE TABLE links (
    address TEXT PRIMARY KEY,
    person TEXT NOT NULL,
    number BIGINT NOT NULL,
    chat BYTEA NOT NULL
);
CREATE INDEX links_by_person ON links (person);
CREATE INDEX links_by_number ON links (number);
CREATE TABLE link_versions (
    id BIGINT PRIMARY KEY,
    changes BIGINT NOT NULL,
    removals BIGINT NOT NULL
);

-- The usage ledger. A name is empty where there is none.
CREATE TABLE usage (
    session_key TEXT NOT NULL,
    day TEXT NOT NULL,          -- YYYY-MM-DD, in UTC
    agent_id TEXT NOT NULL,
    sender TEXT NOT NULL,
    purpose TEXT NOT NULL,
    model TEXT NOT NULL,
    id TEXT NOT NULL,           -- the runtime that writes this line, and a hash of those six
    batch BIGINT NOT NULL,      -- the last of that runtime's batches that added to it
    calls BIGINT NOT NULL,
    input BIGINT NOT NULL,
    output BIGINT NOT NULL,
    cache_read BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    estimated BIGINT NOT NULL,  -- how many of those tokens are estimates
    cost BIGINT NOT NULL,       -- in nanodollars
    PRIMARY KEY (session_key, id)
);
CREATE INDEX usage_by_day ON usage (day);
CREATE INDEX usage_by_sender ON usage (sender, day);

CREATE TABLE waits (
    number SERIAL_KEY,
    id TEXT NOT NULL UNIQUE,
    session_key TEXT NOT NULL,
    run_id TEXT NOT NULL,
    user_id TEXT,  -- The sender who must settle it, for a "user" approval.
    stage TEXT NOT NULL,
    due_at BIGINT NOT NULL,
    ran BIGINT NOT NULL DEFAULT 0,
    confirmed BIGINT NOT NULL DEFAULT 0,
    opening BYTEA NOT NULL,
    decision BYTEA,
    outcome BYTEA
);
CREATE INDEX waits_by_session ON waits (session_key, stage);
CREATE INDEX waits_by_user ON waits (user_id, stage) WHERE user_id IS NOT NULL;
CREATE INDEX waits_by_expiry ON waits (due_at) WHERE stage = 'open';
CREATE INDEX waits_closed ON waits (due_at) WHERE stage IN ('done', 'cancelled');
CREATE INDEX waits_open ON waits (number) WHERE stage = 'open';
CREATE INDEX waits_owed ON waits (number) WHERE stage IN ('expired', 'untold');
CREATE INDEX waits_unconfirmed ON waits (number) WHERE stage = 'open' AND confirmed = 0;
"""

SEARCH_TABLES = """
CREATE TABLE search_sessions (
    id SERIAL_KEY,
    session_key TEXT NOT NULL UNIQUE,
    agent_id TEXT NOT NULL,
    source BYTEA  -- How far its files have been read. NULL if they all have to be read again.
);
CREATE INDEX search_sessions_cleared ON search_sessions (id) WHERE source IS NULL;
CREATE TABLE search_passages (
    id SERIAL_KEY,
    session BIGINT NOT NULL,
    identity BIGINT NOT NULL,  -- a hash of its message's id and time
    file BIGINT NOT NULL,      -- a hash of its transcript's name
    message BIGINT NOT NULL,   -- a hash of its message's id
    role TEXT NOT NULL,
    words TEXT NOT NULL,       -- its stems, with a space before and after each
    hit BYTEA NOT NULL
);
CREATE INDEX search_passages_by_session ON search_passages (session, identity);
"""
"""The index of all sessions. It is a cache, so a state directory keeps it out of the journal."""

POSTGRES = f"""{SEARCH_TABLES}
CREATE INDEX search_words ON search_passages USING gin (string_to_array(btrim(words), ' '));

-- A node of version 1 gives no version. So one that was frozen, or was just starting, during the
-- migration can never renew its lease, and accepts nothing.
ALTER TABLE nodes ADD COLUMN version INTEGER NOT NULL DEFAULT 1;
ALTER TABLE nodes ALTER COLUMN version DROP DEFAULT;
-- Whether its direct connection held its advisory lock, and how often its lease has run out.
ALTER TABLE nodes ADD COLUMN holds_lock BOOLEAN NOT NULL DEFAULT false;
ALTER TABLE nodes ADD COLUMN lapses BIGINT NOT NULL DEFAULT 0;

-- The node whose readers have the delivery, or the notice of the wait. See `postgres/handouts.py`.
ALTER TABLE deliveries ADD COLUMN taken_by TEXT;
ALTER TABLE waits ADD COLUMN taken_by TEXT;
CREATE INDEX deliveries_by_chat ON deliveries (chat);

-- A node's events go only to the nodes that have subscribed to them.
DROP TABLE broadcasts;
CREATE UNLOGGED TABLE peer_subscriptions (
    topic BIGINT NOT NULL,  -- a hash
    node TEXT NOT NULL,
    since BIGINT NOT NULL,  -- microseconds, by the database's clock
    PRIMARY KEY (topic, node)
);
CREATE INDEX peer_subscriptions_by_node ON peer_subscriptions (node);
CREATE UNLOGGED TABLE peer_mail (
    reader TEXT NOT NULL,
    sent_at TIMESTAMPTZ NOT NULL DEFAULT clock_timestamp(),
    notice TEXT,
    message BYTEA
);
CREATE INDEX peer_mail_by_reader ON peer_mail (reader);
-- Mail is read once, within moments, so it is not worth compressing.
ALTER TABLE peer_mail ALTER COLUMN message SET STORAGE EXTERNAL;

-- Rows are read on demand. `postgres/row_table.py` keeps these columns, counts and links.
DROP INDEX session_rows_by_change;
ALTER TABLE session_rows DROP COLUMN written_in;
ALTER TABLE session_rows ALTER COLUMN session_key TYPE TEXT COLLATE "C";
ALTER TABLE session_rows ADD COLUMN row_group TEXT;
ALTER TABLE session_rows ADD COLUMN archived BOOLEAN;
ALTER TABLE session_rows ADD COLUMN pinned_at BIGINT;
ALTER TABLE session_rows ADD COLUMN updated_at BIGINT;
ALTER TABLE session_rows ADD COLUMN searched_id TEXT;
ALTER TABLE session_rows ADD COLUMN searched_text TEXT;
ALTER TABLE session_rows ADD COLUMN unindexed BOOLEAN;
CREATE INDEX session_rows_in_order
ON session_rows (agent_id, archived, pinned_at DESC, updated_at DESC, session_key);
CREATE INDEX session_rows_synthetic ON session_rows (agent_id, updated_at, session_key)
WHERE row_group = 'synthetic';
CREATE INDEX session_rows_unindexed ON session_rows (updated_at) WHERE unindexed;
CREATE TABLE row_links (
    link BIGINT NOT NULL,
    session_key TEXT COLLATE "C" NOT NULL,
    agent_id TEXT NOT NULL,
    PRIMARY KEY (link, session_key, agent_id)
);
CREATE TABLE row_counts (
    agent_id TEXT NOT NULL,
    row_group TEXT NOT NULL,
    share INTEGER NOT NULL,
    total BIGINT NOT NULL,
    PRIMARY KEY (agent_id, row_group, share)
);

-- What each transcript's first lines say. `postgres/catalogue.py` fills this in after the fact.
ALTER TABLE transcripts ALTER COLUMN folder TYPE TEXT COLLATE "C",
ALTER COLUMN name TYPE TEXT COLLATE "C";
ALTER TABLE transcripts ADD COLUMN kind TEXT;
ALTER TABLE transcripts ADD COLUMN name_link BIGINT;
ALTER TABLE transcripts ADD COLUMN owner TEXT COLLATE "C";
ALTER TABLE transcripts ADD COLUMN owner_kind TEXT;
ALTER TABLE transcripts ADD COLUMN archived_at BIGINT;
CREATE INDEX transcripts_uncatalogued ON transcripts (id) WHERE kind IS NULL;
CREATE INDEX transcripts_by_owner ON transcripts (owner) WHERE owner IS NOT NULL;
CREATE INDEX transcripts_archived ON transcripts (folder, owner_kind, archived_at, name)
WHERE archived_at IS NOT NULL;
CREATE INDEX transcripts_timed ON transcripts (folder) WHERE name LIKE '____-__-__T%';
CREATE TABLE transcript_links (
    link BIGINT NOT NULL,
    transcript BIGINT NOT NULL,
    PRIMARY KEY (link, transcript)
);
CREATE INDEX transcript_links_by_transcript ON transcript_links (transcript);

-- The recall index is a cache. Version 1 filed staff notes in it as replies, and had no primary
-- key for its words, which logical replication needs.
DROP TABLE recall_words;
CREATE TABLE recall_words (
    recall BIGINT NOT NULL,
    first_place BIGINT NOT NULL,  -- of the passages that were indexed together
    word BYTEA NOT NULL,
    spots TEXT NOT NULL,
    PRIMARY KEY (recall, word, first_place)
);
DELETE FROM recall_passages;
DELETE FROM recall;
"""


def rewrite(sql: Sql) -> None:
    """Bring the data of version 1 up to date."""
    # Version 1 did not record which addresses had answered, so all are assumed to have.
    sql.execute("INSERT INTO answered_addresses VALUES ('*')")
    # A finished run is kept only for its key and its outcome, which read as they are.
    unfinished = sql.execute("SELECT number, record FROM runs WHERE expires_at IS NULL").fetchall()
    for number, record in unfinished:
        sql.execute("UPDATE runs SET record = ? WHERE number = ?", (_with_work(record), number))
    waiting = sql.execute("SELECT number, channel, account, delivery FROM deliveries").fetchall()
    for number, channel, account, delivery in waiting:
        with suppress(msgspec.DecodeError):  # A damaged one is left for `doctor`.
            chat = chat_of(channel, account, msgspec.json.decode(delivery)["route"]["peer"])
            sql.execute("UPDATE deliveries SET chat = ? WHERE number = ?", (chat, number))


def _with_work(record: bytes) -> bytes:
    """A run's `kind` and `argument` become its `work`. Work that nobody typed has no request."""
    fields = msgspec.json.decode(record, type=dict[str, Any])
    kind, argument = fields.pop("kind", "message"), fields.pop("argument", None)
    if kind in ("compact", "abort"):
        fields["work"] = {"kind": kind, "focus" if kind == "compact" else "run_id": argument}
        if not (fields.get("outcome") or fields.get("request", {}).get("text")):
            fields.pop("request", None)
    return msgspec.json.encode(fields)
