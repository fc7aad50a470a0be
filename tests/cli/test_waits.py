import pytest

import turnkeeper
from tests.cli.test_chat import chatting
from tests.mock_provider import Say

NOTE = ("memory_append", {"text": "Likes \x1b[2Jtea"})


def notes(shell):
    return [path.read_text() for path in shell.state.glob("workspace/memory/*.md")]


@pytest.fixture
def guarded(shell):
    shell.configure(tools={"approval": {"memory_append": True}})
    shell.provider.script(Say(calls=[NOTE]), "I have asked.", "It is noted.")


def test_a_wait_is_listed_and_settled_once(guarded, either):
    assert either("waits", "list").stdout == "Nothing is waiting.\n"
    either("chat", "-m", "Note it.")
    (wait,) = either.json("waits", "list")["waits"]
    listed = either("waits", "list").stdout
    assert (wait["id"] in listed, "\x1b[2J" in listed, notes(either)) == (True, False, [])
    assert "approve it" in either("waits", "resolve", wait["id"], "x", code=2).stderr
    assert either("waits", "approve", wait["id"], "--by", "ops").stdout.endswith("is approved.\n")
    either("chat", "-m", "And?")
    assert "is approved" in either("waits", "deny", wait["id"], code=2).stderr
    shown = either.json("waits", "show", wait["id"])
    assert (shown["decidedBy"], shown["ran"], len(notes(either))) == ("ops", True, 1)


def test_a_decision_made_while_a_program_is_down_runs_when_it_is_back(shell):
    ran = []

    @turnkeeper.tool(approval=True)
    def refund() -> None:
        ran.append(True)

    shell.provider.script(Say(calls=[("refund", {})]), "I have asked.", "Refunded.")
    with turnkeeper.open_runtime(shell.state, tools=[refund]) as runtime:
        (wait_id,) = runtime.session().send("Refund.").reply().waits
    shell("waits", "approve", wait_id)
    assert (ran, len(shell.provider.requests)) == ([], 2)
    with turnkeeper.open_runtime(shell.state, tools=[refund]) as runtime:
        assert runtime.waits.approve(wait_id).reply().text == "Refunded."
    assert ran == [True]


def test_chat_asks_at_its_prompt(guarded, either):
    with chatting(either) as terminal:
        terminal.expect("> ")
        terminal.type("Note it.\n")
        terminal.expect("Approve memory_append(")
        terminal.expect("> ")
        terminal.type("y\n")
        terminal.expect("It is noted.")
    assert len(notes(either)) == 1
