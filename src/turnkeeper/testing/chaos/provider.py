"""The models and the tool of a trial. They keep a record, and fail as the seed says."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import trio

from turnkeeper.compaction.prompts import HEADINGS
from turnkeeper.errors import ModelError, ModelFault
from turnkeeper.models.health import PROBE_TEXT
from turnkeeper.models.model import Completion, ModelInfo, ModelRequest, StopReason
from turnkeeper.plugins.registry import CompactionRequest, ModelCall, Plugins, RefuseCall
from turnkeeper.testing.chaos.checker.ledger import (
    EVERY_SESSION,
    REASONING,
    UNFIT,
    Call,
    Said,
    Work,
    WorkKind,
    tags_in,
)
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.stage import InjectedError, Node, Stage
from turnkeeper.testing.chaos.waits import PLACE_AN_ORDER, Orders
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import tool
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
)

USE_A_TOOL = "use a tool"
POISON = "poison"
"""Every model answers 500 to a person's message that starts with this."""
WINDOW_TOKENS = 3000

_ERRORS: tuple[ModelFault, ...] = ("server_error", "unreachable", "auth", "billing", "bad_request")
_QUIET_SECONDS = (0.5, 2, 2, 12)
_summarising = ContextVar[str]("summarising")
_permitted = ContextVar[str | None]("permitted", default=None)


class Provider:
    def __init__(self, stage: Stage, node: Node) -> None:
        self._node = node
        self._stage, self._ledger, self._random = stage, stage.ledger, stage.random
        self.models = [_Model(name, self) for name in ("first", "second")]
        self._orders = Orders(stage, node, self.work)
        share = tool(name="share", parallel=True)(self.work)
        self.tools = [tool(self.work), share, *self._orders.tools]
        self._notes: dict[str, Call] = {}
        self._has_budget = "refused call" in stage.settings.rates

    async def instructions(self, context: ToolContext) -> str:
        """So that a request says whose it is."""
        return f"{context.session_key} {context.run_id} "

    def plugin(self, plugins: Plugins) -> None:
        async def before_compaction(request: CompactionRequest) -> None:
            _summarising.set(request.session_key)

        async def before_model_call(call: ModelCall) -> RefuseCall | None:
            refuses = self._stage.strikes("refused call", call.session_key)
            _permitted.set(None if refuses else call.model)
            return RefuseCall("over budget") if refuses else None

        plugins.on("before_compaction", before_compaction)
        if self._has_budget:
            plugins.on("before_model_call", before_model_call)

    async def work(self, context: ToolContext, tag: str) -> str:
        """Do something that must not be done twice."""
        stage, session = self._stage, context.session_key
        self._require_not_cancelled()
        if self._node.is_up:
            stage.witness.tool_began(tag)
        with self._working("tool", session, context.run_id, tag) as work:
            work.call_id = context.call_id
            context.progress("Working")
            is_slow = stage.strikes("slow tool", session)
            await trio.sleep(self._random.uniform(0, 8 if is_slow else 0.1))
            if stage.strikes("failing tool", session):
                raise InjectedError
            return f"[{tag}] {'data ' * self._random.choice((3, 3, 100, 1500))}"

    async def complete(
        self, model: str, request: ModelRequest, on_text: Callable[[str], None]
    ) -> Completion:
        if [message.text for message in request.messages] == [PROBE_TEXT]:
            return await self._answer_probe(model)
        self._require_not_cancelled()
        if self._has_budget:
            is_permitted = _permitted.get() == f"chaos/{model}"
            self._node.require(Promise.OWN_TROUBLE, is_permitted, "a call got past its hook")
            _permitted.set(None)
        await trio.lowlevel.checkpoint()
        kind: Literal["turn", "flush", "summary"] = "summary"
        if request.tools:
            kind = "turn" if any(each.name == "work" for each in request.tools) else "flush"
        session, key = request.system.split()[:2] if request.tools else (_summarising.get(), "")
        with self._working(kind, session, key, model) as work:
            work.request = list(map(_said, request.messages))
            tokens = 400 * bool(request.tools) + sum(each.tokens for each in request.messages)
            await self._maybe_fail(work, tokens)
            answer = {"turn": self._turn, "flush": self._flush, "summary": self._summary}[kind](
                work
            )
            return await self._say(work, answer, tokens, on_text)

    async def _say(
        self, work: Work, answer: str | list[ToolCall], tokens: int, on_text: Callable[[str], None]
    ) -> Completion:
        def strikes(fault: str) -> bool:
            return work.kind == "turn" and self._stage.strikes(fault, work.session)

        text, calls = (answer, []) if isinstance(answer, str) else ("", answer)
        work.tool_tags = tuple(call.arguments["tag"] for call in calls if "tag" in call.arguments)
        work.parallel_tags = {call.arguments["tag"] for call in calls if call.name == "share"}
        if work.tool_tags and self._random.random() < 0.5:
            text = f"Starting {work.tool_tags[0]}."
        written = f"{REASONING}\n<final>{text}</final>" if strikes("markup") else text
        for piece in (written[:4], written[4:]):
            await trio.sleep(self._random.uniform(0, self._stage.settings.model_seconds))
            on_text(piece)
        stop: StopReason = "toolUse" if calls else "length" if text.endswith(UNFIT) else "stop"
        if strikes("unfinished message"):
            work.is_whole = False
            stop = "length" if calls and self._random.random() < 0.7 else "interrupted"
            work.fault = "output_limit" if stop == "length" else "server_error"
        work.answer = None if stop == "interrupted" else text
        said = [Text(written)] if written else []
        usage = Usage(tokens, 10 if calls else len(text) // 4)
        work.billed_tokens = usage.input + usage.output
        return Completion((*said, *calls), stop, usage)

    async def _answer_probe(self, model: str) -> Completion:
        await trio.lowlevel.checkpoint()
        with self._working("probe", EVERY_SESSION, "", model) as work:
            await self._fail_if_out(work)
            await trio.sleep(self._random.uniform(0, self._stage.settings.model_seconds))
            work.answer, work.billed_tokens = "OK", 4
            return Completion((Text("OK"),), "stop", Usage(3, 1))

    def _require_not_cancelled(self) -> None:
        """Trio would stop the call anyway, but one that does not wait first would have acted."""
        is_cancelled = self._node.is_up and trio.current_effective_deadline() == -float("inf")
        self._node.require(Promise.ABORT_WINS, not is_cancelled, "a call began after its abort")

    @contextmanager
    def _working(self, kind: WorkKind, session: str, key: str, name: str) -> Iterator[Work]:
        self._node.process.require_alive()
        if key:
            self._ledger.run_of(session, key)
        tick = self._ledger.note(f"{kind} call {session} {key} {name}")
        work = Work(kind, session, key, name, tick, trio.current_time(), self._node.process.pid)
        self._ledger.work.append(work)
        try:
            yield work
        except (ModelError, InjectedError) as error:
            fault = error.kind if isinstance(error, ModelError) else "internal"
            work.fault = work.fault or fault
            raise
        finally:
            work.ended_seconds = trio.current_time()
            self._ledger.note(
                f"{kind} call at {tick} ended: {work.fault or tags_in(work.answer or '')}"
            )

    async def _fail_if_out(self, work: Work) -> None:
        """The faults of a model as a whole, which a probe meets too."""
        if outage := self._stage.outage_of(work.name):
            await trio.sleep(2 if outage.result == "timeout" else 0.01)
            work.outage = outage
            raise ModelError(outage.result, "The provider is out.")
        if self._stage.strikes("429", EVERY_SESSION, max(_QUIET_SECONDS) + 1):
            await trio.sleep(0.01)
            work.quiet_seconds = self._random.choice(_QUIET_SECONDS)
            raise ModelError("rate_limit", "Slow down.", retry_after_seconds=work.quiet_seconds)

    async def _maybe_fail(self, work: Work, tokens: int) -> None:
        await self._fail_if_out(work)
        strikes, session = self._stage.strikes, work.session
        if tokens > WINDOW_TOKENS or strikes("overflow", session):
            work.fault = "overflow"
            raise ModelError("overflow", "The request is too long.", attempted_tokens=tokens)
        last = work.request[-1]
        if (work.kind, last.role) == ("turn", "user") and POISON in last.text[:40]:
            raise ModelError("server_error", "The provider cannot take this message.")
        if strikes("provider error", session):
            await trio.sleep(self._random.uniform(0, 0.2))
            if self._random.random() < 0.1:
                raise InjectedError
            raise ModelError(self._random.choice(_ERRORS), "The provider is at fault.")
        if work.kind == "turn" and strikes("filter", session):
            work.fault = "filtered"
            raise ModelError("bad_request", "The input was flagged.", filtered=True)
        if strikes("hung model", session):
            await trio.sleep_forever()

    def _turn(self, work: Work) -> str | list[ToolCall]:
        last, chance, session = work.request[-1], self._random.random(), work.session
        may_order = self._orders.tools and not self._stage.is_calm
        if may_order and last.role == "user" and f"] {PLACE_AN_ORDER}" in last.text[:40]:
            return [self._orders.call(work) for _ in range(1 + (chance < 0.2))]
        if USE_A_TOOL in last.text[:40] or (last.role == "tool" and chance < 0.2):
            tags = [
                self._ledger.new_tag("t", session) for _ in range(self._random.choice((1, 2, 4)))
            ]
            names = self._random.choices(("work", "share"), (1, 2), k=len(tags))
            calls = [
                ToolCall(f"call-{t}", name, {"tag": t}) for t, name in zip(tags, names, strict=True)
            ]
            if may_order and self._random.random() < 0.2:
                calls.insert(self._random.randrange(len(calls) + 1), self._orders.call(work))
            return calls
        if last.role == "user" and chance < 0.06:
            tick = self._ledger.ask("search", session).asked
            if chance < 0.03:
                return [ToolCall(f"call-{tick}", "memory_read", {})]
            return [ToolCall(f"call-{tick}", "history_search", {"query": "words"})]
        if chance > 0.93:
            return "NO_REPLY"
        return f"[{self._ledger.new_tag('r', session)}] {'well ' * self._random.choice((1, 30))}so"

    def _flush(self, work: Work) -> str | list[ToolCall]:
        if (last := work.request[-1]).role == "tool":
            if last.text.startswith("Saved"):
                self._ledger.tell(self._notes[last.call_ids[0]])
            return "NO_REPLY"
        tag = self._ledger.new_tag("n", work.session)
        self._notes[f"call-{tag}"] = self._ledger.ask("memory note", work.session, tag)
        return [ToolCall(f"call-{tag}", "memory_append", {"text": f"[{tag}]"})]

    def _summary(self, work: Work) -> str:
        material = work.request[0].text
        tags = "".join(dict.fromkeys(f"[{tag.upper()}] " for tag in tags_in(material)))
        headings = [f"## {heading}\n" for heading in HEADINGS if f"## {heading}" in material]
        summary = f"{''.join(headings)}Covers {tags}"
        if not self._stage.strikes("bad summary", work.session):
            return summary
        cut_off, too_long = summary[: len(summary) // 2], f"{UNFIT} {'and ' * WINDOW_TOKENS}"
        return self._random.choice((" ", f"{cut_off} {UNFIT}", f"{summary} {too_long}"))


class _Model:
    def __init__(self, name: str, provider: Provider) -> None:
        self.info = ModelInfo("chaos", name, context_window=WINDOW_TOKENS)
        self._provider = provider

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        return await self._provider.complete(self.info.id, request, on_text)


def _said(message: Message) -> Said:
    if isinstance(message, ToolResultMessage):
        return Said("tool", message.text, (message.tool_call_id,))
    if isinstance(message, AssistantMessage):
        return Said("assistant", message.text, tuple(call.id for call in message.tool_calls))
    return Said("user", message.text, ())
