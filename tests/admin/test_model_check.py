import json

from turnkeeper.admin.doctor import examine

GOOD = {"baseUrl": "http://127.0.0.1:9/v1", "models": [{"id": "m"}]}


async def findings(folder, defaults, **providers):
    config = {"agents": {"defaults": defaults}, "models": {"providers": providers}}
    (folder / "openclaw.json").write_text(json.dumps(config))
    return {f.message.split()[2]: f for f in await examine(folder) if f.kind == "model"}


async def test_models_that_resolve_are_not_reported(tmp_path):
    defaults = {"model": "quick", "models": {"mine/m": {"alias": "quick"}}}
    assert await findings(tmp_path, defaults, mine=GOOD) == {}


async def test_each_model_that_an_agent_needs_is_named_with_its_cause_and_its_roles(tmp_path):
    defaults = {
        "model": {"primary": "mine/m", "fallbacks": ["anthropic/claude-haiku-4-5", "nobody/big"]},
        "compaction": {"model": "nobody/big", "memoryFlush": {"model": "typo"}},
        "heartbeat": {"every": "1h", "model": "odd/m"},
    }
    found = await findings(tmp_path, defaults, mine=GOOD, odd=GOOD | {"api": "carrier-pigeon"})
    assert found.keys() == {"anthropic/claude-haiku-4-5", "nobody/big", "typo", "odd/m"}
    assert {finding.status for finding in found.values()} == {"problem"}
    assert "ANTHROPIC_API_KEY" in found["anthropic/claude-haiku-4-5"].message
    assert found["nobody/big"].details == (
        "compaction model of agent main",
        "fallback of agent main",
    )


async def test_a_key_in_the_state_directory_counts(tmp_path):
    (tmp_path / ".env").write_text("ANTHROPIC_API_KEY=made-up\n")
    assert await findings(tmp_path, {"model": "anthropic/claude-haiku-4-5"}) == {}


async def test_a_model_that_is_only_on_offer_is_a_note_unless_it_is_the_default(tmp_path):
    broken = GOOD | {"baseUrl": "nowhere"}
    found = await findings(tmp_path, {"models": {"nobody/big": {}}}, first=broken, second=broken)
    statuses = {name: finding.status for name, finding in found.items()}
    assert statuses == {"first/m": "problem", "nobody/big": "note", "second/m": "note"}
