import random

import pytest

import turnkeeper
from tests.storage.postgres.databases import ask
from tests.world import entry
from turnkeeper.testing import InlineDisk
from turnkeeper.transcript import ranking

pytestmark = [pytest.mark.postgres, pytest.mark.parametrize("world", ["postgres"], indirect=True)]

WORDS = (
    "painting painted paints café cafe running runs the a of dog dogs locker 4711 ZX-4471-Q "
    "ops@example.com /srv/app/main.py 我的護照放在書房 "
    "京都へ出張します Паспорт паспорта 여권은 किताब "
    f'naïve it\'s NEAR( "quoted" \0 ああ {"ab" * 400} generalization ties 🙂'
).split()


async def test_the_hits_are_those_of_the_index_in_files(world, monkeypatch):
    monkeypatch.setattr("turnkeeper.storage.passages.SLICE_BYTES", 20_000)
    chance = random.Random(1)

    def text(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    said = [entry(f"m{n}", None, "user", text(12 if n % 50 else 300)) for n in range(400)]
    world.seed([*said, *said[:5]])
    asked = [(query, None) for query in (*WORDS, *(text(5) for _ in range(40)), "", '"*')]
    asked += [("", around) for around in ("m7", "#300", "#99999", "what", "\0")]

    async def answers(runtime):
        return [await runtime.session().search(query, around=around) for query, around in asked]

    async with turnkeeper.open_runtime(world.state, disk=InlineDisk()) as runtime:
        expected = await answers(runtime)
    async with world.open() as runtime:
        assert await answers(runtime) == expected
    assert sum(map(bool, expected)) > 65


async def test_of_a_common_word_the_newest_places_count(world, monkeypatch):
    monkeypatch.setattr("turnkeeper.storage.postgres.passages.MAX_PLACES", 3)
    monkeypatch.setattr(ranking, "MAX_PLACES", 3)
    world.seed([entry(f"m{n}", None, "user", "kiwi") for n in range(30)])
    async with world.open() as runtime:
        assert min(hit.place for hit in await runtime.session().search("kiwi")) == 24


async def test_a_removed_transcript_drops_out_and_a_deleted_session_is_not_indexed(world):
    world.seed([entry("m", None, "user", "kiwi")], key="agent:main:desk")
    async with world.open() as runtime:
        session, storage = runtime.session("desk"), runtime.storage
        row = await session.reset()
        assert await session.search("kiwi")
        survey = storage.survey("main")
        await survey.remove([file for file in await survey.files() if file.kind == "reset"], ())
        assert await session.search("kiwi") == []
        await session.delete()
        await storage.prepare_search(session.key, row)
    assert ask(world.url, "SELECT id FROM recall UNION SELECT recall FROM recall_words") == []
