"""Rows on demand. The files backend holds every row, so it is the oracle for the same store."""

import random
import shutil

import pytest
import trio

from tests.storage.postgres.databases import ask
from tests.stores import add_row, ago, archived, limits, put_rows, write_file
from tests.world import World, say
from turnkeeper import Query, UnavailableError
from turnkeeper.runtime.background import search
from turnkeeper.storage.postgres import candidates, row_cache, unindexed
from turnkeeper.storage.postgres.connection import Connection

pytestmark = [
    pytest.mark.postgres,
    pytest.mark.parametrize("world", ["postgres"], indirect=True),
]

AGENTS = {"agents": {"list": [{"id": "main"}, {"id": "ops"}]}}
NAMES = ["web:u_1:{}", "web:ux1:{}", "web:100%:{}", "hook:{}", "slack:direct:p{}", "Straße!:{}"]
QUERIES = [
    {},
    {"archived": True},
    {"agent_ids": ["ops", "nobody\0"]},
    {"updated_since": ago(3)},
    {"label": "label 7"},
    {"label": ""},
    {"label": "", "session_id": "", "spawned_by": "", "updated_since": ago(3)},
    {"label": "no\0such"},
    {"session_id": "ID-11"},
    {"session_id": "id-11"},
    {"spawned_by": "agent:main:hook:3"},
    {"state": "failed"},
    {"state": "paused", "agent_ids": ["main"]},
    {"keys": ["agent:main:hook:3", "agent:ops:hook:9", "agent:main:none"]},
    {"keys": []},
    {"search": "STRASSE"},
    {"search": "refund ORDER"},
    {"search": "d-1"},
    {"search": "100% \0"},
    {"key_pattern": "agent:main:web:u_1:*"},
    {"key_pattern": "agent:*:web:100%:*"},
    {"key_pattern": "agent:main:Straße!:*"},
    {"key_pattern": "*:direct:p4"},
    {"key_pattern": "*1", "search": "web"},
    {"key_pattern": "agent:main:hook:3"},
]


def twin_of(world):
    """A world on files, with a copy of all that has been written for `world`."""
    return World(shutil.copytree(world.state, world.state.with_name("twin")))


def write_varied_rows(world):
    choose = random.Random(1).choice
    for agent_id in ("main", "ops"):
        rows = {"global": {"sessionId": "legacy"}, f"agent:{agent_id}:odd": {"updatedAt": "soon"}}
        for number in range(60):
            rows[f"agent:{agent_id}:{NAMES[number % 6].format(number)}"] = {
                "sessionId": f"ID-{number}",
                "updatedAt": choose([ago(1), ago(2), ago(5), ago(number), None, 2**70]),
                "pinnedAt": choose([None] * 5 + [ago(1), ago(2)]),
                "archivedAt": choose([None] * 4 + [ago(1)]),
                "pausedAt": choose([None, None, 0]),
                "label": f"label {number}",
                "title": choose([None, "Order 1042\0", "Refund for an order"]),
                "status": choose(["done", "failed", "timeout"]),
                choose(["spawnedBy", "parentSessionKey"]): choose([None, "agent:main:hook:3"]),
            }
        put_rows(world.state / f"agents/{agent_id}/sessions", rows)


async def listings(runtime):
    found = {"counts": dict(await runtime.storage.row_counts())}
    for fields in QUERIES:
        for offset, limit in [(0, None), (0, 0), (0, 3), (2, 5), (500, 5)]:
            page = await runtime.storage.select(Query(**fields, offset=offset, limit=limit))
            found[f"{fields} {offset} {limit}"] = (
                [(each.key, each.agent_id, each.row.label) for each in page.sessions],
                page.total,
            )
    return found


async def test_every_query_is_answered_as_on_files_before_and_after_changes(world):
    write_varied_rows(world)
    answers = []
    for each in (twin_of(world), world):
        async with each.open(AGENTS | limits(mode="warn"), clock=world.clock) as runtime:
            before = await listings(runtime)
            await runtime.session("hook:9").patch(archived=True, label="moved")
            await runtime.session("web:u_1:0").patch(archived=False, paused=True)
            await runtime.session("hook:15").delete()
            await runtime.session("hook:21").reset()
            await runtime.session("slack:a:direct:p4").patch(pinned=True)
            answers.append((before, await listings(runtime)))
    assert answers[0] == answers[1]
    assert answers[0][0] != answers[0][1]


def write_cluttered_store(world, seed):
    """Rows, forks, archives and orphans of all ages. No two times are the same."""
    chance, folder = random.Random(seed), world.folder
    days = iter(chance.sample([number / 7 for number in range(7, 700)], 200))
    for number in range(30):
        name = chance.choice(["hook:{}", "web:{}", "web:{}", "slack:group:{}"]).format(number)
        owner, fields = f"agent:main:{name}", {"text": "x" * chance.randrange(3000)}
        if chance.random() < 0.5:
            named = chance.choice([owner, None])
            old = archived(f"r{number}.jsonl", "reset", next(days))
            write_file(folder, old, owner=named, **fields)
            fields["usageFamilySessionIds"] = [f"r{number}"]
        if chance.random() < 0.3:
            write_file(folder, f"p{number}.jsonl", days=next(days), owner=owner)
            fields["parent"] = f"p{number}.jsonl"
        add_row(folder, name, f"s{number}", days=next(days), **fields)
        gone = f"agent:main:{chance.choice(['hook', 'web'])}:gone{number}"
        if chance.random() < 0.5:
            age, orphan = next(days), f"o{number}.jsonl"
            orphan = chance.choice([orphan, archived(orphan, "deleted", age)])
            write_file(folder, orphan, days=age, owner=chance.choice([gone, None]))
    write_file(folder, "lent.jsonl", days=99, owner="agent:main:hook:lender")
    fork = {"parent": "lent.jsonl", "parentSessionKey": "agent:main:hook:lender"}
    add_row(world.state / "agents/ops/sessions", "web:fork", "fork", **fork)


def remains(world):
    names = {path.name.partition(".deleted.2027-01-02")[0] for path in world.folder.iterdir()}
    return sorted(world.rows()), sorted(names - {"sessions.json", "sessions.json.bak"})


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pruneAfter": "40d", "resetArchiveRetention": "20d"},
        {"maxEntries": 8, "pruneAfter": "90d"},
    ],
)
async def test_maintenance_in_small_parts_leaves_what_it_leaves_on_files(
    world, monkeypatch, settings, on_demand
):
    monkeypatch.setattr(candidates, "PART_SIZE", 3)
    write_cluttered_store(world, seed=len(settings))
    before, left = remains(world), []
    for each in (twin_of(world), world):
        async with each.open(AGENTS | limits(**settings), clock=world.clock) as runtime:
            if on_demand:
                [report] = await runtime.cleanup(agent_ids=["main"])
                left.append((report.before_count, report.pruned, report.capped))
            else:
                await runtime.session().patch(label="a write")
                await trio.sleep(5)
        left.append(remains(each))
    assert left[: len(left) // 2] == left[len(left) // 2 :]
    assert set(before[1]) - set(left[-1][1])
    assert "lent.jsonl" in left[-1][1]


@pytest.mark.parametrize("target_bytes", [75_000, 50_000, 30_000])
async def test_the_disk_budget_is_freed_in_parts_and_in_order(world, monkeypatch, target_bytes):
    """A plan made of the whole store, on demand, is the oracle."""
    monkeypatch.setattr(candidates, "PART_SIZE", 3)
    write_cluttered_store(world, seed=4)
    budget = {"maxDiskBytes": 80_000, "highWaterBytes": target_bytes, "pruneAfter": "1000d"}
    async with world.open(AGENTS | limits(**budget)) as runtime:
        await runtime.session().patch(label="a write")
        before = remains(world)
        [plan] = await runtime.cleanup(agent_ids=["main"], dry_run=True)
        await trio.sleep(5)
        assert await runtime.storage.survey("main").used_bytes() <= target_bytes
    keys, names = remains(world)
    assert plan.planned_files
    assert set(before[0]) - set(keys) == plan.planned_rows.keys()
    assert set(before[1]) - set(names) == plan.planned_files.keys()


@pytest.mark.parametrize("is_refused", [False, True])
async def test_old_probes_go_first_and_a_pass_ends_even_if_none_can(world, monkeypatch, is_refused):
    async def refuse(*arguments, **options):
        raise UnavailableError("Not now.")

    monkeypatch.setattr(candidates, "PART_SIZE", 3)
    for number in range(7):
        add_row(world.folder, f"hook:{number}", f"h{number}", days=9)
        add_row(world.folder, f"explicit:model-run-{number:036}", f"p{number}", days=2)
    async with world.open(limits(maxEntries=7)) as runtime:
        if is_refused:
            runtime.storage.move = refuse
        await runtime.session().patch(label="a write")
        await trio.sleep(5)
    assert sum("hook" in key for key in world.rows()) == 7
    assert sum("model-run" in key for key in world.rows()) == 7 * is_refused


async def test_no_work_reads_more_of_a_larger_store(world, monkeypatch):
    fetched, execute = [], Connection.execute

    def counting(self, statement, parameters=()):
        cursor = execute(self, statement, parameters)
        fetched.append(cursor.rowcount if cursor.description else 0)
        return cursor

    async def rows_fetched(sessions):
        shutil.rmtree(world.state, ignore_errors=True)
        rows = {f"agent:main:web:{n}": {"sessionId": f"s{n}"} for n in range(sessions)}
        put_rows(world.folder, rows)
        for number in range(sessions):
            owner = f"agent:main:web:{number}"
            write_file(world.folder, archived(f"r{number}.jsonl", "reset", 40), owner=owner)
        async with world.open() as runtime:
            await runtime.storage.survey("main").oldest_archive()  # It catalogues them, once.
        async with world.open() as runtime:
            with monkeypatch.context() as patch:
                patch.setattr(Connection, "execute", counting)
                fetched.clear()
                await say(session := runtime.session("web:new"), "hello")
                await session.reset()
                await trio.sleep(5)
                assert len(await session.pasts()) == 1
                assert (await runtime.sessions(Query(limit=5))).total == sessions + 1
                await runtime.cleanup()
                assert "hello" in await runtime.export("web:new")
                await runtime.erase("web:new")
                return sum(fetched)

    assert await rows_fetched(10) == pytest.approx(await rows_fetched(300), abs=20)


async def test_the_cache_is_bounded_and_keeps_the_rows_of_actors(world, monkeypatch):
    monkeypatch.setattr(row_cache, "GENERATION_BYTES", 4000)
    put_rows(world.folder, {f"agent:main:web:{n}": {"sessionId": f"s{n}"} for n in range(200)})
    async with world.open() as runtime:
        await say(talking := runtime.session("talking"), "hello")
        for number in range(200):
            assert (await runtime.session(f"web:{number}").info()).row.session_id == f"s{number}"
        assert len(runtime.storage.rows) < 30
        assert runtime.storage.row(talking.key).status == "done"


async def test_a_read_shows_what_a_fail_over_took_back(world):
    async with world.open() as runtime:
        await (session := runtime.session("web:1")).patch(label="kept")
        ((version, data),) = ask(world.url, "SELECT version, data FROM session_rows")
        await session.patch(label="lost")
        ask(world.url, "UPDATE session_rows SET version = %s, data = %s", version, data)
        assert (await session.info()).row.label == "kept"
        ask(world.url, "DELETE FROM session_rows")
        assert await session.info() is None


async def test_the_search_index_is_built_page_by_page_and_once_for_all_nodes(world, monkeypatch):
    monkeypatch.setattr(unindexed, "PAGE_SESSIONS", 4)
    monkeypatch.setattr(search, "SMALL_CHANGE_SESSIONS", 2)
    monkeypatch.setattr(search, "RECENT_SESSIONS", 1)
    for number in range(15):
        add_row(world.folder, f"web:{number}", f"s{number}", days=number, text="parcel")
    async with world.open() as runtime:
        assert (await runtime.search("parcel", wait=False)).indexing.total == 15
        assert len(await runtime.search("parcel")) == 15
    async with world.open() as runtime:
        found = await runtime.search("parcel", wait=False)
        assert (len(found), found.indexing) == (15, None)
