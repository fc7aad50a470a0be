"""What OpenClaw's gateway was asked, asked again: the answers have the same shape."""

import json
from collections import defaultdict

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from turnkeeper import ModelError
from turnkeeper.sessions.rows import Row
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.transcript.messages import UserMessage

# Each of these is among the differences in docs/protocol.md.
ABSENT = {
    "": """messageSeq archived kept serverTiming eventLoop plugins configReload modelPricing tasks
        taskAudit livenessState providerStarted avatarReason senderIsOwner""",
    "row": """fastAutoOnSeconds childSessions skillsSnapshot systemPromptReport contextBudgetStatus
        configuredModel runtime""",
    "auth": "deviceToken issuedAtMs",
    "health": "eventLoop plugins configReload modelPricing",
    "heartbeat": "prompt ackMaxChars",
    "__openclaw": "senderIsOwner seq",
    "message": "idempotencyKey responseId openclawAbort",
    "messages": "responseId",
    "content": "partialArgs",
    "details": "readFiles modifiedFiles",
    "data": "meta startedAt livenessState replayInvalid fallbackExhaustedFailure",
    "agentMeta": "agentHarnessId lastCallUsage promptTokens contextBudgetStatus",
    "meta": """finalAssistantRawText finalPromptText systemPromptReport replayInvalid livenessState
        executionTrace requestShaping completion""",
    "agents": "workspaceGit",
    "models": "compat",
}
# A row's stored fields are there only when they are set.
UNSET = set(Row.__struct_encode_fields__) - {"sessionId", "updatedAt"}
UNSET |= {"compactionCheckpointCount", "latestCompactionCheckpoint"}
ROWS = ("entry", "sessionInfo", "sessions", "session", "recent")
CLIENTS = """cli-agent cli-cleanup cli-gateway-call cli-status cli-status-deep cli96-agent
    cli96-call cli96-cleanup openclaw-node tui tui96"""

_MADE_UP = ("key", "id", "runId", "checkpointId", "sessionId")


@turnkeeper.tool
async def read(path: str) -> str:
    """Read a file."""
    return "hello file"


def model_like_the_recordings(ref):
    model = ScriptedModel(ref=ref, context_window=64_000)

    def answer(request):
        last = request.messages[-1]
        text = last.text if isinstance(last, UserMessage) and len(last.text) < 99 else ""
        model.seconds = 4 if "[slow]" in text else 0
        if "[err400]" in text:
            return ModelError("bad_request", "Rejected.")
        if "[read:" in text:
            return call("read", path="a.txt")
        return "NO_REPLY" if "[silent]" in text else "A reply of some length. " * 8

    model.otherwise = answer
    return model


def may_be_absent(parent, field):
    if parent in ROWS:
        return field in UNSET or field in ABSENT["row"].split()
    return parent == "deliveryPreviews" or field in ABSENT.get(parent, "").split()


def differences(theirs, ours, name=""):
    """The names of the fields that ours lacks, or has with another type."""
    if theirs is None or ours is None:
        return
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for field, value in theirs.items():
            if field in ours:
                yield from differences(value, ours[field], field)
            elif value is not None and not may_be_absent(name, field):
                yield f"{name}.{field}"
    elif isinstance(theirs, list) and isinstance(ours, list):
        for each in theirs[:1] if ours else ():
            yield from min((list(differences(each, one, name)) for one in ours), key=len)
    elif type(theirs) is not type(ours) and {type(theirs), type(ours)} != {int, float}:
        yield f"{name} is {type(ours).__name__}"


def kind_of(frame):
    payload = frame["payload"]
    marks = [payload.get(name) for name in ("state", "stream", "phase", "action")]
    return " ".join(filter(None, [frame["event"], *marks, payload.get("data", {}).get("phase")]))


class Replay:
    def __init__(self, site):
        self.site, self.peers, self.asked = site, {}, {}
        self.renamed = {}
        """From the ids that OpenClaw made up to ours."""
        self.lacking, self.other_verdicts = defaultdict(set), []

    async def play(self, records):
        for before, record in zip([records[0], *records], records, strict=False):
            frame = record.get("frame")
            await trio.sleep(max(record["t"] - before["t"], 0) / 1000)
            if isinstance(frame, dict) and frame.get("type") == "req":
                await self._ask(record["conn"], frame)
            elif isinstance(frame, dict) and frame.get("type") == "res":
                await self._compare(record["conn"], frame)

    async def _ask(self, connection, frame):
        if connection not in self.peers:
            self.peers[connection] = await self.site.stranger()
        text = json.dumps(frame)
        for theirs, ours in self.renamed.items():
            text = text.replace(theirs, ours)
        self.asked[frame["id"]] = frame
        await self.peers[connection].say(text)

    async def _compare(self, connection, theirs):
        peer, method = self.peers[connection], self.asked[theirs["id"]]["method"]
        peer.seen.remove(ours := await peer.response(theirs["id"]))
        if ours["ok"] != theirs["ok"]:
            self.other_verdicts.append(
                (method, (ours if theirs["ok"] else theirs)["error"]["message"])
            )
            return
        assert ours.get("error", {}).get("code") == theirs.get("error", {}).get("code")
        for lack in differences(theirs.get("payload"), ours.get("payload")):
            self.lacking[lack].add(method)
        self._learn(theirs.get("payload"), ours.get("payload"))

    def _learn(self, theirs, ours):
        if isinstance(theirs, dict) and isinstance(ours, dict):
            for name in _MADE_UP:
                if theirs.get(name) and ours.get(name) and theirs[name] != ours[name]:
                    self.renamed.setdefault(theirs[name], ours[name])
            pairs = zip(theirs.get("checkpoints", ()), ours.get("checkpoints", ()), strict=False)
            for pair in pairs:
                self._learn(*pair)

    def compare_events(self, records):
        """Returns the kinds that we never sent."""
        sent = defaultdict(list)
        for frame in (each for peer in self.peers.values() for each in peer.seen):
            if frame["type"] == "event":
                sent[kind_of(frame)].append(frame["payload"])
        recorded = [r["frame"] for r in records if r["dir"] == "s2c" and "event" in r["frame"]]
        for frame in recorded:
            payload = frame["payload"]
            if frame["event"].startswith("session") or payload.get("stream") == "tool":
                # OpenClaw spreads a row over these. We do too, except over tool events.
                own = payload.keys() - payload.get("session", ()) - UNSET - {"fastAutoOnSeconds"}
                payload = {
                    name: payload[name]
                    for name in own - ({"session"} if "stream" in own else set())
                }
            for lack in differences([payload], sent.get(kind_of(frame), [])):
                self.lacking[lack].add(kind_of(frame))
        return {kind_of(frame) for frame in recorded} - sent.keys()


def recording(shared, name):
    lines = (shared / f"openclaw/fixtures/wire/{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def like_the_recordings(world):
    config = {"agents": {"list": [{"id": "main", "default": True}, {"id": "ops"}]}}
    models = [model_like_the_recordings(ref) for ref in ("mock/m1", "mock/m2")]
    return serving(world, config, models=models, tools=[read])


async def replayed(world, records):
    async with like_the_recordings(world) as site:
        replay = Replay(site)
        await replay.play(records)
    return replay


async def test_every_method_and_event_has_the_recorded_shape(world, shared):
    records = recording(shared, "methods")
    replay = await replayed(world, records)
    never_sent = replay.compare_events(records)
    assert replay.lacking == {}
    # OpenClaw reports a fallback step even when there is no other model.
    assert never_sent == {"presence", "health", "task upserted", "agent lifecycle fallback_step"}
    expected = [
        ("sessions.create", "no agent 'ghost'"),
        ("sessions.patch", '"high" is not supported'),
        ("sessions.patch", "unknown provider"),
        *[(method, "different message") for method in ["chat.send"] * 3 + ["agent"]],
    ]
    for (method, message), (wanted, fragment) in zip(replay.other_verdicts, expected, strict=True):
        assert (method, fragment in message) == (wanted, True)


@pytest.mark.parametrize("client", CLIENTS.split())
async def test_real_clients_requests_get_answers_of_the_recorded_shape(world, shared, client):
    replay = await replayed(world, recording(shared, f"client-{client}"))
    assert replay.lacking == {}
    assert {method for method, _ in replay.other_verdicts} <= {
        "system-presence",  # A probe that has the secret may read.
        "plugin.approval.list",  # There are no such plugins.
        "question.list",  # It is newer than the recorded gateway.
    }
