import pytest

from turnkeeper.tools.policy import permits

TOOLS = ["history_search", "memory_read", "web_fetch", "find_order"]


@pytest.mark.parametrize(
    ("everyone", "agent", "expected"),
    [
        ({"deny": ["group:memory"]}, {}, ["web_fetch", "find_order"]),
        ({"deny": ["group:openclaw"]}, {}, ["find_order"]),
        ({"allow": ["Group:Web"], "alsoAllow": ["find_*"]}, {}, ["web_fetch", "find_order"]),
        ({"allow": ["read", "write"]}, {}, ["memory_read"]),
        ({"deny": ["group:fs"]}, {}, ["history_search", "web_fetch", "find_order"]),
        ({"allow": ["group:plugins"]}, {}, []),
        ({"alsoAllow": ["find_order"], "profile": "minimal"}, {}, TOOLS),
        ({"deny": ["memory_*"]}, {"allow": ["group:memory"]}, ["history_search"]),
        ({"toolsBySender": {"*": {"deny": ["group:runtime", "browser"]}}}, {}, TOOLS),
    ],
)
def test_a_tool_must_pass_the_global_policy_and_its_agents(load, everyone, agent, expected):
    config = load({"tools": everyone, "agents": {"list": [{"id": "a", "tools": agent}]}})
    policies = [config.tools, config.agents["a"].tools]
    assert [name for name in TOOLS if permits(policies, name)] == expected


@pytest.mark.parametrize(
    ("tools", "path"),
    [
        ({"deny": ["group:plugins"]}, "deny"),
        ({"byProvider": {"openai": {"allow": ["read"]}}}, "byProvider.openai"),
        ({"toolsBySender": {"*": {"deny": ["group:memory"]}}}, "toolsBySender['*']"),
        ({"toolsBySender": {"*": {"deny": ["find_order"]}}}, "toolsBySender['*']"),
    ],
)
def test_a_restriction_that_cannot_be_kept_is_an_error(refusal, tools, path):
    assert refusal({"tools": tools}).startswith(f"openclaw.json: tools.{path}: ")
