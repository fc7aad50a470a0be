import pytest

import turnkeeper
from tests.stores import holding, snapshot
from tests.world import hang, say, until
from turnkeeper.config.load import load_config

CONFIG = """\
// Mine.
{
  agents: { list: [
    { id: "main" }, // The first.
    { id: "Ops", name: "} ${HOME}" },
    { id: "spare" },
  ] },
  bindings: [
    { agentId: "ops", match: { channel: "sms" } },
    { agentId: "spare", match: { channel: "irc" } },
    { agentId: "OPS", match: { channel: "fax" } },
  ],
}
"""


@pytest.fixture
def config(world):
    (world.state / "workspace-ops").mkdir(parents=True)
    (world.state / "workspace-ops/AGENTS.md").write_text("Be brief.")
    (path := world.state / "openclaw.json").write_text(CONFIG)
    return path


async def test_only_its_entry_and_bindings_leave_the_config(world, config):
    (world.state / "turnkeeper.json").write_text(
        '{agents: {list: [{id: "ops", instructions: "x"}]}}'
    )
    async with world.open() as runtime:
        deleted = await runtime.delete_agent("ops", delete_files=False)
    kept = [line for line in CONFIG.splitlines(keepends=True) if '"ops"' not in line.lower()]
    assert (config.read_text(), deleted.removed_bindings) == ("".join(kept), 2)
    assert [path.read_text() for path in world.state.glob("openclaw.json.bak.*")] == [CONFIG]
    assert list(load_config(world.state).agents) == ["main", "spare"]


async def test_its_runs_end_and_its_transcripts_are_archived(world, config):
    world.model.otherwise = hang
    async with world.open() as runtime:
        run = await runtime.session("main", "ops").send("hello")
        await until(lambda: world.model.requests)
        assert (await runtime.delete_agent("ops", delete_files=False)).removed_sessions == 1
        assert (await run.outcome()).status == "aborted"
        assert (await runtime.sessions()).total == 0
        with pytest.raises(turnkeeper.InvalidRequestError, match="no agent 'ops'"):
            await runtime.session("main", "ops").send("again")
    [archive] = holding(world.state / "agents/ops", "hello")
    assert ".deleted." in archive
    assert (world.state / "workspace-ops").exists()


@pytest.mark.files
async def test_its_files_go_to_the_trash_where_erasure_reaches_them(world, config):
    async with world.open() as runtime:
        await say(session := runtime.session("dm", "ops"), "zebrafinch")
        await runtime.storage.notes(session.key, None).append("2027-01-02", "zebrafinch")
        deleted = await runtime.delete_agent("ops", delete_files=True)
        assert len(holding(world.state / deleted.trash, "zebrafinch")) == 2
        assert (world.state / deleted.trash / "workspace/AGENTS.md").exists()
        await session.erase()
    assert holding(world.state, "zebrafinch") == []
    assert not (world.state / "agents/ops").exists()


@pytest.mark.parametrize("place", ["state", "state/workspace", "state/workspace/ops", "project"])
async def test_a_workspace_that_is_shared_or_outside_stays(world, place):
    (workspace := world.state.parent / place).mkdir(parents=True)
    agents = [{"id": "main"}, {"id": "ops", "workspace": workspace}]
    async with world.open({"agents": {"list": agents}}) as runtime:
        assert (await runtime.delete_agent("ops", delete_files=True)).backups == ()
    assert workspace.exists()


@pytest.mark.parametrize(
    ("agent_id", "why"),
    [("main", "cannot be deleted"), ("spare", "cannot be deleted"), ("../x", "not found")],
)
async def test_the_default_agent_and_unknown_ones_are_refused(world, config, agent_id, why):
    async with world.open({"agents": {"list": [{"id": "spare", "default": True}]}}) as runtime:
        before = snapshot(world.state)
        with pytest.raises(turnkeeper.InvalidRequestError, match=why):
            await runtime.delete_agent(agent_id, delete_files=True)
        assert snapshot(world.state) == before
