"""No strict stand-in refuses a request, whatever the conversation and whichever models share it."""

import base64
import importlib
import itertools
import random
import threading
from typing import Literal

import msgspec
import pytest
import trio

import turnkeeper
from tests.mock_provider import Fail, Say
from tests.models.setting import FIND, ask, catalog_of, said_by
from tests.vendors.checks import complaints
from tests.vendors.stand_ins import MODELS, open_stand_ins
from turnkeeper.models.model import ToolSpec
from turnkeeper.sessions.patch import THINKING_LEVELS
from turnkeeper.transcript.messages import Document, Image, Text, ToolResultMessage, UserMessage

PDF = Document(base64.b64encode(b"%PDF-1.4 /Type /Page").decode(), "application/pdf", "bill.pdf")
NOTE = Document(base64.b64encode(b"Pay by Friday.").decode(), "text/plain", "note.txt")
WITH_SDKS = pytest.param(True, marks=pytest.mark.vendors, id="SDKs")


class Line(msgspec.Struct):
    kind: Literal["nail", "screw"]
    size: tuple[int, int]
    parts: "list[Line]" = []
    note: str | None = None


class Triage(msgspec.Struct):
    urgency: Literal[1, 2, 3]
    tags: list[str] = []
    reason: str | None = None


def picture(number, kind="png"):
    start = {"png": b"\x89PNG\r\n\x1a\n", "gif": b"GIF89a"}[kind]
    return Image(base64.b64encode(b"%b%d" % (start, number)).decode(), f"image/{kind}")


@pytest.fixture
def stand_ins(request, monkeypatch):
    has_sdks = request.node.get_closest_marker("vendors")
    sdk_types = importlib.import_module("tests.vendors.sdk_types") if has_sdks else None
    with open_stand_ins(monkeypatch, sdk_types) as stand_ins:
        yield stand_ins
        stand_ins.assert_nothing_was_refused()


class Conversation:
    """One session of a real runtime, and the script of whichever model answers it."""

    def __init__(self, stand_ins, seed):
        self.random = random.Random(seed)
        self.steps, self.down, self.prompt = [], set(), "You sell nails."
        self.started = trio.Event()
        self.chain = self.random.sample(MODELS, 4)
        model = {"primary": self.chain[0], "fallbacks": self.chain[1:]}
        defaults = {"model": model, "compaction": {"keepRecentTokens": 150}}
        self.config = {
            "models": {"providers": stand_ins.providers()},
            "agents": {"defaults": defaults},
        }
        stand_ins.respond_with(self.respond)

    def open_runtime(self, path):
        def order(lines: list[Line], rush: bool = False) -> str:
            """Place an order."""
            return "Placed."

        def photograph() -> Image:
            """Show the shelf."""
            return picture(self.random.randrange(999))

        def invoice() -> Document:
            """Fetch the invoice."""
            return PDF

        async def linger() -> str:
            """Take long."""
            self.started.set()
            await trio.sleep_forever()

        @turnkeeper.tool(approval=True)
        def refund() -> Image:
            """Pay back, and show the receipt."""
            return picture(0)

        tools = [order, photograph, invoice, linger, refund]
        return turnkeeper.open_runtime(
            path, config=self.config, tools=tools, instructions=lambda _: self.prompt
        )

    def respond(self, body):
        if any(ref.endswith(body["model"]) for ref in self.down):
            return Fail(402, "Insufficient balance.")
        if self.steps and body.get("tools"):
            return self.steps.pop(0)
        return self.say("They talked about nails.")

    def say(self, text="", calls=(), **options):
        thinking = self.random.choice(["", "Let me see.", "Let me see."])
        return Say(text, list(calls), thinking=thinking, **options)

    def calls(self, *names):
        return self.say(self.random.choice(["", "One moment."]), [(name, {}) for name in names])

    async def turn(self, session, *steps, **options):
        self.steps = list(steps)
        await (await session.send("Tell me about nails. " * 8, **options)).reply()

    async def use_tools(self, session):
        names = ["order", "photograph", "invoice", "", "no such.tool"]
        steps = [self.random.sample(names, self.random.randint(1, 3)) for _ in range(2)]
        await self.turn(session, *(self.calls(*step) for step in steps))

    async def wait(self, session):
        """The runtime's own `wait_outcome` call follows a reply, or a summary, or a new model."""
        await self.turn(session, self.calls("refund"))
        await self.random.choice([self.turn, self.compact, self.switch, self.think])(session)
        waits = self.runtime.waits
        for wait in await waits.list():
            self.steps = self.random.choice([[], [self.calls("photograph")]])
            await (await self.random.choice([waits.approve, waits.deny])(wait)).reply()

    async def show_pictures(self, session):
        kinds = self.random.choices(["png", "png", "gif"], k=self.random.randint(1, 4))
        await self.turn(session, images=[picture(self.random.randrange(999), k) for k in kinds])

    async def overhear(self, session):
        await (await session.send("Just so you know.", respond=False)).outcome()

    async def abort_a_reply(self, session):
        hold = threading.Event()
        self.steps = [self.say("Half of", hold=hold)]
        run = await session.send("Go on.")
        await anext(run.stream())
        await run.abort()
        hold.set()

    async def abort_a_tool(self, session):
        self.steps, self.started = [self.calls("photograph", "linger", "order")], trio.Event()
        run = await session.send("Go on.")
        await self.started.wait()
        await run.abort()

    async def be_cut_off(self, session):
        await self.turn(session, self.say("First,", [("order", {})], cut_off=True))

    async def compact(self, session):
        await session.compact()

    async def switch(self, session):
        await session.patch(model=self.random.choice(MODELS))

    async def fall_back(self, session):
        await session.patch(model=None)
        self.down = set(self.chain[: self.random.randint(1, 3)])
        await self.use_tools(session)
        self.down = set()

    async def think(self, session):
        await session.patch(thinking_level=self.random.choice([None, *THINKING_LEVELS]))

    async def change_prompt(self, session):
        self.prompt += " Be brief."


MOVES = {
    Conversation.turn: 2,
    Conversation.use_tools: 5,
    Conversation.wait: 3,
    Conversation.show_pictures: 2,
    Conversation.overhear: 1,
    Conversation.abort_a_reply: 1,
    Conversation.abort_a_tool: 1,
    Conversation.be_cut_off: 1,
    Conversation.compact: 2,
    Conversation.switch: 4,
    Conversation.fall_back: 1,
    Conversation.think: 3,
    Conversation.change_prompt: 1,
}


@pytest.mark.vendors
@pytest.mark.parametrize("ref", MODELS)
async def test_a_model_that_thinks_accepts_the_outcome_of_a_wait(tmp_path, stand_ins, ref):
    talk = Conversation(stand_ins, 0)
    async with talk.open_runtime(tmp_path) as runtime:
        session = runtime.session("ada")
        await session.patch(model=ref, thinking_level="high")
        await talk.turn(
            session, Say("", [("refund", {})], thinking="Hm."), Say("Asked.", thinking="Hm.")
        )
        talk.steps = [Say("", [("photograph", {})], thinking="Hm."), Say("Done.", thinking="Hm.")]
        for wait in await runtime.waits.list():
            assert (await (await runtime.waits.approve(wait)).reply()).text == "Done."
        assert not talk.steps
        await talk.turn(session)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.vendors) for seed in range(1, 11))]
)
async def test_a_seeded_conversation_is_never_refused(tmp_path, stand_ins, seed):
    talk = Conversation(stand_ins, seed)
    for _ in range(2):  # The second runtime reads what the first stored.
        async with talk.open_runtime(tmp_path) as runtime:
            session, talk.runtime = runtime.session("ada"), runtime
            await talk.use_tools(session)
            for move in talk.random.choices(list(MOVES), list(MOVES.values()), k=25):
                with trio.fail_after(15):
                    await move(talk, session)
                stand_ins.assert_nothing_was_refused()
    assert sum(bool(server.requests) for server in stand_ins.servers.values()) > 2


@pytest.mark.vendors
async def test_any_model_takes_over_a_tool_loop_from_any_other(stand_ins):
    catalog, agent = catalog_of(stand_ins.providers())
    stand_ins.respond_with(lambda _: Say("Looking.", [("find", {}), ("find", {})], thinking="Hmm."))
    for refs in itertools.permutations(MODELS, 2):
        history = [UserMessage("hi")]
        for ref in (*refs, refs[0]):
            model = catalog.resolve(ref, agent)
            said = await ask(model, *history, tools=[FIND], thinking_level="high")
            history.append(said_by(model, *said.content))
            history += [ToolResultMessage("ok", call.id) for call in history[-1].tool_calls]
    await catalog.aclose()
    assert len(history) == 10


@pytest.mark.parametrize("sdks", [False, WITH_SDKS])
async def test_every_setting_is_sent_in_a_form_that_passes_or_is_reported(stand_ins, sdks):
    catalog, agent = catalog_of(stand_ins.providers())
    stand_ins.respond_with(lambda _: "Fine.")
    tool = ToolSpec("order", "Order.", msgspec.json.schema(Line))
    settings = {
        "temperature": 0.25,
        "tool_choice": "order",
        "output_schema": msgspec.json.schema(Triage),
    }
    spelt = {
        "temperature": [b'"temperature":0.25'],
        "tool_choice": [b'"tool_choice"'],
        "output_schema": [b'"json_schema"', b'"format":{'],
    }
    levels = [None, *THINKING_LEVELS] if sdks else [None, "off", "max"]
    for ref, level, name in itertools.product(MODELS, levels, settings):
        options = {name: settings[name], "thinking_level": level, "max_output_tokens": 4000}
        message = UserMessage((Text("hi"), PDF, NOTE))
        said = await ask(catalog.resolve(ref, agent), message, tools=[tool], **options)
        raw = stand_ins.server_of(ref).raw_requests[-1]
        assert any(each in raw for each in spelt[name]) != (name in said.left_out), (ref, level)
        assert (PDF.data.encode() in raw) != ("documents" in said.left_out), ref
        assert (b"The PDF bill.pdf was left out" in raw) == ("documents" in said.left_out), ref
        assert b"Pay by Friday." in raw
    await catalog.aclose()


CALL = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
TOOL_TURN = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
]


@pytest.mark.parametrize("vendor", ["google", "deepseek", "moonshot", "mistral", "openrouter"])
def test_a_stand_in_refuses_a_request_that_only_openai_would_take(vendor):
    body = {"model": "m", "messages": TOOL_TURN}
    assert not list(complaints(None, "openai-completions", body, {}))
    assert list(complaints(vendor, "openai-completions", body, {}))


@pytest.mark.vendors
@pytest.mark.parametrize("vendor", ["openai", "groq", "mistral"])
def test_the_sdks_types_refuse_unknown_keys_wrong_values_and_missing_ones(vendor):
    check = importlib.import_module("tests.vendors.sdk_types").request_complaints
    body = {"model": "m", "stream": True, "messages": TOOL_TURN}
    assert not check(vendor, "openai-completions", body)
    for change in (
        {"unknown": 1},
        {"temperature": "warm"},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "txt", "text": "hi"}]}]},
    ):
        assert check(vendor, "openai-completions", body | change)
