"""Three gateway processes on a PostgreSQL of their own, under load, through faults."""

import signal
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from tests.cluster import audit
from tests.cluster.load import Clients, Model, params_of
from tests.cluster.machines import PASSWORD, Gateway, Pooler, Proxy, Server
from tests.mock_provider import MockProvider
from tests.storage.postgres import databases
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

FAULTS = (
    "kill",
    "freeze",
    "cut_off",
    "break_direct_connections",
    "restart_pooler",
    "crash_database",
    "rolling_restart",
)
ROUTES = ("direct", "pooler-and-direct", "pooler")
"""How a gateway may reach the database."""
# From when to when a take-over passes. A quick one comes before any lease could have run out.
QUICK_SECONDS, AFTER_A_LEASE_SECONDS = (0, 5), (5, 15)
_JOB = {
    "name": "tick",
    "schedule": {"kind": "every", "everyMs": 2000},
    "payload": {"kind": "agentTurn", "message": "tick"},
}
_OWNED = """SELECT DISTINCT session_key, owner FROM sessions JOIN runs USING (session_key)
WHERE run_id = ANY(%s) AND expires_at IS NULL AND owner IS NOT NULL"""
_LAPSES = "SELECT id, lapses FROM nodes WHERE expires_at > now() ORDER BY id"
_END_DIRECT_SESSIONS = """SELECT pg_terminate_backend(pid) FROM pg_locks
WHERE locktype = 'advisory' AND mode = 'ShareLock'"""
_LOCKED = "SELECT 1 FROM nodes WHERE holds_lock AND expires_at > now()"
_TAKEN = """SELECT subject, min(date_part('epoch', at)) FROM audit WHERE what = 'owner'
AND subject = ANY(%s) AND node <> %s AND date_part('epoch', at) > %s GROUP BY subject"""


class Trial:
    def __init__(self, server, pooler, routes, model, seed):
        self.server, self.pooler, self.routes, self.model = server, pooler, routes, model
        self.gateways = gateways = list(routes)
        self._seed = seed
        self.clients, self.verdict = Clients(gateways, seed), Verdict()
        self.seconds = defaultdict(list)
        self.tables = None

    async def run(self, faults, sessions, calm_seconds):
        clients = self.clients
        await self._ask(audit.TRIGGERS)
        async with open_services() as lines:
            for line in clients.lines.values():
                lines.start_soon(line.serve)
            job_id = (await self._call("cron.add", _JOB))["id"]
            async with trio.open_nursery() as self._talk:
                for number in range(sessions):
                    self._talk.start_soon(clients.converse, f"agent:main:s{number}")
                for number, fault in enumerate(faults, self._seed):
                    await trio.sleep(calm_seconds)
                    with trio.fail_after(120):
                        await getattr(self, fault)(self.gateways[number % len(self.gateways)])
                await trio.sleep(calm_seconds)
                await self._call("cron.update", {"id": job_id, "patch": {"enabled": False}})
                clients.stopping = True
                self._talk.cancel_scope.relative_deadline = 60
            with trio.move_on_after(60):
                while await self._ask("SELECT 1 FROM cron_jobs WHERE firing_at > 0"):  # noqa: ASYNC110
                    await trio.sleep(0.2)
        self.tables = await trio.to_thread.run_sync(audit.read_tables, self.server.url)
        audit.check(self.tables, clients, self.verdict)
        for gateway in self.gateways:
            log = gateway.log.read_text()
            self.verdict.require(Promise.NO_LOSS_OR_LEAK, PASSWORD not in log, "a password leaked")
            self.verdict.require(Promise.OWN_TROUBLE, "Traceback" not in log, log[-4000:])

    async def kill(self, gateway):
        route = self.routes[gateway]
        expected = AFTER_A_LEASE_SECONDS if route == "pooler" else QUICK_SECONDS
        async with self._losing_its_sessions(
            gateway, f"take-over after a kill ({route})", expected
        ):
            await gateway.stop()
            await gateway.start()

    async def freeze(self, gateway):
        async with self._losing_its_sessions(gateway, "take-over after a freeze"):
            gateway.process.send_signal(signal.SIGSTOP)
        gateway.process.send_signal(signal.SIGCONT)
        await gateway.until_readyz(200)

    async def cut_off(self, gateway):
        async with self._losing_its_sessions(gateway, "take-over after a cut"):
            for proxy in gateway.proxies:
                proxy.cut()
            self.model.held = None
            await self._expect_refusal(gateway)
        for proxy in gateway.proxies:
            proxy.mend()
        await self._time("ready after a cut is mended", gateway.until_readyz(200))

    async def break_direct_connections(self, _):
        """The gateways are alive, so they keep their leases, and take their locks again."""
        direct = sum(route != "pooler" for route in self.routes.values())
        before = await self._ask(_LAPSES)
        await self._ask(_END_DIRECT_SESSIONS)
        await trio.sleep(2)
        while len(await self._ask(_LOCKED)) < direct:  # noqa: ASYNC110
            await trio.sleep(0.2)
        after = await self._ask(_LAPSES)
        self.verdict.require(Promise.OWN_TROUBLE, before == after, f"leases: {before}, {after}")

    async def restart_pooler(self, _):
        if self.pooler.url:
            await self.pooler.kill()
            await self.pooler.start()
            await self._time("ready after the pooler is back", self._all_ready())

    async def crash_database(self, _):
        await self.server.crash()
        for gateway in self.gateways:
            await self._expect_refusal(gateway)
        await self.server.start()
        await self._time("ready after the database is back", self._all_ready())

    async def rolling_restart(self, _):
        for gateway in self.gateways:
            code = await self._time("stop of one gateway", gateway.stop(signal.SIGTERM))
            self.verdict.require(Promise.OWN_TROUBLE, code == 0, f"{gateway.name} exited {code}")
            await gateway.start()

    @asynccontextmanager
    async def _losing_its_sessions(self, gateway, what, expected=AFTER_A_LEASE_SECONDS):
        """The block befalls a gateway with replies under way. It ends once others have them."""
        self.model.held, first, owned = gateway.name, len(self.model.calls), []
        while not owned:
            await trio.sleep(0.5)
            asked = [text[1:-1] for name, text in self.model.calls[first:] if name == gateway.name]
            owned = await self._ask(_OWNED, asked)
        began, keys, taken = time.time(), [key for key, _ in owned], []
        yield
        while len(taken) < len(keys):
            await trio.sleep(0.2)
            taken = await self._ask(_TAKEN, keys, owned[0][1], began)
        self.model.held = None
        self.seconds[what].append(seconds := max(at for _, at in taken) - began)
        self.clients.counts["sessions taken over"] += len(keys)
        is_on_time = expected[0] < seconds < expected[1]
        self.verdict.require(Promise.OWN_TROUBLE, is_on_time, f"{what}: {seconds}")

    async def _expect_refusal(self, gateway):
        async def try_again():
            await self.clients.until_acknowledged(sent)
            await self.clients.see_out(sent)

        await gateway.until_readyz(503)
        sent = self.clients.new_message(f"agent:main:probe{len(self.clients.sent)}")
        answer = await self.clients.lines[gateway].ask("chat.send", params_of(sent), 15)
        is_refused = answer and not answer["ok"] and answer["error"]["retryable"]
        self.verdict.require(Promise.DURABLE, is_refused, f"with no database, a send got {answer}")
        self._talk.start_soon(try_again)

    async def _all_ready(self):
        for gateway in self.gateways:
            await gateway.until_readyz(200)

    async def _time(self, what, waiting):
        began, result = trio.current_time(), await waiting
        self.seconds[what].append(trio.current_time() - began)
        return result

    async def _call(self, method, params):
        line = self.clients.lines[self.gateways[0]]
        while not (answer := await line.ask(method, params, 30)):  # noqa: ASYNC110
            await trio.sleep(0.1)
        assert answer["ok"], answer
        return answer["payload"]

    async def _ask(self, statement, *parameters):
        return await trio.to_thread.run_sync(databases.ask, self.server.url, statement, *parameters)


async def run_trial(faults=FAULTS, routes=ROUTES, *, sessions=24, calm_seconds=1, seed=1):
    """`routes` has one route for each of the three gateways."""

    async def proxy_to(target):
        await nursery.start((proxy := Proxy(target.url)).serve)
        return proxy

    # Not in pytest's own folder, which the server's user cannot enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as name, MockProvider() as provider:
        (folder := Path(name)).chmod(0o755)
        server, gateways = Server(folder / "data"), []
        pooler = Pooler(folder / "pooler", server)
        provider.respond = model = Model()
        try:
            await server.start()
            if {*routes} != {"direct"}:
                await pooler.start()
            async with open_services() as nursery:
                for node, route in zip(("north", "east", "west"), routes, strict=True):
                    proxy = await proxy_to(server if route == "direct" else pooler)
                    direct = await proxy_to(server) if route == "pooler-and-direct" else None
                    gateways.append(Gateway(node, folder, provider, proxy, direct))
                async with trio.open_nursery() as together:
                    for gateway in gateways:
                        together.start_soon(gateway.start)
                trial = Trial(server, pooler, dict(zip(gateways, routes, strict=True)), model, seed)
                await trial.run(faults, sessions, calm_seconds)
        finally:
            with trio.CancelScope(shield=True):
                for gateway in gateways:
                    await gateway.stop()
                await pooler.kill()
                await server.crash()
    return trial
