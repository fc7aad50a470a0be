"""Against real servers: MCP's reference server, and one on the Python SDK."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from turnkeeper import Image, ToolContext, open_runtime
from turnkeeper.config.load import load_config
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.tools.mcp import servers as supervision
from turnkeeper.tools.mcp.servers import open_servers

pytestmark = [
    pytest.mark.mcp,
    # The SDK leaves a response's stream to the garbage collector once it has its answer.
    pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning"),
]

CONTEXT = ToolContext("agent:main:main", "main", "run")
SLOW = "shop__trigger-long-running-operation"
EVERY = [(kind, over) for kind in ("reference", "python") for over in ("stdio", "http")]


def command(kind, over, port=0):
    if kind == "python":
        transport = "streamable-http" if over == "http" else over
        return [
            sys.executable,
            str(Path(__file__).with_name("mcp_server.py")),
            transport,
            str(port),
        ]
    if not (tools := os.environ.get("TURNKEEPER_TEST_MCP")):
        pytest.skip("TURNKEEPER_TEST_MCP is not set; see tools/mcp-server.sh")
    script = f"{tools}/mcp/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
    return [f"{tools}/node/bin/node", script, "streamableHttp" if over == "http" else over]


class Shop:
    """A server that a test can kill. Over HTTP, the test also starts it."""

    def __init__(self, kind, over, folder, stack):
        self.over, self._stack, self._pid_file = over, stack, folder / "pid"
        self.calls_file = folder / "calls"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self._command = command(kind, over, self._port)
        self._env = {"PORT": str(self._port), "CALLS_FILE": str(self.calls_file)}
        if over == "stdio":
            args = ["-c", 'echo $$ > "$0"; exec "$@"', str(self._pid_file), *self._command]
            self.entry = {"command": "sh", "args": args, "env": self._env}
        else:
            self.entry = {"url": f"http://127.0.0.1:{self._port}/{over.replace('http', 'mcp')}"}

    async def start(self):
        if self.over == "stdio":
            return
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(self._command, env=self._env, **quiet)  # noqa: ASYNC220
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._pid_file.write_text(str(process.pid))
        await until(self.is_listening)

    @property
    def pid(self):
        return int(self._pid_file.read_text() or 0)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


@pytest.fixture
def shop_of(tmp_path):
    with ExitStack() as stack:
        yield lambda kind, over: Shop(kind, over, tmp_path, stack)


@asynccontextmanager
async def serving(**entries):
    entries = {name: {"connectTimeout": 60, **entry} for name, entry in entries.items()}
    config = load_config("/nowhere", {"mcp": {"servers": entries}}, environ={"TOKEN": "t0"})
    async with open_servers(config) as servers:
        await servers.wait_for_tools()
        yield servers


async def until(holds):
    with trio.fail_after(60):
        while not holds():  # noqa: ASYNC110
            await trio.sleep(0.02)


async def use(servers, name, on_progress=None, **arguments):
    (tool,) = (tool for tool in servers.tools if tool.name == name)
    return await tool.answer(call(name, **arguments), replace(CONTEXT, on_progress=on_progress))


@pytest.mark.parametrize(("kind", "over"), EVERY)
async def test_a_server_that_is_killed_costs_one_call_which_is_not_repeated(shop_of, kind, over):
    shop, reports = shop_of(kind, over), []

    def kill_once(progress):
        reports.append((progress.done, progress.total))
        if len(reports) == 1:
            shop.kill()

    await shop.start()
    async with serving(shop=shop.entry) as servers:
        assert "5" in (await use(servers, "shop__get-sum", a=2, b=3)).text
        assert "invalid arguments" in (await use(servers, "shop__get-sum", a="two", b=3)).text
        lost = await use(servers, SLOW, kill_once, duration=20, steps=100)
        assert lost.is_error
        assert "lost during the call. It may have taken effect" in lost.text
        assert reports[0] == (1, 100)
        if over == "http":
            await until(lambda: not shop.is_listening())
            down = await use(servers, "shop__get-sum", a=2, b=3)
            assert down.text == "Not run: the MCP server shop is unavailable."
        await shop.start()
        assert "7" in (await use(servers, "shop__get-sum", a=3, b=4)).text
    assert kind != "python" or shop.calls_file.read_text() == "began\n"


@pytest.mark.parametrize(("kind", "over"), [("reference", "stdio"), ("reference", "http")])
async def test_a_restart_between_calls_costs_none(shop_of, kind, over):
    await (shop := shop_of(kind, over)).start()
    async with serving(shop=shop.entry) as servers:
        first = shop.pid
        shop.kill()
        await trio.sleep(0.2)
        await shop.start()
        await until(lambda: shop.pid not in (0, first))
        assert "5" in (await use(servers, "shop__get-sum", a=2, b=3)).text
    if over == "stdio":
        with pytest.raises(ProcessLookupError):
            os.kill(shop.pid, 0)


async def test_a_child_gets_only_the_variables_that_its_entry_names(shop_of, monkeypatch):
    monkeypatch.setenv("SHOP_DATABASE_PASSWORD", "hunter2")
    program, *args = command("reference", "stdio")
    entry = {"command": program, "args": args, "env": {"KEY": "${TOKEN}", "DEBUG": False}}
    async with serving(shop=entry) as servers:
        variables = json.loads((await use(servers, "shop__get-env")).text)
        picture = await use(servers, "shop__get-tiny-image")
    basics = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"}
    assert {key: variables[key] for key in variables.keys() - basics} == {
        "KEY": "t0",
        "DEBUG": "false",
    }
    assert Image in map(type, picture.content)


async def test_dead_and_silent_servers_cost_only_their_own_tools(shop_of, caplog):
    entries = {
        "my shop": shop_of("reference", "stdio").entry
        | {"toolFilter": {"include": ["get-*"], "exclude": ["*-env"]}},
        "silent": {"command": "sh", "args": ["-c", "cat >/dev/null"], "connectTimeout": 0.5},
        "broken": {"command": "sh", "args": ["-c", "echo 'No such module' >&2; sleep 0.1"]},
        "missing": {"command": "/nowhere/server"},
    }
    async with serving(**entries) as servers:
        names = [tool.name for tool in servers.tools]
        assert "5" in (await use(servers, "my-shop__get-sum", a=2, b=3)).text
        await until(lambda: "silent is down" in caplog.text)  # Once its process has been stopped.
    assert names == sorted(names)
    assert all(name.startswith("my-shop__get-") and "env" not in name for name in names)
    for cause in ("did not answer within 0.5 s", "No such module", "FileNotFoundError"):
        assert cause in caplog.text


async def test_runs_stop_waiting_for_a_server_that_is_slow_to_start(monkeypatch):
    monkeypatch.setattr(supervision, "FIRST_LIST_SECONDS", 0.1)
    silent = {"command": "sh", "args": ["-c", "cat >/dev/null"], "connectTimeout": None}
    with trio.fail_after(supervision.CONNECT_SECONDS - 5):
        async with serving(silent=silent) as servers:
            assert servers.tools == []


async def test_a_server_that_stops_answering_is_replaced(shop_of):
    shop = shop_of("reference", "stdio")
    async with serving(shop=shop.entry | {"requestTimeoutMs": 200}) as servers:
        os.kill(first := shop.pid, signal.SIGSTOP)
        for _ in range(supervision.MAX_TIMEOUTS_IN_A_ROW):
            assert "Timed out after 0.2 s" in (await use(servers, "shop__get-sum", a=2, b=3)).text
        os.kill(first, signal.SIGCONT)
        await until(lambda: shop.pid not in (0, first))


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_a_changed_list_of_tools_is_taken_up(shop_of, over):
    await (shop := shop_of("python", over)).start()
    async with serving(shop=shop.entry | {"supportsParallelToolCalls": True}) as servers:
        await use(servers, "shop__orders-grow")
        await until(lambda: "shop__grown" in [tool.name for tool in servers.tools])
        assert all(tool.options.parallel for tool in servers.tools)


async def test_an_address_with_no_transport_may_be_of_the_older_kind(shop_of):
    await (shop := shop_of("python", "sse")).start()
    async with serving(shop=shop.entry) as servers:
        assert "5" in (await use(servers, "shop__get-sum", a=2, b=3)).text


def test_a_model_calls_a_servers_tool_unless_the_policy_denies_it(tmp_path, shop_of):
    entry = shop_of("python", "stdio").entry | {"connectTimeout": 60}
    config = {"mcp": {"servers": {"shop": entry}}, "tools": {"deny": ["shop__orders*"]}}
    model = ScriptedModel(call("shop__get-sum", a=2, b=3))
    with open_runtime(tmp_path / "state", config=config, models=[model]) as runtime:
        assert runtime.session().send("2 + 3?").reply().text == "re: The sum is 5."
    offered = [spec.name for spec in model.requests[0].tools if "__" in spec.name]
    assert offered == ["shop__get-sum", SLOW]
