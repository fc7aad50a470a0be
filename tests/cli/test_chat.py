import json
import os
import pty
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.mock_provider import Fail, Say, last_user_text
from turnkeeper.cli.screen import Screen
from turnkeeper.models import local


def test_stdout_has_the_reply_and_the_next_call_continues(either):
    assert either("chat", "-m", "one").stdout == "re: one\n"
    assert either("chat", "-m", "two", "-m", "three").stdout == "re: two\nre: three\n"
    sent = [message["content"] for message in either.provider.requests[-1]["messages"]]
    assert sent[-5:] == ["one", "re: one", "two", "re: two", "three"]


def test_piped_lines_are_messages_however_the_file_was_saved(either):
    piped = b"\xef\xbb\xbfone\r\n\r\n  \ntw\xff\n/help"
    replies = either("chat", stdin=piped).stdout
    assert list(map(last_user_text, either.provider.requests)) == ["one", "tw\ufffd"]
    assert replies.startswith("re: one\nre: tw\ufffd\n/status")


def test_a_script_gets_only_what_was_said(either):
    either.provider.script(Say("Let me look.", calls=[("nothing", {})]), "Found it.", "NO_REPLY")
    assert either("chat", "-m", "find", "-m", "hush").stdout == "Let me look.\n\nFound it.\n\n"


def test_a_failed_run_stops_the_script(either):
    either.provider.script("Fine.", Fail(401, "Incorrect API key."))
    result = either("chat", stdin="one\ntwo\nthree\n", code=1)
    assert result.stdout == "Fine.\n"
    assert result.stderr.count("Incorrect API key") == 1
    assert len(either.provider.requests) == 2


def test_a_reply_cannot_drive_the_terminal(either):
    either.provider.script("a\x1b]0;title\x07b")
    assert either("chat", "-m", "hi").stdout == "a\\x1b]0;title\\x07b\n"


def test_the_session_and_agent_choose_the_key(either):
    either("chat", "--agent", "ops", "--session", "Side", "-m", "hi")
    assert either.keys("--all-agents") == ["agent:ops:side"]


def test_a_notice_goes_to_stderr(either):
    either("chat", "-m", "one")
    row = either.json("sessions")["sessions"][0]
    days_ago = dict.fromkeys(["sessionStartedAt", "lastInteractionAt"], 1000)
    either.write_rows({"agent:main:old": {"updatedAt": row["updatedAt"], **days_ago}})
    result = either("chat", "--session", "old", "-m", "two")
    assert result.stdout == "re: two\n"
    assert "A new session has started" in result.stderr


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--session", "../../x", "-m", "hi"], "not a path"),
        (["--agent", "nobody", "-m", "hi"], "no agent 'nobody'"),
        (["-m", " "], "blank"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_stored(shell, words, why):
    assert why in shell("chat", *words, code=2).stderr
    assert shell.keys("--all-agents") == []


def test_with_no_model_it_says_what_to_do_and_stores_nothing(shell, monkeypatch):
    monkeypatch.setattr(local, "is_installed", lambda: False)
    (shell.state / "openclaw.json").unlink()
    stderr = shell("chat", "-m", "hi", code=78).stderr
    assert "OPENAI_API_KEY" in stderr
    assert "--extra local" in stderr
    assert shell.keys() == []


def test_a_model_that_was_picked_is_named_once(shell):
    shell.configure(agents={})
    assert shell("chat", "-m", "one", "-m", "two").stderr.count("Using mock/mock") == 1


def test_what_a_killed_gateway_left_behind_is_passed_over(shell):
    with shell.gateway() as url:
        pass
    announcement = json.dumps({"pid": os.getpid(), "url": url})
    (shell.state / "turnkeeper/gateway.json").write_text(announcement)
    assert shell("chat", "-m", "hi").stdout == "re: hi\n"


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, ""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        """Returns what came before it."""
        while text not in self.unread:
            assert select.select([self.fd], [], [], 30)[0], self.unread
            self.unread += os.read(self.fd, 4096).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before


@contextmanager
def chatting(shell):
    ours, theirs = pty.openpty()
    run = [sys.executable, "-m", "turnkeeper", "chat", "--state-dir", shell.state]
    with subprocess.Popen(run, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_person_can_abort_a_reply_and_resume_one_after_a_kill(shell):
    never = threading.Event()
    shell.provider.script(
        Say("On and on \x1b[2J and", hold=never), Say("Cut off by", hold=never), "Resumed."
    )
    with chatting(shell) as terminal:
        terminal.expect("> ")
        terminal.type("ramble\n")
        terminal.expect(r"On and on \x1b[2J")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("Aborted.")
        terminal.expect("> ")
        terminal.type("second\n")
        terminal.expect("Cut off")

    with chatting(shell) as terminal:
        earlier = terminal.expect("Resumed.")
        assert "> ramble" in earlier
        assert "\x1b[2J" not in earlier
        terminal.expect("> ")
        terminal.type("\x10 again\n")  # Ctrl-P recalls the last message.
        terminal.expect("re: second again")
        terminal.expect("> ")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(30) == 0


def test_a_script_is_told_of_an_outage_gives_up_and_leaves_nothing_to_run(either, monkeypatch):
    monkeypatch.setattr("turnkeeper.cli.chat.OUTAGE_SECONDS", 0.01)
    either.provider.script(Fail(429, "Too many requests.", {"retry-after": "120"}))
    result = either("chat", "-m", "one", "-m", "two", code=75)
    told, error = result.stderr.splitlines()[-2:]
    assert "Waiting for the model." in told
    assert "Too many requests" in told
    assert "the message was stopped" in error
    status = either.json("status")
    assert (status["unfinishedRuns"], len(either.provider.requests)) == (0, 1)
    assert ("Outage of" in either("status").stdout) == status["gateway"]["reachable"]


def test_a_script_is_told_of_a_silent_model_and_can_limit_its_wait(either, monkeypatch):
    never, told = threading.Event(), threading.Event()
    remark = Screen.remark

    def watched(screen, text):
        remark(screen, text)
        if "said nothing" in text:
            told.set()

    monkeypatch.setattr("turnkeeper.cli.chat.SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(Screen, "remark", watched)
    either.provider.script(Say("At last.", hold=told), Say(hold=never))
    result = either("chat", "-m", "one")
    assert "mock/mock has said nothing for" in result.stderr
    assert result.stdout == "At last.\n"  # A model that only thinks for long is not left.

    result = either("chat", "-m", "two", "-m", "three", "--timeout-seconds", "0.05", code=75)
    assert "No reply came within 0.05 s, so the message was stopped." in result.stderr
    assert either.json("status")["unfinishedRuns"] == 0
