from pathlib import Path

import pytest

from turnkeeper.config.load import load_config


def servers(**entries):
    config = load_config("/nowhere", {"mcp": {"servers": entries}}, environ={"TOKEN": "t0"})
    return config.mcp.servers


def test_openclaws_spellings_are_read():
    found = servers(
        local={"command": "npx", "args": ["-p", 80], "workingDirectory": "/srv", "timeout": 5},
        remote={
            "url": "https://mcp.example/",
            "type": "http",
            "headers": {"Authorization": "Bearer ${TOKEN}"},
            "connectionTimeoutMs": 1500,
        },
        off={"command": "npx", "enabled": False},
    )
    local, remote = found.values()
    assert (local.args, local.cwd, local.timeout_seconds) == (("-p", "80"), Path("/srv"), 5)
    assert (remote.transport, remote.connect_seconds) == ("streamable-http", 1.5)
    assert remote.headers == {"Authorization": "Bearer t0"}
    assert "t0" not in repr(found)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "either a command or a url"),
        ({"url": "mcp.example"}, "starts with http"),
        ({"url": "https://mcp.example", "transport": "ws"}, "streamable-http"),
        ({"url": "https://mcp.example", "auth": "oauth"}, "OAuth"),
        ({"command": "npx", "env": {"KEY": "${UNSET}"}}, "UNSET"),
    ],
)
def test_an_entry_that_cannot_be_used_is_reported_and_stops_no_other(entry, cause, caplog):
    assert list(servers(bad=entry, good={"command": "npx"})) == ["good"]
    assert "The MCP server bad is left out" in caplog.text
    assert cause in caplog.text
