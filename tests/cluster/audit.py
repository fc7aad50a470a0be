"""Holds what clients were told against the tables, which it reads with SQL of its own."""

import json
from collections import Counter, defaultdict

from tests.storage.postgres.databases import ask
from turnkeeper.testing.chaos.checker.stored import check_branch
from turnkeeper.testing.chaos.checker.transcripts import Transcript, role_of, text_of
from turnkeeper.testing.chaos.checker.verdict import Promise

# The server itself records who wrote what, and who owned what, in the order that it happened.
TRIGGERS = """
CREATE TABLE audit (
    number BIGSERIAL, what TEXT, subject TEXT, node TEXT, at TIMESTAMPTZ DEFAULT clock_timestamp()
);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE writer TEXT := split_part(current_setting('application_name'), ' ', 2);
BEGIN
    IF TG_TABLE_NAME = 'sessions' THEN
        INSERT INTO audit VALUES (DEFAULT, 'owner', NEW.session_key, NEW.owner);
    ELSIF TG_TABLE_NAME = 'runs' THEN
        INSERT INTO audit VALUES (DEFAULT, 'outcome', NEW.session_key, writer);
    ELSE
        INSERT INTO audit VALUES (DEFAULT, 'append', NEW.transcript, writer);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER UPDATE ON sessions FOR EACH ROW
    WHEN (OLD.owner IS DISTINCT FROM NEW.owner) EXECUTE FUNCTION audit();
CREATE TRIGGER audit AFTER UPDATE ON runs FOR EACH ROW EXECUTE FUNCTION audit();
CREATE TRIGGER audit AFTER INSERT ON pieces FOR EACH ROW EXECUTE FUNCTION audit();
"""
_TRANSCRIPTS = """SELECT id::text, name, string_agg(data, '' ORDER BY start)
FROM transcripts JOIN pieces ON transcript = id GROUP BY id"""


def read_tables(url):
    return {
        "transcripts": ask(url, _TRANSCRIPTS),
        "audit": ask(url, "SELECT what, subject, node FROM audit ORDER BY number"),
        "rows": ask(url, "SELECT session_key, data FROM session_rows WHERE data IS NOT NULL"),
        "cron": ask(url, "SELECT run_id, status FROM cron_runs"),
    }


def check(tables, clients, verdict):
    keys, said = {}, defaultdict(list)
    for transcript_id, name, data in tables["transcripts"]:
        check_branch(verdict, transcript := Transcript.read(name, data))
        keys[transcript_id] = key = transcript.entries[0]["data"]["sessionKey"]
        messages = (entry for entry in transcript.entries if "message" in entry)
        said[key] += [(each["runId"], role_of(each), text_of(each)) for each in messages]
    _check_messages(said, clients, verdict)
    _check_writers(tables["audit"], keys, verdict)
    ticks = [entry for key, entries in said.items() if ":cron:" in key for entry in entries]
    _check_cron(ticks, dict(tables["cron"]), verdict)
    rows = {key: json.loads(data) for key, data in tables["rows"]}
    for key, possible in clients.categories.items():
        category = rows[key].get("category")
        verdict.require(Promise.DURABLE, category in possible, f"a patch of {key} is lost")
    for error in clients.refusals:
        verdict.require(Promise.OWN_TROUBLE, error.get("retryable"), f"refused for good: {error}")


def _check_messages(said, clients, verdict):
    require, expected = verdict.require, defaultdict(list)
    for sent in clients.sent.values():
        stored = [text for run_id, _, text in said[sent.key] if run_id == sent.run_id]
        require(Promise.DURABLE, sent.text in stored, f"{sent.run_id} is lost")
        states = [state for state, _ in sent.endings]
        require(Promise.ONCE_IN_ORDER, states == ["final"], f"{sent.run_id}: {sent.endings}")
        for _, reply in sent.endings:
            is_kept = reply in stored and reply.endswith(sent.text)
            require(Promise.DURABLE, is_kept, f"the reply to {sent.run_id} is lost")
        expected[sent.key] += [(sent.run_id, "user"), (sent.run_id, "reply")]
    for key, turns in expected.items():
        is_same = [entry[:2] for entry in said[key]] == turns
        require(
            Promise.ONCE_IN_ORDER, is_same, f"{key} is not each message and its reply, in order"
        )


def _check_writers(audit, keys, verdict):
    owners = {}
    for what, subject, node in audit:
        key = keys[subject] if what == "append" else subject
        if what == "owner":
            owners[key] = node
        else:
            owner = owners.get(key)
            verdict.require(Promise.ONE_WRITER, node == owner, f"{node} wrote to {owner}'s {key}")


def _check_cron(said, logged, verdict):
    counts = Counter((run_id, role) for run_id, role, _ in said)
    verdict.require(Promise.DURABLE, len(logged) > 3, "the cron job hardly ran")
    for run_id in {*logged, *(run_id for run_id, _ in counts)}:
        seen = (counts[run_id, "user"], counts[run_id, "reply"], logged.get(run_id))
        verdict.require(Promise.ONCE_IN_ORDER, seen == (1, 1, "ok"), f"{run_id} fired as {seen}")
