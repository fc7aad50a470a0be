import pytest
import trio

import turnkeeper
from tests.world import MAIN, defaults, lines, path_of, row_of, say, texts
from turnkeeper import Inbound, InvalidRequestError, RunFailedError, Sender, ToolContext, events
from turnkeeper.models.model import Completion
from turnkeeper.testing import call
from turnkeeper.transcript.messages import Text, Usage


async def test_a_conversation_continues_after_a_restart(world):
    async with world.open() as runtime:
        assert await say(runtime.session(), "one") == "re: one"
    async with world.open() as runtime:
        assert await say(runtime.session(MAIN), "two") == "re: two"
    assert world.sent() == ["one", "re: one", "two"]
    assert world.rows()[MAIN]["status"] == "done"


@pytest.mark.files
async def test_files_are_private_and_in_openclaws_format(world):
    async with world.open() as runtime:
        await say(runtime.session(), "hi", idempotency_key="k")
        for path in (world.state, *world.state.rglob("*")):
            assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path
    row = world.rows()[MAIN]
    header, owner, asked, answered = lines(row["sessionFile"])
    assert (header["type"], header["version"], header["id"]) == ("session", 3, row["sessionId"])
    assert (owner["parentId"], owner["data"]) == (None, {"sessionKey": MAIN})
    assert (asked["parentId"], answered["parentId"]) == (owner["id"], asked["id"])
    assert asked["message"]["idempotencyKey"] == "k:user"
    assert answered["message"]["content"] == [{"type": "text", "text": "re: hi"}]
    assert answered["message"]["usage"]["cost"]["total"] == 0


async def test_a_reply_streams_in_pieces(world):
    world.model.script.append("The quick brown fox jumps over the lazy dog.")
    world.model.seconds = 1
    async with world.open() as runtime:
        pieces = [piece async for piece in (await runtime.session().send("go")).stream()]
    assert len(pieces) > 3
    assert "".join(pieces) == "The quick brown fox jumps over the lazy dog."


async def test_messages_sent_at_once_run_in_order(world):
    world.model.seconds = 1
    async with world.open() as runtime:
        session = runtime.session()
        runs = [await session.send(str(n)) for n in range(30)]
        assert [(await run.reply()).text for run in runs] == [f"re: {n}" for n in range(30)]
        assert (await texts(session))[::2] == [str(n) for n in range(30)]


async def test_a_tool_knows_who_asks_and_the_model_does_not(world):
    @turnkeeper.tool
    async def find_order(context: ToolContext, number: int) -> dict:
        """Look up an order."""
        return {"for": context.sender.id, "shop": context.metadata["shop"], "number": number}

    world.model.script += [call("find_order", number="7"), "It has shipped."]
    async with world.open(tools=[find_order]) as runtime:
        reply = await say(runtime.session(), "where?", sender="u1", metadata={"shop": "north"})
    assert reply == "It has shipped."
    assert world.sent()[-1] == '{"for":"u1","shop":"north","number":7}'
    spec = world.model.requests[0].tools[0]
    assert (spec.name, list(spec.parameters["properties"])) == ("find_order", ["number"])


async def test_speakers_are_named_in_groups_only(world):
    async with world.open() as runtime:
        sender = Sender("17", "Night\nOwl")
        await say(runtime.route(Inbound("telegram", "-5", "group")), "hi", sender=sender)
        await say(runtime.route(Inbound("telegram", "17")), "hi", sender=sender)
    assert (world.sent(0), world.sent(1)) == (["Night Owl: hi"], ["hi"])


async def test_the_operators_files_reach_only_the_main_session(world):
    workspace = world.state / "workspace"
    workspace.mkdir(parents=True)
    (workspace / "SOUL.md").write_text("\ufeffBe brief.")
    (workspace / "USER.md").write_text("The door code is 4711.")
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
        await say(runtime.route(Inbound("telegram", "17")), "hi")
    own, other = (request.system for request in world.model.requests)
    assert "Be brief." in own
    assert "4711" in own
    assert "Be brief." in other
    assert "4711" not in other


async def test_instructions_may_depend_on_the_run(world):
    async with world.open(instructions=lambda run: f"Serve {run.sender.id}.") as runtime:
        await say(runtime.session(), "hi", sender="u1")
    assert world.model.requests[0].system == "Serve u1.\n\nToday is Saturday, 2027-01-02."


async def test_a_denied_tool_is_neither_offered_nor_run(world):
    ran = []

    async def wipe() -> None:
        ran.append(True)

    world.model.script += [call("wipe"), "I cannot."]
    async with world.open({"tools": {"deny": ["wi*"]}}, tools=[wipe]) as runtime:
        await say(runtime.session(), "wipe it")
    assert not ran
    assert "wipe" not in [tool.name for tool in world.model.requests[0].tools]


async def test_the_context_is_the_last_call_and_only_billing_is_summed(world):
    def calling(prompt):
        blocks = (turnkeeper.transcript.messages.ToolCall(f"c{prompt}", "memory_read", {}),)
        return Completion(blocks, "toolUse", Usage(prompt, 10))

    world.model.script += [calling(n) for n in range(40_000, 44_000, 1000)]
    world.model.script.append(Completion((Text("done"),), "stop", Usage(2000, 10, 42_000)))
    async with world.open() as runtime:
        await say(runtime.session(), "go")
        row = await row_of(runtime.session())
        assert (await runtime.session().context()).size().tokens == 44_010
    assert (row.total_tokens, row.total_tokens_fresh) == (44_000, True)
    assert (row.input_tokens, row.cache_read, row.output_tokens) == (168_000, 42_000, 50)


async def test_absent_usage_is_an_estimate_marked_as_such(world):
    world.model.script.append(Completion((Text("hello"),)))
    async with world.open() as runtime:
        await say(runtime.session(), "word " * 400)
        row = await row_of(runtime.session())
    assert row.total_tokens > 400
    assert row.total_tokens_fresh is False


async def test_silence_is_not_an_error_and_nothing_streams(world):
    world.model.script.append("**NO_REPLY**")
    async with world.open() as runtime:
        reply = await (await runtime.session().send("anyone?")).reply()
        assert await texts(runtime.session()) == ["anyone?"]
    assert (reply.text, reply.silent) == ("", True)
    assert not world.of_type(events.TextStreamed)


async def test_awkward_unicode_survives_a_tool_and_a_restart(world):
    async def odd() -> str:
        return "a\u2028b\u2029c\x85d \ud83e"

    world.model.script += [call("odd"), "half \ud83e"]
    async with world.open(tools=[odd]) as runtime:
        await say(runtime.session(), "lone \udc00", metadata={"k": "\ud83e"})
    async with world.open() as runtime:
        await say(runtime.session(), "again")
    assert world.sent() == [
        "lone \ufffd",
        "",
        "a\u2028b\u2029c\x85d \ufffd",
        "half \ufffd",
        "again",
    ]


@pytest.mark.parametrize(
    ("key", "text", "options", "cause"),
    [
        ("../../x", "hi", {}, "not a path"),
        ("agent:../x:main", "hi", {}, "not a path"),
        ("k" * 513, "hi", {}, "512"),
        ("a\nb", "hi", {}, "control character"),
        ("agent:ghost:main", "hi", {}, "no agent 'ghost'"),
        ("main", " \n", {}, "blank"),
        ("main", "a\0b", {}, "null bytes"),
        ("main", "hi", {"idempotency_key": 42}, "idempotency key"),
        ("main", "hi", {"metadata": {"x": object()}}, "JSON"),
        ("main", "hi", {"sender": Sender(17)}, "sender.id"),
    ],
)
async def test_bad_input_is_refused_by_name_and_leaves_nothing(world, key, text, options, cause):
    async with world.open() as runtime:
        with pytest.raises(InvalidRequestError, match=cause):
            await runtime.session(key).send(text, **options)
    assert not (world.state / "agents").exists()


async def test_a_turn_has_a_deadline(world):
    world.model.seconds = 100
    async with world.open(defaults(timeoutSeconds=5)) as runtime:
        with pytest.raises(RunFailedError, match="after 5 s"):
            await say(runtime.session(), "slow")


async def test_an_endless_tool_loop_is_ended(world):
    world.model.otherwise = lambda _: call("memory_read", date=str(len(world.model.requests)))
    async with world.open() as runtime:
        with pytest.raises(RunFailedError, match="200 times"):
            await say(runtime.session(), "go")


async def test_reading_starts_no_actor_and_changes_nothing(world):
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
    before = world.store.read_bytes()
    async with world.open() as runtime:
        assert await runtime.session("other").info() is None
        assert await texts(runtime.session("other")) == []
        assert await texts(runtime.session()) == ["hi", "re: hi"]
        assert (await runtime.sessions()).total == 1
        assert not runtime._supervisor.sessions
    assert world.store.read_bytes() == before


async def test_no_more_turns_run_at_once_than_are_allowed(world):
    world.model.seconds = 1
    async with world.open(defaults(maxConcurrent=2)) as runtime:
        started = trio.current_time()
        for run in [await runtime.session(f"s{n}").send("hi") for n in range(6)]:
            await run.reply()
        assert trio.current_time() - started == pytest.approx(3)


@pytest.mark.files
async def test_a_deleted_transcript_starts_again(world):
    async with world.open() as runtime:
        await say(runtime.session(), "one")
        (path := await path_of(runtime.session())).unlink()
        await say(runtime.session(), "two")
    assert world.sent() == ["two"]
    assert lines(path)[0]["type"] == "session"
