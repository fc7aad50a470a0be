import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from turnkeeper import __version__
from turnkeeper.cli import COMMANDS, main
from turnkeeper.cli.exits import explaining
from turnkeeper.cli.terminal import plain, print_json
from turnkeeper.errors import (
    ConfigError,
    CorruptStoreError,
    InvalidRequestError,
    RunFailedError,
    StateDirInUseError,
    UnavailableError,
)


def test_help_lists_every_command_and_imports_nothing_heavy():
    run = [sys.executable, "-X", "importtime", "-m", "turnkeeper", "--help"]
    done = subprocess.run(run, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"trio", "msgspec", "rich", "turnkeeper.config"}
    assert all(f"  {name} " in done.stdout for name in COMMANDS)


def test_a_closed_pipe_is_quiet(shell):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        run = [sys.executable, "-m", "turnkeeper", "sessions", "--state-dir", shell.state]
        done = subprocess.run(run, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_version_is_the_packages(shell):
    assert shell("--version").stdout == f"turnkeeper {__version__}\n"


@pytest.mark.parametrize("place", range(4))
def test_the_state_dir_may_be_given_at_any_level(shell, place):
    shell.write_rows({"agent:main:here": {}})
    words = ["sessions", "show", "here"]
    words[place:place] = ["--state-dir", str(shell.state)]
    assert "agent:main:here" in CliRunner().invoke(main, words).stdout


def test_an_empty_state_dir_is_not_taken_for_the_default_one(shell):
    assert "empty" in shell("sessions", "--state-dir", "", code=2).stderr


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RunFailedError("auth", "Why."), 1),
        (InvalidRequestError("Why."), 2),
        (CorruptStoreError("Why."), 74),
        (UnavailableError("Why."), 75),
        (StateDirInUseError("Why."), 75),
        (ConfigError("Why."), 78),
        (ExceptionGroup("", [ExceptionGroup("", [ConfigError("Why.")]), ConfigError("No")]), 78),
    ],
)
def test_an_error_is_one_line_and_the_code_of_its_kind(capsys, error, code):
    with pytest.raises(SystemExit) as ended, explaining():
        raise error
    assert (ended.value.code, *capsys.readouterr()) == (code, "", "Error: Why.\n")


def test_ctrl_c_is_quiet(capsys):
    with pytest.raises(SystemExit) as ended, explaining():
        raise BaseExceptionGroup("", [KeyboardInterrupt()])
    assert (ended.value.code, *capsys.readouterr()) == (130, "", "")


def test_a_bug_is_not_hidden_behind_an_expected_error():
    with pytest.raises(ExceptionGroup), explaining():
        raise ExceptionGroup("", [ConfigError("Why."), KeyError()])


def test_a_broken_config_is_one_line_that_names_the_file(shell):
    (shell.state / "openclaw.json").write_text("{agents: ")
    (line,) = shell("status", code=78).stderr.splitlines()
    assert "openclaw.json" in line


def test_controls_are_spelled_out_and_other_text_is_kept():
    assert plain("\x1b]0;x\x07\x9b2J\x08\ud800") == r"\x1b]0;x\x07\x9b2J\x08\ud800"
    assert plain("a\tb\r\n你好 👩‍👧 [bold]") == "a\tb\n你好 👩‍👧 [bold]"


def test_json_has_no_control_and_parses_to_the_same_text(capsys):
    print_json(text := "\x1b\x7f\x9b\r\ud800é")
    printed = capsys.readouterr().out
    assert printed.strip().isprintable()
    assert json.loads(printed) == text


def test_a_gateway_imports_nothing_that_its_settings_do_not_need(tmp_path):
    program = """
import sys, trio, turnkeeper
from turnkeeper.server.server import open_gateway
model = {"baseUrl": "http://127.0.0.1:9/v1", "api": "openai-completions", "models": [{"id": "x"}]}
async def main():
    config = {"models": {"providers": {"m": model}}}
    async with turnkeeper.open_runtime(sys.argv[1], config=config) as runtime:
        async with open_gateway(runtime, port=0):
            runtime.models.chain(runtime.config.agents["main"])
            print(*sys.modules)
trio.run(main)
"""
    imported = set(subprocess.check_output([sys.executable, "-c", program, tmp_path]).split())
    assert b"turnkeeper.models.dialects.openai" in imported
    unused = {b"importlib.metadata", b"zoneinfo", b"turnkeeper.models.dialects.anthropic"}
    assert not imported & unused
