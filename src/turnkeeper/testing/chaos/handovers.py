"""Seeded trials of work that is handed over: to sub-agents, and to a colleague who takes a chat.

Customers write, and the model gives tasks to agents that give tasks to others. Staff pause, reply,
hand back, abort, erase and approve. Runtimes are killed, lose power and are restarted, and the
children's model has an outage that outlasts the sub-agent's time-out.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from turnkeeper.errors import InvalidRequestError, ModelError, TurnkeeperError
from turnkeeper.models.model import Completion, ModelRequest
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.sessions.routing import Inbound
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos.checker.handovers import (
    CALLS,
    CHILDS_WORDS,
    Move,
    Record,
    Work,
    check_handovers,
)
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.focused import FocusedTrial, run_focused
from turnkeeper.testing.chaos.stage import Node, current_node
from turnkeeper.testing.chaos.trial import Report
from turnkeeper.testing.machine import Step
from turnkeeper.testing.model import ScriptedModel
from turnkeeper.testing.simulation import STATE_DIR, Fault, Simulation
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import tool
from turnkeeper.tools.subagent import subagent
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)

if TYPE_CHECKING:
    from turnkeeper.testing.postgres.server import SimulatedServer

T = TypeVar("T")

_MOVES = 40
_MOST_CRASHES = 2
"""A run that three crashes interrupt is given up, which is not what this trial is about."""
_TIMEOUT_SECONDS = 120
_PATIENCE_SECONDS = 1500
_AGENTS = ("research", "archive")


def run_handover_seed(seed: int, nodes: int = 1) -> Report:
    return run_focused(seed, partial(_Trial, nodes=nodes))


class _Trial(FocusedTrial):
    def __init__(self, simulation: Simulation, nodes: int) -> None:
        self._simulation, self.random = simulation, simulation.random
        super().__init__()
        self.record = Record(grace_seconds=0.5 if nodes == 1 else 4)
        self.numbers, self.outage_ends = count(1), 0.0
        self._nodes = [Node(simulation, self.verdict) for _ in range(nodes)]
        self._serving: dict[Node, Runtime] = {}
        self._server: SimulatedServer | None = None
        self._chats = ["u1", "u2"]
        self._turns = defaultdict[str, trio.StrictFIFOLock](trio.StrictFIFOLock)
        agents = [{"id": name, "model": "chaos/child"} for name in _AGENTS]
        defaults = {"model": "chaos/parent", "maxConcurrent": self.random.choice((1, 16))}
        mode = self.random.choice(("followup", "collect", "steer", "interrupt"))
        self.counts_calls = mode != "steer"  # A steered message hides where its run began.
        self._options: dict[str, Any] = {
            "drain_seconds": 1,
            "config": {
                "agents": {"defaults": defaults, "list": [{"id": "main"}, *agents]},
                "messages": {"queue": {"mode": mode}},
            },
        }
        simulation.latency_seconds = self.random.choice((0, 0.005))

    async def play(self) -> None:
        with ExitStack() as database, trio.move_on_after(_PATIENCE_SECONDS) as patience:
            if len(self._nodes) > 1:
                self._start_database(database)
            async with open_services() as nursery:
                for node in self._nodes:
                    nursery.start_soon(self._serve, node)
                await self._make_moves()
                await self._settle()
        if self.verdict.require(Promise.OWN_TROUBLE, not patience.cancelled_caught, "it hung"):
            check_handovers(self.record, self.verdict)

    def _start_database(self, stack: ExitStack) -> None:
        from turnkeeper.testing.postgres.client import URL, connecting_to
        from turnkeeper.testing.postgres.server import SimulatedServer

        self._server = stack.enter_context(closing(SimulatedServer()))
        stack.enter_context(connecting_to(self._server, self._simulation))
        self._options["database"] = URL

    async def _serve(self, node: Node) -> None:
        current_node.set(node)
        while True:
            options = self._options | _Program(self, node).options()
            with suppress(ProcessLookupError, TurnkeeperError):
                async with self._simulation.open_runtime(disk=node.disk, **options) as runtime:
                    self._serving[node] = runtime
                    try:
                        async with open_services() as adapter:
                            adapter.start_soon(self._adapt, node, runtime)
                            await node.stop.wait()
                    finally:
                        del self._serving[node]
            node.process.kill()
            await trio.sleep(self.random.uniform(0.01, 3))
            node.renew()

    async def _adapt(self, node: Node, runtime: Runtime) -> None:
        while True:
            with suppress(TurnkeeperError):
                async for each in (deliveries := runtime.deliveries()):
                    if node.is_up:
                        got = (each.route.peer, each.text, each.sender.id if each.sender else None)
                        self.record.deliveries[each.id] = got
                    await deliveries.confirm(each)
            await trio.sleep(1)

    async def _ask(self, action: Callable[[Runtime], Awaitable[T]]) -> T:
        """Through any node, again and again until one that is still alive has answered."""
        while True:
            node = self.random.choice(self._nodes)
            process, runtime = node.process, self._serving.get(node)
            if runtime and process.alive:
                try:
                    with trio.move_on_after(30):
                        result = await action(runtime)
                        if process.alive:
                            return result
                except InvalidRequestError:
                    raise
                except TurnkeeperError as error:
                    self.note(f"refused: {error}")
            await trio.sleep(0.2)

    async def _make_moves(self) -> None:
        optional = {"say": 3, "abort": 2, "erase": 1, "approve": 3, "outage": 1, "restart": 1}
        weights = {"send": 12, **{m: n for m, n in optional.items() if self.random.random() < 0.7}}
        if self.random.random() < 0.6:
            weights |= {"pause": 2, "hand back": 4}
        crashes_at = self.random.sample(range(_MOVES), self.random.randint(0, _MOST_CRASHES))
        async with trio.open_nursery() as nursery:
            moves = self.random.choices(list(weights), list(weights.values()), k=_MOVES)
            for number, kind in enumerate(moves):
                await trio.sleep(self.random.choice((0, 0.1, 1, 4)) * self.random.random())
                if number in crashes_at:
                    strike = partial(self._strike, self.random.choice(("kill", "power-cut")))
                    self._simulation.at_step(self.random.randrange(120), strike)
                if kind == "outage" and not self.faults["outage"]:
                    self.faults["outage"] += 1
                    seconds = self.random.choice((5, 5, 2 * _TIMEOUT_SECONDS))
                    self.outage_ends = trio.current_time() + seconds
                    self.note(f"outage for {seconds} s")
                elif kind == "restart":
                    self.faults["clean stop"] += 1
                    self.note("clean stop")
                    self.random.choice(self._nodes).stop.set()
                elif kind == "approve":
                    nursery.start_soon(self._ask, self._approve)
                elif kind != "outage":
                    nursery.start_soon(self._move, kind, self.random.randrange(len(self._chats)))

    def _strike(self, fault: Fault, step: Step) -> None:
        self.note(f"{fault} of {step.pid} at {step.action} {step.path}")
        self.faults[fault.replace("-", " ")] += 1
        if self._server and fault == "power-cut":
            self._server.crash(0)
        self._simulation.strike(fault, step)

    async def _approve(self, runtime: Runtime) -> None:
        for wait in await runtime.waits.list():
            is_chats = ":subagent:" not in wait.session_key
            self.verdict.require(Promise.DURABLE, is_chats, f"{wait.id} can reach nobody")
            with suppress(InvalidRequestError):  # It was cancelled just now.
                await runtime.waits.approve(wait.id)

    async def _move(self, kind: Any, place: int) -> None:
        async with self._turns[str(place)]:
            chat, tag = self._chats[place], f"{kind[:2]}{next(self.numbers)}"
            self.record.moves.append(move := Move(kind, chat, tag, trio.current_time()))
            self.note(f"{kind} {chat} {tag}")
            await self._ask(partial(_make, move))
            move.told = trio.current_time()
            self.note(f"told {kind} {chat} {tag}")
            if kind == "erase":  # Another customer comes, so that no secret is written again.
                self._chats[place] = f"u{next(self.numbers) + 2}"

    async def _settle(self) -> None:
        self._simulation.disarm()
        for move in self.record.moves:
            if move.kind in ("send", "say"):
                await self._ask(partial(_read_outcome, move))
        while await self._ask(lambda runtime: runtime.storage.unfinished_runs()):  # noqa: ASYNC110
            await trio.sleep(1)
        await trio.sleep(10)  # For the deliveries.
        for chat in dict.fromkeys(move.chat for move in self.record.moves):
            self.record.histories[chat] = await self._ask(partial(_read_history, chat))
        if server := self._server:
            tables = repr([server.select(f"SELECT * FROM {name}") for name in ("runs", "waits")])
            self.record.stored = b"".join([tables.encode(), *server.transcripts.values()])
        else:
            self.record.stored = b"".join(self._simulation.files.under(STATE_DIR).values())


async def _make(move: Move, runtime: Runtime) -> None:
    session = runtime.route(Inbound("slack", move.chat))
    match move.kind:
        case "send":
            text, metadata = f"[{move.tag}] The secret of {move.chat}.", {"tag": move.tag}
            await session.send(text, sender=move.chat, metadata=metadata, idempotency_key=move.tag)
        case "say":
            await session.say(f"[{move.tag}] Ana here.", sender="ana", idempotency_key=move.tag)
        case "pause" | "hand back":
            await session.patch(paused=move.kind == "pause")
        case "abort":
            await session.abort()
        case "erase":
            await session.erase()


async def _read_outcome(move: Move, runtime: Runtime) -> None:
    if run := await runtime.find_run(move.tag, runtime.route(Inbound("slack", move.chat)).key):
        outcome = await run.outcome()
        move.status, move.text = outcome.status, outcome.text
        move.counted_calls = outcome.usage.output if outcome.usage else 0


async def _read_history(chat: str, runtime: Runtime) -> list[str]:
    history = await runtime.route(Inbound("slack", chat)).history(10_000)
    return [message.text for message in history.messages]


class _Program:
    """The models and tools of one life of one node. Each model call uses one token of output."""

    def __init__(self, trial: _Trial, node: Node) -> None:
        self._trial, self._random, self._process = trial, trial.random, node.process

    def options(self) -> dict[str, Any]:
        names = ("parent", "child")
        agents = [subagent(name, timeout_seconds=_TIMEOUT_SECONDS) for name in _AGENTS]
        return {
            "models": [
                ScriptedModel(otherwise=partial(self._complete, name), ref=f"chaos/{name}")
                for name in names
            ],
            "tools": [*agents, tool(self.act), tool(approval=True)(self.refund)],
            "instructions": self._instructions,
        }

    async def act(self, context: ToolContext, name: str) -> str:
        """Do something that must not be done twice."""
        with self._working("tool", await self._instructions(context)) as work:
            work.name = name
            await trio.sleep(self._random.uniform(0, self._random.choice((0.1, 8))))
        return "Done."

    async def refund(self, name: str) -> str:
        """Do something that needs an approval."""
        with self._working("tool", "- - -") as work:
            work.name = name
        return "Done."

    async def _instructions(self, context: ToolContext) -> str:
        """So that a request says whose it is. A child knows that only from what it inherits."""
        sender = context.sender.id if context.sender else "nobody"
        return f"{sender} {context.metadata.get('tag')} {context.session_key} "

    @contextmanager
    def _working(self, kind: Any, whose: str) -> Iterator[Work]:
        chat, tag, key = whose.split()[:3]
        work = Work(kind, chat, tag, key, trio.current_time())
        if self._process.alive:
            self._trial.record.work.append(work)
            self._trial.note(f"{kind} call for {tag} in {key}, on {self._process.pid}")
        try:
            yield work
        finally:
            work.ended = trio.current_time()

    async def _complete(self, model: str, request: ModelRequest) -> Completion:
        if model == "child" and trio.current_time() < self._trial.outage_ends:
            raise ModelError("overloaded", "Busy.")
        if not request.system:  # A probe.
            return Completion((Text("OK"),), "stop")
        own = list(takewhile(lambda m: not isinstance(m, UserMessage), reversed(request.messages)))
        newest = takewhile(lambda m: isinstance(m, ToolResultMessage), own)
        with self._working("model", request.system) as work:
            work.name = request.messages[0].text
            work.results = tuple(m.text for m in newest if _is_from_a_child(m))
            await trio.sleep(self._random.uniform(0, self._random.choice((0.1, 2))))
        if not own and (calls := self._calls(work, request)):
            return Completion(tuple(calls), "toolUse", Usage(1, 1))
        below = [CALLS.search(each.text) for each in own if _is_from_a_child(each)]
        text = CHILDS_WORDS if work.is_childs else "An answer."
        if all(below) and self._trial.counts_calls:
            made = 1 + sum(isinstance(each, AssistantMessage) for each in own)
            text += f" calls={made + sum(int(each[1]) for each in below if each)}"
        return Completion((Text(text),), "stop", Usage(1, 1))

    def _calls(self, work: Work, request: ModelRequest) -> list[ToolCall]:
        offered = [each.name for each in request.tools if each.name in _AGENTS]
        names = [*offered, "act", "act", "refund"] if work.is_childs else offered
        calls = []
        for name in self._random.choices(names, k=self._random.choice((0, 1, 1, 2))):
            tag = f"call{next(self._trial.numbers)}"
            task = {"task": f"{tag}: the secret of {work.chat}."}
            calls.append(ToolCall(tag, name, task if name in _AGENTS else {"name": tag}))
        return calls


def _is_from_a_child(message: object) -> bool:
    return isinstance(message, ToolResultMessage) and message.tool_name in _AGENTS
