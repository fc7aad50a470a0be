import json

from tests.mock_provider import Say


def test_the_command_the_row_and_the_wire_agree(either):
    assert "No model calls" in either("usage").stdout
    either.provider.script(Say("One.", prompt_tokens=1000), Say("Two.", prompt_tokens=2000))
    for text in ("a", "b"):
        either("chat", "--message", text)
    [group] = either.json("usage", "--by", "session", "--days", "2")["groups"]
    assert (group["name"], group["calls"], group["input"]) == ("agent:main:main", 2, 3000)
    assert either.json("sessions")["sessions"][0]["estimatedCostUsd"] == group["costUsd"]
    table = either("usage", "--by", "sender", "--session", "main").stdout.splitlines()
    assert [line.split()[:3] for line in table[1:]] == [
        [n, "2", "3,000"] for n in ("(none)", "Total")
    ]
    assert "not both" in either("usage", "--days", "1", "--since", "2027-01-01", code=2).stderr


def test_the_wire_gives_groups_and_refuses_a_bad_day(shell):
    def call(code=0, **params):
        return shell("gateway", "call", "sessions.usage", "--params", json.dumps(params), code=code)

    shell("chat", "--message", "hi")
    with shell.gateway():
        assert json.loads(call(by="model").stdout) == shell.json("usage", "--by", "model")
        assert "since" in call(2, since="2027-02-30").stderr
