"""Version 1 of the schema. It is released, so this text never changes."""

SHARED = """
CREATE TABLE runs (
    number SERIAL_KEY,
    run_id TEXT NOT NULL,
    session_key TEXT NOT NULL,
    expires_at BIGINT,  -- NULL while there is work left
    record BYTEA NOT NULL,
    UNIQUE (run_id, session_key)
);
CREATE INDEX runs_by_expiry ON runs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX runs_unfinished ON runs (session_key, number) WHERE expires_at IS NULL;

CREATE TABLE cron_jobs (
    id TEXT PRIMARY KEY,
    revision BIGINT NOT NULL,
    due_at BIGINT,
    firing_at BIGINT,
    updated_at BIGINT NOT NULL,
    record BYTEA NOT NULL
);
CREATE INDEX cron_jobs_by_due ON cron_jobs (due_at);
CREATE INDEX cron_jobs_by_firing ON cron_jobs (firing_at);
CREATE INDEX cron_jobs_by_update ON cron_jobs (updated_at);
CREATE TABLE cron_runs (
    number SERIAL_KEY,
    job_id TEXT NOT NULL,
    run_id TEXT NOT NULL UNIQUE,
    session_key TEXT NOT NULL,
    ended_at BIGINT NOT NULL,
    status TEXT NOT NULL,
    delivery_status TEXT NOT NULL,
    words TEXT NOT NULL,
    entry BYTEA NOT NULL
);
CREATE INDEX cron_runs_by_job ON cron_runs (job_id, number);

CREATE TABLE deliveries (
    number SERIAL_KEY,
    entry_id TEXT NOT NULL UNIQUE,
    session_key TEXT NOT NULL,
    channel TEXT NOT NULL,
    account TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    delivery BYTEA NOT NULL
);
CREATE INDEX deliveries_by_age ON deliveries (created_at);

CREATE TABLE tokens (id TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, token BYTEA NOT NULL);
"""

SQLITE = """
CREATE TABLE patches (number INTEGER PRIMARY KEY, agent_id TEXT NOT NULL, patch BLOB NOT NULL);
CREATE TABLE retirements (
    agent_id TEXT NOT NULL,
    file_name TEXT NOT NULL,
    reason TEXT NOT NULL,
    PRIMARY KEY (agent_id, file_name)
);
"""

POSTGRES = """
CREATE TABLE nodes (id TEXT PRIMARY KEY, expires_at TIMESTAMPTZ NOT NULL);

-- Every write to a session locks its line here first.
CREATE TABLE sessions (
    session_key TEXT PRIMARY KEY,
    owner TEXT,
    epoch BIGINT NOT NULL DEFAULT 0,               -- grows with each new owner
    runs_version BIGINT NOT NULL DEFAULT 0,        -- and these with each change
    row_version BIGINT NOT NULL DEFAULT 0,
    transcript_version BIGINT NOT NULL DEFAULT 0,
    has_row BOOLEAN NOT NULL DEFAULT false,
    touched_at TIMESTAMPTZ NOT NULL DEFAULT now()
) WITH (fillfactor = 50);
CREATE INDEX sessions_without_a_row ON sessions (session_key) WHERE NOT has_row;

CREATE TABLE session_rows (
    session_key TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    version BIGINT NOT NULL,
    label BYTEA,
    data BYTEA,                                    -- NULL once deleted, so that other nodes notice
    written_in XID8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (session_key, agent_id)
);
CREATE INDEX session_rows_by_change ON session_rows (written_in);
CREATE INDEX session_rows_by_label ON session_rows (label) WHERE label IS NOT NULL;

-- A transcript is the bytes of its file, in the pieces in which they were appended.
CREATE TABLE transcripts (
    id BIGINT PRIMARY KEY,
    folder TEXT NOT NULL,                          -- as it would be in a state directory
    name TEXT NOT NULL,
    UNIQUE (folder, name)
);
CREATE TABLE pieces (
    transcript BIGINT NOT NULL,
    start BIGINT NOT NULL,
    written_at BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (transcript, start)
);
CREATE TABLE erasures (session_key TEXT PRIMARY KEY, traces BYTEA NOT NULL);

-- The recall index. It is a cache of the transcripts.
CREATE TABLE recall (id SERIAL_KEY, session_key TEXT NOT NULL UNIQUE, progress BYTEA NOT NULL);
CREATE TABLE recall_passages (
    recall BIGINT NOT NULL,
    place BIGINT NOT NULL,
    message BIGINT NOT NULL,                       -- a hash of its id, which may be any text
    hit BYTEA NOT NULL,
    PRIMARY KEY (recall, place)
);
CREATE INDEX recall_passages_by_message ON recall_passages (recall, message);
CREATE TABLE recall_words (recall BIGINT NOT NULL, word BYTEA NOT NULL, spots TEXT NOT NULL);
CREATE INDEX recall_words_by_word ON recall_words (recall, word);

CREATE TABLE notes (
    number SERIAL_KEY,
    folder TEXT NOT NULL,
    name TEXT NOT NULL,
    text BYTEA NOT NULL
);
CREATE INDEX notes_by_folder ON notes (folder, name, number);

CREATE UNLOGGED TABLE broadcasts (
    node TEXT NOT NULL,
    number BIGINT NOT NULL,
    sent_at TIMESTAMPTZ NOT NULL DEFAULT clock_timestamp(),
    message BYTEA NOT NULL
);
CREATE INDEX broadcasts_by_node ON broadcasts (node, number);

-- It holds a day of runs, and the index of the unfinished ones must not wait for a fifth to die.
ALTER TABLE runs SET (autovacuum_vacuum_scale_factor = 0.01);
"""
