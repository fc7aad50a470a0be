import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stores import DAY, NOW, ago
from turnkeeper.config.schema import MaintenanceConfig
from turnkeeper.sessions.inventory import Inventory, StoredFile, StoredRow
from turnkeeper.sessions.limits import Limits, is_protected
from turnkeeper.sessions.maintenance import Occasion, plan_cleanup
from turnkeeper.sessions.rows import Row

PROBE = "explicit:model-run-123e4567-e89b-12d3-a456-42661417400"
PERSON, HOOK = "agent:main:sms:direct:1", "agent:main:hook:1"
SECONDS_A_DAY = DAY / 1000


def row(name, days=0, checkpoints=(), **fields):
    key = f"agent:main:{name}"
    protected = is_protected(key, Row(name, **fields), "main")
    return StoredRow(key, b"", name, ago(days), protected, f"{name}.jsonl", checkpoints)


def file(name, kind="transcript", days=0, size=1000, of=None, **fields):
    return StoredFile(name, kind, size, ago(days), of or name, **fields)


def plan(rows=(), files=(), busy=(), on_demand=True, fix_missing=False, **config):
    """What goes, by name, in order."""
    busy = {f"agent:main:{name}" for name in busy}
    occasion = Occasion(now_ms=NOW, busy=busy, on_demand=on_demand, fix_missing=fix_missing)
    made = plan_cleanup(Inventory(rows, files), Limits.of(MaintenanceConfig(**config)), occasion)
    return {each.session_id: why for each, why in made.rows}, [each.name for each, _ in made.files]


def test_only_throw_away_rows_go_under_a_cap():
    crons = [row(f"cron:{n}", days=n) for n in range(5)]
    rows = [row("hook:running", 20), row("hook:pin", 19, pinned_at=1), row("dm", 18), *crons]
    gone, _ = plan(rows, busy=["hook:running"], max_entries=3)
    assert list(gone) == ["cron:4", "cron:3", "cron:2"]


def test_protected_rows_survive_every_limit_and_do_not_use_up_the_cap():
    names = ["main", "a:group:1", "a:channel:2", "a:room:3", "main:thread:4", "a:group:1:topic:5"]
    rows = [row(name, 99) for name in names]
    rows += [
        row("x", 99, archived_at=1),
        row("y", 99, pinned_at=1),
        row("z", 99, chat_type="group"),
    ]
    assert plan([*rows, row("dm")], max_entries=1, prune_after=SECONDS_A_DAY) == ({}, [])
    files = [file(each.transcript, days=99) for each in rows]
    assert plan(rows, files, max_disk_bytes=1) == ({}, [])
    assert plan(rows, fix_missing=True) == ({}, [])


def test_default_limits_apply_to_synthetic_rows_only():
    old = ["cron:a", "hook:b", "acp:c", "subagent:d", "main:heartbeat"]
    people = [row(f"sms:direct:{n}", 400) for n in range(600)]
    gone, _ = plan([*people, *(row(name, 31) for name in old), row("cron:new", 29)])
    assert gone == dict.fromkeys(old, "age")
    gone, _ = plan([*people, *(row(f"hook:{n}", n / 100) for n in range(502))])
    assert gone == {"hook:501": "cap", "hook:500": "cap"}


def test_written_limits_take_people_after_synthetic_rows():
    rows = [row("old", 9), row("new", 3), row("hook:1", 1)]
    assert list(plan(rows, max_entries=1)[0]) == ["hook:1", "old"]
    assert plan(rows, prune_after=5 * SECONDS_A_DAY)[0] == {"old": "age"}


@pytest.mark.parametrize(("cap", "high_water"), [(3, 4), (49, 50), (50, 75), (500, 550)])
def test_a_write_applies_the_cap_at_its_high_water_mark(cap, high_water):
    rows = [row(f"hook:{n}") for n in range(high_water)]
    assert plan(rows[1:], on_demand=False, max_entries=cap)[0] == {}
    assert len(plan(rows, on_demand=False, max_entries=cap)[0]) == high_water - cap


def test_day_old_probes_go_only_under_pressure_and_before_the_cap():
    rows = [row(PROBE + "0", 2), row(PROBE + "1", 0.5), row("explicit:mine", 9), row("hook:1", 9)]
    assert plan(rows, max_entries=4)[0] == {}
    assert plan(rows, max_entries=3)[0] == {PROBE + "0": "probe"}


def test_a_persons_archives_go_only_under_a_written_limit():
    files = [
        file("person", "reset", 40, owner=PERSON),
        file("unknown", "reset", 40),
        file("deleted", "deleted", 40, owner=PERSON),
        file("hook", "reset", 40, owner=HOOK),
        file("recent", "reset", 2, owner=HOOK),
    ]
    assert plan(files=files)[1] == ["hook"]
    assert plan(files=files, reset_archive_retention=SECONDS_A_DAY)[1] == [
        "hook",
        "person",
        "unknown",
        "recent",
    ]
    assert len(plan(files=files, prune_after=9 * SECONDS_A_DAY)[1]) == 4
    kept_for_ever = {"prune_after": SECONDS_A_DAY, "reset_archive_retention": float("inf")}
    assert plan(files=files, **kept_for_ever)[1] == ["deleted"]


def test_old_unreferenced_files_go_on_demand():
    files = [
        file("orphan", days=40),
        file("snapshot", "checkpoint", 40),
        file("trace", "sidecar", 40, of="gone"),
        file("recent", days=29),
        file("a-persons", days=40, owner=PERSON),
        file("notes.txt", "other", 40),
    ]
    assert plan(files=files)[1] == ["orphan", "snapshot", "trace"]
    assert plan(files=files, on_demand=False)[1] == []


def test_files_that_a_parent_link_or_a_checkpoint_reaches_are_kept():
    files = [
        file("dm.jsonl", parent="second"),
        file("second", days=99, parent="first"),
        file("first", days=99, parent="second"),  # A loop must not hang it.
        file("trace", "sidecar", 99, of="first"),
        file("snapshot", "checkpoint", 99),
        file("archive", "reset", 0, parent="before-reset"),
        file("before-reset", days=99),
    ]
    assert plan([row("dm", checkpoints=("snapshot",))], files, prune_after=SECONDS_A_DAY)[1] == []


def test_the_disk_budget_takes_files_then_rows_and_a_persons_last():
    rows = [row("dm", 9), row("hook:new", 1), row("hook:old", 2)]
    files = [file(each.transcript) for each in rows]
    files += [file("history", "reset", 8, owner=PERSON), file("b", days=3), file("a", "deleted", 4)]
    order = ["a", "b", "hook:old.jsonl", "hook:new.jsonl", "history", "dm.jsonl"]
    assert plan(rows, files, max_disk_bytes=6000) == ({}, [])
    for count in range(1, 7):
        target = 6001 - count * 1000
        assert plan(rows, files, max_disk_bytes=5999, high_water_bytes=target)[1] == order[:count]
    assert plan(rows, files, max_disk_bytes=4999)[1] == order[:3]  # Down to 80%.


def test_an_evicted_row_leaves_the_file_that_a_fork_was_made_from():
    rows = [row("hook:1"), row("main")]
    files = [file("hook:1.jsonl"), file("main.jsonl", parent="hook:1.jsonl")]
    assert plan(rows, files, max_disk_bytes=1) == ({"hook:1": "budget"}, [])


@settings(max_examples=60, deadline=None)
@given(st.data())
def test_no_plan_removes_a_file_that_a_remaining_row_leads_to(data):
    names = ["main", "dm", "hook:1", "hook:2", "a", "b", "c"]
    days, links = st.integers(0, 60), st.sampled_from([None, *(f"{name}.jsonl" for name in names)])
    rows = [row(name, data.draw(days)) for name in names[:4]]
    files = [file(f"{n}.jsonl", days=data.draw(days), parent=data.draw(links)) for n in names]
    files.append(file("old", "reset", data.draw(days), parent=data.draw(links)))
    budget = data.draw(st.integers(1, 9000))
    gone, removed = plan(rows, files, max_disk_bytes=budget, prune_after=30 * SECONDS_A_DAY)
    assert len(removed) == len(set(removed))
    parents = {each.name: each.parent for each in files}
    for name in (each.transcript for each in rows if each.session_id not in gone):
        for _ in names:
            assert name not in removed
            name = parents.get(name)
