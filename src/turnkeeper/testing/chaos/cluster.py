"""Seeded trials of two nodes: real runtimes, on the real PostgreSQL backend and a simulated server.

The checker takes the order in which one session's calls were made for the order in which they
arrive. So while a session has a call on its way through one node, its other calls go through that
node too. Only `race` sends through both at once, and it marks its messages.

A seed reaches the database directly, through a pooler, or through a pooler with a direct connection
beside it. Where a fault comes alone, the trial also checks what becomes of the node's lease.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

import trio

from turnkeeper.runtime.handles.backlogs import POLL_SECONDS
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.storage.postgres.lease import LEASE_SECONDS
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos.adapters import Adapter
from turnkeeper.testing.chaos.checker.handouts import check_handouts
from turnkeeper.testing.chaos.checker.ledger import OUT_OF_TOUCH, Call
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.clients import Clients
from turnkeeper.testing.chaos.followers import Followers
from turnkeeper.testing.chaos.seeds import Moves, Weights, settings_of
from turnkeeper.testing.chaos.stage import STORE, Node, Settings
from turnkeeper.testing.chaos.trial import Action, Begun, Blow, Report, Trial, run_trial
from turnkeeper.testing.machine import Process, Step
from turnkeeper.testing.postgres.client import URL, connecting_to
from turnkeeper.testing.postgres.server import SimulatedServer
from turnkeeper.testing.simulation import Simulation

NOTICE_SECONDS = 3
"""A node that is back in touch renews its lease, and then polls, within this time."""

_HAND_OVER_SECONDS = 30
_TAKE_OVER_SECONDS = 2
_SETTLED_SECONDS = 6
"""This long after it was out of touch, a node may take over sessions again."""
_LOST_LOCK = "broken direct connection"


def run_cluster_seed(seed: int) -> Report:
    settings = replace(settings_of(seed), nodes=2)
    return run_trial(f"seed {seed}", seed, settings, ClusterMoves.play, ClusterTrial)


class ClusterTrial(Trial):
    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        self.server = SimulatedServer()
        super().__init__(simulation, settings)
        self.server.is_behind_a_pooler = self.random.random() < 0.4
        self.server.has_direct_url = self.server.is_behind_a_pooler and self.random.random() < 0.5
        self._hears_all = [node for node in self.nodes if self.random.random() < 0.3]
        """The other nodes get only the events that they need, or that a follower asks for."""
        self._followers = Followers(self, self._was_calm)
        self._runtimes: dict[Node, Runtime] = {}
        self._begun = defaultdict[str | None, list[Begun]](list)

    async def play(self, script: Callable[[Self], Awaitable[None]]) -> None:
        with closing(self.server), connecting_to(self.server, self.simulation):
            async with open_services() as self._lease_checks:
                await super().play(script)

    def start(self, action: Action, node: Node | None = None) -> Begun | None:
        session = _session_of(action)
        nodes = [node] if node else self._busy_nodes(session) or [self.random.choice(self.nodes)]
        if begun := super().start(action, nodes[0]) if len(nodes) == 1 else None:
            self._begun[session].append(begun)
        return begun

    def race(self, session: str) -> None:
        """Send one message through each node, at the same instant."""
        if not self._busy_nodes(session):
            for node in self.nodes:
                self.start(partial(Clients.send, session=session, racing=True), node)

    def follow(self, session: str | None, node: Node, seconds: float) -> None:
        """Have a listener on `node` follow a session, or all."""
        if self.is_serving(node):
            follow = partial(self._followers.follow, node, self._runtimes[node], session, seconds)
            self.clients[node].start(lambda _: follow())

    def strike(self, blow: Blow, step: Step) -> None:
        if blow == "power-cut":
            self.server.crash(0)
        if blow == "io-error":  # The node's connection breaks.
            self.ledger.fault("broken connection", value=str(step.pid), seconds=NOTICE_SECONDS)
            self.simulation.strike(blow, step)
        if blow == "kill" and any(node.process.pid == step.pid for node in self.nodes):
            self._lease_checks.start_soon(self._expect_take_over, step.pid)
        super().strike(blow, step)

    def break_direct_connection(self, node: Node) -> None:
        """The node stays in touch, so this excuses nothing."""
        self.ledger.fault(_LOST_LOCK, value=str(pid := node.process.pid))
        self.server.end_direct_session(pid)
        self.expect_lease_to_hold(pid)

    def expect_lease_to_hold(self, pid: int) -> None:
        """Call it with a fault that the node survives, and that cannot be told from a delay."""
        for node in self.nodes:
            if node.process.pid == pid:
                self._lease_checks.start_soon(self._expect_lease_to_hold, node)

    async def _expect_take_over(self, pid: int) -> None:
        """A killed node that held its lock loses its lease soon, and its work has a new owner."""
        select, struck_at = self.server.select, trio.current_time()
        (other,) = [node for node in self.nodes if node.process.pid != pid]
        survivor = self.clients.get(other)
        held_lock = select(f"SELECT 1 FROM nodes WHERE id = 'node{pid}' AND holds_lock")
        await trio.sleep(_TAKE_OVER_SECONDS + 8 * self.settings.disk_seconds)
        is_disturbed = self._faults_since(struck_at - _SETTLED_SECONDS, "power cut", *OUT_OF_TOUCH)
        is_disturbed += self._faults_since(struck_at, "actor crash")
        if held_lock and self._is_still_serving(other, survivor) and not is_disturbed:
            held = select(
                f"""SELECT session_key FROM sessions JOIN runs USING (session_key)
                WHERE owner = 'node{pid}' AND expires_at IS NULL UNION
                SELECT id FROM nodes WHERE id = 'node{pid}' AND expires_at > now()"""
            )
            self.verdict.require(Promise.OWN_TROUBLE, not held, f"the dead {pid} still has {held}")

    async def _expect_lease_to_hold(self, node: Node) -> None:
        pid, clients, struck_at = node.process.pid, self.clients.get(node), trio.current_time()
        statement = f"SELECT lapses FROM nodes WHERE id = 'node{pid}' AND expires_at > now()"
        before = self.server.select(statement)
        await trio.sleep(LEASE_SECONDS / 2)
        faults = self._faults_since(struck_at - NOTICE_SECONDS, _LOST_LOCK, *OUT_OF_TOUCH)
        is_alone = sum(fault.value in (None, str(pid)) for fault in faults) == 1
        if before and is_alone and self._is_still_serving(node, clients):
            is_same = self.server.select(statement) == before
            self.verdict.require(Promise.ONE_WRITER, is_same, f"the living {pid} lost its lease")

    def _faults_since(self, seconds: float, *kinds: str) -> list[Call]:
        return [c for c in self.ledger.calls if c.kind in kinds and c.ends_seconds >= seconds]

    def _is_still_serving(self, node: Node, clients: Clients | None) -> bool:
        """Whether the runtime that had these clients still runs, and is not about to stop."""
        return self.is_serving(node) and self.clients[node] is clients and node.is_steady

    def durable_transcripts(self) -> Mapping[str, bytes]:
        return self.server.transcripts

    def stored(self, *, durable: bool = False) -> Mapping[str, bytes]:
        """The transcripts, rows and notes as their files would be, and the other tables as text."""
        select = self.server.select
        rows = select("SELECT session_key, data FROM session_rows WHERE data IS NOT NULL")
        files = {STORE: b"{%s}" % b",".join(b'"%s":%s' % (key.encode(), row) for key, row in rows)}
        for number, folder, text in select("SELECT number, folder, text FROM notes"):
            files[f"{folder.replace('workspace:', '/memory/')}/{number}.md"] = text
        for (table,) in select("SELECT name FROM sqlite_master WHERE type = 'table'"):
            # Events are kept for a few seconds, as the manual says.
            if table not in ("pieces", "session_rows", "notes", "peer_mail"):
                files[table] = repr(select(f"SELECT * FROM {table}")).encode()
        return {**files, **self.server.transcripts}

    def _storage_options(self) -> dict[str, Any]:
        return {"database": URL}

    def _listening(
        self, node: Node, runtime: Runtime, clients: Clients
    ) -> AbstractContextManager[None]:
        self._runtimes[node] = runtime
        self._followers.watch(node, runtime)
        Adapter(self, node, runtime, clients).start()
        listen = runtime.listen if node in self._hears_all else runtime._events.listen_here
        return listen(clients.hear)

    def _was_calm(self, since: float, until: float) -> bool:
        """Whether both nodes were up, and in touch with the database, all that time."""
        return not any(
            fault.asked_seconds <= until
            and since <= max(fault.ends_seconds, fault.asked_seconds + NOTICE_SECONDS)
            for fault in self.ledger.find("", *OUT_OF_TOUCH, "kill", "power cut", "cancel", "start")
        )

    def _down_seconds(self) -> float:
        return self.random.uniform(0.01, self.random.choice((0.5, 0.5, 1.5 * LEASE_SECONDS)))

    async def _end_faults(self) -> None:
        """A script's faults seldom come alone. So some seeds end with one that does, in a turn."""
        await super()._end_faults()
        untold = await self._left_over(
            "SELECT id FROM waits WHERE stage = 'open' AND confirmed = 0"
        )
        self.verdict.require(Promise.WAITS, not untold, f"no adapter was told of {untold}")
        sessions = [message.session for message in self.ledger.messages.values()]
        if not sessions or self.random.random() < 0.6:
            return
        await self._all_serving()
        await trio.sleep(_SETTLED_SECONDS + self.random.random())
        if begun := self.start(partial(Clients.send, session=self.random.choice(sessions))):
            await trio.sleep(0.002)
            if self.random.random() < 0.5:
                self.strike("kill", Step(begun.node.process.pid, "stat", "no step"))
            else:
                self.break_direct_connection(begun.node)
            await trio.sleep(LEASE_SECONDS / 2 + 0.1)

    def _may_stop(self, started: Call) -> bool:
        """Only a start may fail, for want of the database."""
        faults = self.ledger.find("", *OUT_OF_TOUCH)
        return any(each.ends_seconds >= started.asked_seconds for each in faults)

    async def _probe(self, session: str) -> None:
        """Faults excuse most of what followers miss in a script. Here there are none."""
        await trio.sleep(2 * NOTICE_SECONDS)
        for node in self.nodes:
            self.follow(session, node, seconds=1)
        await super()._probe(session)

    async def _await_idleness(self) -> None:
        await self._left_over("SELECT 1 FROM deliveries WHERE taken_by IS NOT NULL")
        await trio.sleep(POLL_SECONDS + 1)  # For the deliveries.
        held = await self._left_over(
            """SELECT session_key FROM runs WHERE expires_at IS NULL UNION
            SELECT session_key FROM sessions JOIN nodes ON id = owner AND expires_at > now()"""
        )
        self.verdict.require(Promise.OWN_TROUBLE, not held, f"{held} still have a run or an owner")

    async def _left_over(self, statement: str) -> list[Any]:
        """The rows that `statement` still finds, once the nodes have had time to deal with them."""
        with trio.move_on_after(_HAND_OVER_SECONDS):
            while self.server.select(statement):  # noqa: ASYNC110
                await trio.sleep(1)
        return self.server.select(statement)

    def _check(self) -> None:
        super()._check()
        check_handouts(self.ledger, self.verdict)

    def _busy_nodes(self, session: str | None) -> list[Node]:
        return list(dict.fromkeys(node for node, done in self._begun[session] if not done.is_set()))


class ClusterMoves(Moves):
    _trial: ClusterTrial

    def chosen(self) -> Weights:
        return super().chosen() | {self._follow: 6}

    def optional(self) -> Weights:
        return (
            super().optional()
            | self._removals()
            | {
                lambda: self._trial.race(self._session()): 4,
                partial(self._part, "cut off"): 2,
                partial(self._part, "frozen node"): 3,
                partial(self._part, "server crash"): 1,
                lambda: self._trial.break_direct_connection(self._pick(self._trial.nodes)): 2,
            }
        )

    def _follow(self) -> None:
        """A message is sent at the same instant, so that there is something to miss."""
        session = self._session()
        node, seconds = self._pick(self._trial.nodes), self._random.uniform(0, 6)
        self._trial.follow(self._pick((session, None)), node, seconds)
        self._trial.start(partial(Clients.send, session=session))

    def _part(self, fault: str) -> None:
        """Now, or at a later write, so that the node is likely to be in the middle of a turn."""
        if self._random.random() < 0.3:
            self._part_now(fault, self._pick(self._trial.nodes).process)
        else:
            self._simulation.at_step(
                self._random.randrange(20),
                lambda step: self._part_now(fault, self._simulation.processes[step.pid]),
            )

    def _part_now(self, fault: str, process: Process) -> None:
        """Part a node from the database, or both: for a moment, or until their leases are over."""
        server = self._trial.server
        seconds = self._pick(
            (self._random.uniform(0.1, 2), self._random.uniform(0.9, 2) * LEASE_SECONDS)
        )
        pid = None if fault == "server crash" else str(process.pid)
        self._ledger.fault(fault, value=pid, seconds=seconds + NOTICE_SECONDS)
        if fault == "server crash":
            server.crash(seconds)
        elif fault == "cut off":
            server.cut_off(process.pid, seconds)
        else:
            process.freeze(seconds)
        if pid:
            self._trial.expect_lease_to_hold(process.pid)


def _session_of(action: Action) -> str | None:
    """A script names the session of an action by the keyword `session` or `message`."""
    keywords = action.keywords if isinstance(action, partial) else {}
    return keywords["message"].session if "message" in keywords else keywords.get("session")
