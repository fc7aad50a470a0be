"""What OpenClaw's pages on sessions and compaction state, where no other test covers it."""

import json

import pytest
import trio

from tests.world import MAIN, defaults, exchange, hang, lines, path_of, row_of, say, texts
from turnkeeper import CompactionError, Inbound, ModelError, Request
from turnkeeper.config.load import load_config
from turnkeeper.models.classify import classify
from turnkeeper.testing import ScriptedModel, call

FILLER = " word" * 400  # About 500 tokens.
SUMMARY = "They talked."
HEADINGS = "Decisions|Open TODOs|Constraints/Rules|Pending user asks|Exact identifiers"
AUDITED_SUMMARY = "\n".join(f"## {heading}\nNone." for heading in HEADINGS.split("|"))


@pytest.fixture
def opened(world):
    """A small model with a fallback, a summariser and a flush model. The flush is off."""
    world.model = ScriptedModel(context_window=8192)
    world.spare = ScriptedModel(otherwise=SUMMARY, ref="test/spare")
    world.summariser = ScriptedModel(otherwise=SUMMARY, ref="test/summary")
    world.flusher = ScriptedModel(otherwise="NO_REPLY", ref="test/flush")

    def open_with(agent=None, flush=None, tools=(), plugins=(), **compaction):
        memory_flush = {"enabled": flush is not None, "model": "test/flush", **(flush or {})}
        config = defaults(
            model={"primary": "test/scripted", "fallbacks": ["test/spare"]},
            compaction={"model": "test/summary", "memoryFlush": memory_flush, **compaction},
            **(agent or {}),
        )
        models = [world.model, world.spare, world.summariser, world.flusher]
        return world.open(config, models=models, tools=tools, plugins=plugins)

    return open_with


async def fill(session, turns, origin="person"):
    for number in range(turns):
        await (await session.submit(Request(text=f"t{number}{FILLER}", origin=origin))).outcome()
        await trio.sleep(1)


# Files and rows


def test_the_write_lock_and_cron_have_the_documented_defaults(tmp_path):
    config = load_config(tmp_path)
    lock = config.session.write_lock
    assert (lock.acquire_timeout_ms, lock.stale_ms, lock.max_hold_ms) == (
        60_000,
        1_800_000,
        300_000,
    )
    assert config.cron.run_log.keep_lines == 2000


async def test_a_transcript_is_a_header_and_then_a_chain_that_only_grows(world):
    async with world.open() as runtime:
        await say(session := runtime.session(), "one")
        path = world.folder / f"{(await row_of(session)).session_id}.jsonl"
        earlier = path.read_bytes()
        await say(session, "two")
    header, *entries = lines(path)
    assert path.read_bytes().startswith(earlier)
    assert (header["type"], header["id"]) == ("session", path.stem)
    assert {"cwd", "timestamp"} <= header.keys()
    assert [each["parentId"] for each in entries] == [None, *(each["id"] for each in entries[:-1])]


async def test_rotate_bytes_makes_no_backup_of_the_store(world):
    async with world.open({"session": {"maintenance": {"rotateBytes": 1}}}) as runtime:
        await fill(runtime.session(), 3)
    assert [file.name for file in world.folder.glob("sessions.json*")] == ["sessions.json"]


async def test_labels_and_toggles_that_we_do_not_act_on_outlast_a_turn_and_a_reset(world):
    key = "agent:main:discord:channel:5"
    fields = {
        **dict.fromkeys(("provider", "subject", "room", "space", "displayName"), "theirs"),
        "reasoningLevel": "on",
        "elevatedLevel": "ask",
        "authProfileOverride": "work",
    }
    world.seed(exchange(2), key, **fields)
    async with world.open() as runtime:
        await say(runtime.session(key), "hi")
        await runtime.session(key).reset()
    assert fields.items() <= world.rows()[key].items()


@pytest.mark.parametrize("chat_type", ["direct", "group", "room"])
async def test_a_row_has_the_type_of_its_chat(world, chat_type):
    async with world.open() as runtime:
        await say(session := runtime.route(Inbound("slack", "c1", chat_type)), "hi")
    assert world.rows()[session.key]["chatType"] == chat_type


async def test_archiving_clears_the_pin_and_leaves_the_transcript(world):
    async with world.open() as runtime:
        await say(session := runtime.session("old"), "hi")
        stored = (await path_of(session)).read_bytes()
        assert (await session.patch(pinned=True)).pinned_at == world.clock.now_ms()
        row = await session.patch(archived=True)
        assert (row.pinned_at, row.archived_at) == (None, world.clock.now_ms())
        assert (await path_of(session)).read_bytes() == stored


@pytest.mark.parametrize(
    ("origin", "is_interaction", "is_activity"),
    [("person", True, True), ("cron", False, True), ("heartbeat", False, False)],
)
async def test_which_clocks_of_a_row_a_run_moves(world, origin, is_interaction, is_activity):
    async with world.open() as runtime:
        await say(session := runtime.session(), "hi")
        before = await row_of(session)
        await trio.sleep(60)
        await fill(session, 1, origin)
        after = await row_of(session)
    assert after.updated_at > before.updated_at
    assert after.session_started_at == before.session_started_at
    assert (after.last_interaction_at > before.last_interaction_at) == is_interaction
    assert (after.last_activity_at > before.last_activity_at) == is_activity


@pytest.mark.parametrize(("now", "kept"), [("11:59", 2), ("12:01", 0)])
async def test_a_row_with_no_last_interaction_is_idle_since_its_start(world, now, kept):
    world.clock.set(f"2027-01-02T{now}:00Z")
    world.seed(exchange(2))  # It started at eleven, and was updated just now.
    async with world.open({"session": {"idleMinutes": 60}}) as runtime:
        await say(runtime.session(), "hi")
    assert len(world.sent()) == kept + 1


@pytest.mark.parametrize("display", [True, False])
async def test_the_model_reads_a_custom_message_whether_or_not_people_do(world, display):
    async with world.open() as runtime:
        await say(session := runtime.session(), "hi")
        note = await session.add_context("crm", "A gold customer.", display=display)
        await say(session, "again")
        assert (note.id in [each.id for each in (await session.history()).entries]) == display
    assert "A gold customer." in world.sent()


async def test_status_names_the_session_key(world):
    async with world.open() as runtime:
        assert "agent:main:hook:7" in await say(runtime.session("hook:7"), "/status")


# Forks


@pytest.mark.parametrize("name", ["subagent:1", "dashboard:1"])
@pytest.mark.parametrize(("words", "inherited"), [(10, 2), (90_000, 0)])
async def test_any_fork_of_a_large_parent_starts_empty(world, name, words, inherited):
    async with world.open() as runtime:
        await say(parent := runtime.session(), "word " * words)
        await runtime.session(name).create(parent=parent, fork=True)
        await say(runtime.session(name), "hi")
    assert len(world.sent()) == inherited + 1


async def test_a_sub_agent_forks_a_running_parent(world):
    world.model.script += [hang]
    async with world.open(drain_seconds=0) as runtime:
        await runtime.session().send("look into it")
        await trio.sleep(1)
        await runtime.session("subagent:1").create(parent=runtime.session(), fork=True)
        assert await texts(runtime.session("subagent:1")) == ["look into it"]


async def test_a_model_given_to_a_fork_beats_its_parents(opened):
    async with opened() as runtime:
        await runtime.session().patch(model="test/spare")
        await say(runtime.session(), "hi")
        child = runtime.session("child")
        row = await child.create(parent=runtime.session(), fork=True, model="test/summary")
    assert row.chosen_model == "test/summary"


# Compaction


@pytest.mark.parametrize(
    "text",
    [
        "request_too_large",
        "context length exceeded",
        "input exceeds the maximum number of tokens",
        "input token count exceeds the maximum number of input tokens",
        "input is too long for the model",
        "ollama error: context length exceeded",
    ],
)
@pytest.mark.parametrize("status", [400, 413, 500, None])
def test_each_documented_overflow_is_recognised(text, status):
    assert classify(status, json.dumps({"error": {"message": text}})).kind == "overflow"


@pytest.mark.parametrize("attempted", [9000, None])
async def test_recovery_gets_the_providers_count_or_one_over_the_budget(world, opened, attempted):
    seen = []
    async with opened(plugins=[lambda api: api.on("before_compaction", seen.append)]) as runtime:
        await fill(runtime.session(), 6)
        world.model.script += [ModelError("overflow", "Too long.", attempted_tokens=attempted)]
        assert await say(runtime.session(), "more") == "re: more"
    (request,) = seen
    assert request.reason == "overflow"
    assert request.tokens_before == attempted if attempted else request.tokens_before > 6144


@pytest.mark.parametrize(("settings", "tail"), [({}, 0), ({"keepRecentTokens": 600}, 2)])
async def test_compact_passes_its_focus_on_and_keeps_a_tail_only_if_set(
    world, opened, settings, tail
):
    async with opened(**settings) as runtime:
        await fill(session := runtime.session(), 4)
        await say(session, "/compact Focus on the API")
        await say(session, "next")
        (stored,) = [each for each in lines(await path_of(session)) if each["type"] == "compaction"]
    request = world.summariser.requests[0]
    assert "Focus on the API" in request.system + request.messages[-1].text
    assert SUMMARY in world.sent()[0]
    assert world.sent()[1:-1] == [f"t3{FILLER}", f"re: {f't3{FILLER}'[:60]}"][:tail]
    assert stored["tokensBefore"] > 2000
    assert stored["firstKeptEntryId"]


async def test_new_makes_no_summary(world, opened):
    async with opened() as runtime:
        await fill(runtime.session(), 4)
        await say(runtime.session(), "/new")
        await say(runtime.session(), "hi")
    assert (world.sent(), world.summariser.requests) == (["hi"], [])


async def test_a_summary_falls_back_and_the_session_keeps_its_model(world, opened):
    async with opened(model=None) as runtime:
        await fill(session := runtime.session(), 4)
        world.model.script += [ModelError("billing", "No credit.")]
        assert SUMMARY in (await session.compact()).text
        assert len(world.spare.requests) == 1
        row = await row_of(session)
        assert (row.model, row.model_override) == ("scripted", None)
        assert await say(session, "next") == "re: next"


async def test_a_named_summariser_has_no_fallback(world, opened):
    world.summariser.otherwise = ModelError("billing", "No credit.")
    async with opened() as runtime:
        await fill(runtime.session(), 4)
        with pytest.raises(CompactionError, match="No credit"):
            await runtime.session().compact()
    assert (len(world.model.requests), world.spare.requests) == (4, [])


@pytest.mark.parametrize("settings", [{"mode": "safeguard"}, {"provider": "ours"}])
async def test_the_mid_turn_precheck_works_in_safeguard_mode(world, opened, settings):
    async def file(text: str) -> str:
        return "Filed."  # Nothing to shorten.

    def plugin(api):
        api.register_compaction_provider("ours", lambda request: SUMMARY)

    world.summariser.otherwise = AUDITED_SUMMARY
    world.model.script += [
        *[call("file", text=f"{n} {FILLER * 3}") for n in range(12)],
        "All read.",
    ]
    precheck = {"enabled": True}
    async with opened(
        tools=[file], plugins=[plugin], midTurnPrecheck=precheck, **settings
    ) as runtime:
        assert await say(runtime.session(), "read it all") == "All read."
    assert len(world.model.requests) == 13  # None overflowed.
    assert world.rows()[MAIN]["compactionCount"]
    assert bool(world.summariser.requests) == ("mode" in settings)


async def test_the_mid_turn_precheck_only_shortens_results_if_that_is_enough(world, opened):
    async def page(number: int) -> str:
        return FILLER * 3

    world.model.script += [*[call("page", number=n) for n in range(6)], "All read."]
    async with opened(tools=[page], midTurnPrecheck={"enabled": True}) as runtime:
        assert await say(runtime.session(), "read it all") == "All read."
        assert (len(world.model.requests), world.summariser.requests) == (7, [])


async def test_the_byte_guard_holds_up_no_turn_and_compacts_after_it(world, opened):
    world.model = ScriptedModel()
    world.seed(exchange(20, FILLER))
    settings = {"maxActiveTranscriptBytes": "20kb", "keepRecentTokens": 600}
    async with opened(truncateAfterCompaction=True, **settings) as runtime:
        await fill(runtime.session(), 2)
        assert (await path_of(runtime.session())).stat().st_size < 20 * 1024
    assert [SUMMARY in world.sent(number)[0] for number in (0, 1)] == [False, True]


async def test_a_compaction_copies_no_file(world, opened):
    async with opened() as runtime:
        await fill(session := runtime.session(), 4)
        await session.compact()
        assert list(world.folder.glob("*.jsonl*")) == [await path_of(session)]
        assert (await row_of(session)).compaction_count == 1


async def test_a_legacy_checkpoint_file_can_be_restored(world):
    snapshot = world.folder / "seeded.checkpoint.0b9c1a52-6f0e-4c53-9d55-3a1f6f1f8a10.jsonl"
    world.seed(exchange(4)).rename(snapshot)
    checkpoint = {
        "checkpointId": "c",
        "sessionKey": MAIN,
        "sessionId": "seeded",
        "createdAt": 1,
        "reason": "manual",
        "postCompaction": {"sessionId": "seeded"},
        "preCompaction": {"sessionId": "seeded", "sessionFile": str(snapshot), "leafId": "m3"},
    }
    world.seed([], compactionCheckpoints=[checkpoint])
    async with world.open() as runtime:
        await runtime.session().restore("c")
        assert await texts(runtime.session()) == ["m0", "m1", "m2", "m3"]


async def test_pruning_changes_the_request_and_not_the_transcript(world, opened):
    async def page() -> str:
        return FILLER * 4

    world.model.script += [call("page")]
    pruning = {"mode": "cache-ttl", "keepLastAssistants": 1, "softTrimRatio": 0.1}
    async with opened({"contextPruning": pruning}, tools=[page]) as runtime:
        await say(runtime.session(), "read")
        await trio.sleep(600)
        await say(runtime.session(), "later")
        assert FILLER * 4 in (await path_of(runtime.session())).read_text()
    assert len(world.sent()[2]) < len(world.sent(-2)[2]) / 2


# The memory flush


@pytest.mark.parametrize(
    ("access", "origin", "flushes"),
    [("rw", "person", 1), ("ro", "person", 0), ("none", "person", 0), ("rw", "heartbeat", 0)],
)
async def test_heartbeats_and_read_only_workspaces_have_no_flush(
    world, opened, access, origin, flushes
):
    async with opened({"sandbox": {"workspaceAccess": access}}, flush={}) as runtime:
        await fill(runtime.session(), 12, origin)
    row = world.rows()[MAIN]
    assert row["compactionCount"] == 1
    assert len(world.flusher.requests) == ("memoryFlushAt" in row) == flushes
    assert row.get("memoryFlushCompactionCount") == (0 if flushes else None)


async def test_a_named_flush_model_has_no_fallback(world, opened):
    world.flusher.otherwise = ModelError("billing", "No credit.")
    async with opened(flush={"forceFlushTranscriptBytes": "1kb"}) as runtime:
        await fill(runtime.session(), 1)
    assert (len(world.flusher.requests), len(world.model.requests)) == (1, 1)
    assert not world.spare.requests


async def test_the_built_in_flush_prompts_ask_for_silence(world, opened):
    async with opened(flush={"forceFlushTranscriptBytes": "1kb"}) as runtime:
        await fill(runtime.session(), 1)
    (request,) = world.flusher.requests
    assert "NO_REPLY" in request.system
    assert "NO_REPLY" in request.messages[-1].text
