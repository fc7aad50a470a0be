"""Follow the README as a new user would: in a clean clone of HEAD, with an empty home.

    python3 tools/readme_check.py [SKIPPED]

The commands and the program are read from README.md itself. They get no API key, and no package
but those that they ask for. SKIPPED, if given, gets the ids of the tests that were
skipped there, so that the caller can run them where everything is installed.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

PROJECT = Path(__file__).resolve().parents[1]
# What downloads need on a machine that has a proxy, a mirror or a private authority.
PASSED_ON = re.compile(
    r"PATH|LANG|TMPDIR|HF_HUB_\w+|HF_ENDPOINT|SSL_CERT_\w+|\w+_CA_BUNDLE|(?i:\w+_proxy)"
    r"|UV_(\w*INDEX\w*|NATIVE_TLS|SYSTEM_CERTS|HTTP_TIMEOUT)"
)


class NewUser:
    """A clone, and an empty home directory."""

    def __init__(self, folder: Path) -> None:
        self.clone, self.home = folder / "turnkeeper", folder / "home"
        self.home.mkdir()
        subprocess.run(["git", "clone", "--quiet", PROJECT, self.clone], check=True)
        self.environ = {name: os.environ[name] for name in filter(PASSED_ON.fullmatch, os.environ)}
        self.environ["HOME"] = str(self.home)

    def run(self, command: str, typed: str = "", **variables: str) -> str:
        """Run a line of shell, and return what it printed. A failure ends the check."""
        print(f"$ {command}", flush=True)
        started = time.monotonic()
        ended = subprocess.run(
            command,
            shell=True,
            cwd=self.clone,
            env=self.environ | variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=900,
        )
        print(f"{ended.stdout}({time.monotonic() - started:.0f} s)", flush=True)
        require(ended.returncode == 0, f"it ended with status {ended.returncode}:\n{ended.stderr}")
        return ended.stdout

    def stored(self, role: str) -> str:
        """What the transcripts in the home directory have from `role`, as JSON."""
        paths = self.home.glob(".turnkeeper/agents/*/sessions/*.jsonl")
        entries = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
        messages = [entry["message"] for entry in entries if "message" in entry]
        return json.dumps([message["content"] for message in messages if message["role"] == role])


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"The README does not work as written: {problem}")


def first(pattern: str, readme: str) -> str:
    found = re.findall(pattern, readme, re.DOTALL)
    require(found, f"nothing in it matches {pattern}")
    return found[0]


def check_tests(user: NewUser, command: str) -> set[str]:
    """Returns the ids of the tests that were skipped, without their parameters."""
    report = user.home / "tests.xml"
    user.run(command, PYTEST_ADDOPTS=f"-q --junitxml={report} -o junit_family=legacy")
    cases = ElementTree.parse(report).iterfind(".//testcase[skipped]")
    return {id_of(case) for case in cases}


def id_of(case: ElementTree.Element) -> str:
    """A file that was skipped whole has no class name."""
    file, name = case.attrib["file"], case.attrib["name"].partition("[")[0]
    return f"{file}::{name}" if case.attrib["classname"] else file


def require_answer(word: str, answers: Iterable[str], problem: str) -> None:
    """Some answer must have `word`, which no question has. Later ones are asked only if need be.

    The model is tiny, and its prompt has the date, so its wording changes from day to day.
    """
    require(any(word in answer.lower() for answer in answers), problem)


def check_chat(user: NewUser, command: str) -> None:
    user.run(command, typed="The code word is Biscuit.\n")
    questions = ("What is the code word?", "Which word did I give you?", "Repeat my first message.")
    answers = (user.run(command, typed=f"{question}\n") for question in questions)
    require_answer("biscuit", answers, "the chat did not carry on when it was started again.")


def check_program(user: NewUser, readme: str) -> None:
    name = first(r"Save it as\s+`(\w+\.py)`", readme)
    (user.clone / name).write_text(first(r"```python\n(.*?)```", readme))
    answers = (user.run(first(rf"`(uv run [^`]*{name})`", readme)) for _ in range(3))
    require_answer("shipped", answers, "the reply does not come from the tool's result.")
    require("Order 1042 has shipped." in user.stored("toolResult"), "no tool was called.")
    user.run(f"uv run mypy --strict {name}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="readme-") as folder:
        user = NewUser(Path(folder))
        readme = (user.clone / "README.md").read_text()
        chat, tests = first(r"```sh\n(.*?)```", readme).splitlines()
        skipped = check_tests(user, tests)  # First, because the chat leaves its extra installed.
        check_chat(user, chat)
        check_program(user, readme)
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_text("".join(f"{test}\n" for test in sorted(skipped)))


if __name__ == "__main__":
    main()
