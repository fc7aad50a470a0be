"""OpenClaw's own clients, against `turnkeeper gateway`."""

import json
import select
import shutil
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import trio

from tests.mock_provider import MockProvider, Say, last_user_text
from tests.openclaw.programs import NEW, OLD, TOKEN, Home, free_port, wait_for
from turnkeeper.client import connect

pytestmark = pytest.mark.openclaw

# Clients do without the first, and ask again without the second.
HARMLESS_REFUSALS = ("unknown method: plugin.approval.list", "property 'succeedsParent'")
NODE_CLIENT = """
const [folder, url, token] = process.argv.slice(1);
const { OpenClawClient } = require(`${folder}/ocnode/node_modules/openclaw-node`);
(async () => {
  const client = new OpenClawClient({ url, token, autoReconnect: false });
  await client.connect();
  const sessionKey = "agent:main:node";
  const reply = await client.chatSync("hello from node", { sessionKey });
  const listed = await client.sessions.list();
  const history = await client.sessions.history(sessionKey);
  console.log(JSON.stringify({ reply, listed, history }));
  await client.disconnect();
})();
"""


@pytest.fixture(scope="module")
def provider():
    with MockProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def ours(installed, provider, tmp_path_factory):
    session = {"reset": {"mode": "off"}, "maintenance": {"mode": "warn", "maxEntries": 1}}
    config = {**provider.config(), "session": session}
    home = Home(installed, tmp_path_factory.mktemp("ours"), free_port(), config=config)
    with home.serving(home.turnkeeper("gateway")):
        yield home


@pytest.fixture(scope="module", params=[OLD, NEW])
def theirs(installed, ours, tmp_path_factory, request):
    """It has no model and no sessions, so whatever it shows came from us."""
    return Home(installed, tmp_path_factory.mktemp(request.param), ours.port, request.param)


@pytest.fixture
def arrived(ours):
    """The params of this test's requests of one method. Afterwards, looks for refusals."""
    earlier = len(ours.requests())
    yield lambda method: [
        each["params"] for each in ours.requests()[earlier:] if each["method"] == method
    ]
    refusals = [each["refused"] for each in ours.requests()[earlier:] if "refused" in each]
    assert [why for why in refusals if not why.endswith(HARMLESS_REFUSALS)] == []


def ask(home, method, **params):
    async def call():
        async with connect(home.url, token=TOKEN) as client:
            return await client.request(method, params, expect_final=True)

    return trio.run(call)


def test_gateway_call(ours, theirs, arrived):
    ask(ours, "sessions.patch", key=f"called-{theirs.release}", label=f"Called {theirs.release}")
    params = {"label": f"Called {theirs.release}"}
    command = theirs.openclaw("gateway", "call", "sessions.list", "--params", json.dumps(params))
    answer = json.loads(theirs.run([*command, "--url", ours.url, "--token", TOKEN, "--json"]))
    assert [row["key"] for row in answer["sessions"]] == [f"agent:main:called-{theirs.release}"]
    assert arrived("sessions.list") == [params]


def test_agent(theirs, arrived):
    key = f"agent:main:cli-{theirs.release}"
    assert "re: hello" in theirs.run(theirs.openclaw("agent", "--session-key", key, "-m", "hello"))
    assert [(each["sessionKey"], each["message"]) for each in arrived("agent")] == [(key, "hello")]


def test_sessions_compact(ours, theirs, provider, arrived):
    key = f"agent:main:long-{theirs.release}"
    ask(ours, "agent", sessionKey=key, message="word " * 2000, idempotencyKey="1")
    provider.script("They said one word, often.")
    assert "Compacted" in theirs.run(theirs.openclaw("sessions", "compact", key))
    assert [each["key"] for each in arrived("sessions.compact")] == [key]
    (checkpoint,) = ask(ours, "sessions.compaction.list", key=key)["checkpoints"]
    assert "They said one word, often." in checkpoint["summary"]


def test_sessions_cleanup(ours, theirs, arrived):
    for key in ("hook:older", "hook:newer", "hook:newest"):
        ask(ours, "sessions.patch", key=key)
    printed = theirs.run(theirs.openclaw("sessions", "cleanup", "--enforce"))
    assert str(ours.state / "agents/main/sessions/sessions.json") in printed
    assert [each["enforce"] for each in arrived("sessions.cleanup")] == [True]
    assert ask(ours, "sessions.describe", key="hook:older")["session"] is None


def test_status(ours, theirs, arrived):
    ask(ours, "sessions.patch", key="main")
    status = json.loads(theirs.run(theirs.openclaw("status", "--json")))
    assert (status["gateway"]["reachable"], status["gateway"]["error"]) == (True, None)
    assert arrived("system-presence")
    if theirs.release == NEW:  # The older one reads sessions from its own files.
        assert status["sessions"]["recent"][0]["key"] == "agent:main:main"


def test_openclaw_node(installed, ours, arrived, tmp_path):
    home = Home(installed, tmp_path, ours.port)
    seen = json.loads(home.run(home.node("-e", NODE_CLIENT, installed, ours.url, TOKEN)))
    assert seen["reply"] == "re: hello from node"
    assert "agent:main:node" in [row["key"] for row in seen["listed"]["sessions"]]
    assert [message["role"] for message in seen["history"]["messages"]] == ["user", "assistant"]
    assert all(map(arrived, ("agent", "sessions.list", "chat.history")))


class Terminal:
    def __init__(self, home):
        self._home = home

    def tmux(self, *arguments):
        # A relative path, because that of a socket has to be short.
        return self._home.run([shutil.which("tmux") or "tmux", "-S", "tmux.sock", *arguments])

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def shows(self, text):
        wait_for(lambda: text in self.screen(), self.screen)

    def enter(self, text):
        self.tmux("send-keys", "-l", text)
        self.shows(text)
        self.tmux("send-keys", "Enter")


@contextmanager
def terminal(home, command):
    opened = Terminal(home)
    opened.tmux("new-session", "-d", "-x", "130", "-y", "60", *command)
    try:
        yield opened
    finally:
        opened.tmux("kill-server")


@pytest.fixture
def lagging(ours):
    """A URL where the gateway's frames come in bursts, so that a whole run is read at once."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", ours.port)) as gateway, suppress(OSError):
                other = {gateway: self.request, self.request: gateway}
                while True:
                    source = select.select([*other], [], [])[0][0]
                    time.sleep(0.3 if source is gateway else 0)
                    if not (data := source.recv(1 << 20)):
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_tui(lagging, theirs, provider, arrived):
    name = f"tui-{theirs.release}"
    command = theirs.openclaw("tui", "--url", lagging, "--token", TOKEN, "--session", name)
    with terminal(theirs, command) as tui:
        wait_for(lambda: arrived("chat.history"), tui.screen)
        tui.shows("tokens ?/200k")
        tui.enter("good morning")
        tui.shows("re: good morning")
        assert arrived("chat.send")[0]["sessionKey"] == f"agent:main:{name}"

        tui.shows("| idle")
        provider.script(Say("Once upon a time", hold=threading.Event()))
        tui.enter("tell a story")
        tui.shows("Once upon a time")
        tui.tmux("send-keys", "Escape")
        tui.shows("run aborted")
        assert arrived("chat.abort")

        tui.enter("/status")
        tui.shows("Compactions: 0")

        tui.shows("| idle")
        tui.enter("/new")
        tui.shows("new session")
        assert arrived("sessions.create")
        tui.enter("who am I")
        tui.shows("re: who am I")
        assert "failed" not in tui.screen()
    assert last_user_text(provider.requests[-1]) == "who am I"
    assert [message["role"] for message in provider.requests[-1]["messages"]] == ["system", "user"]
