"""`docs/tutorial.md`, from top to bottom, in one shell and an empty home directory.

Each file is saved, each command is run, and what a command prints must be what the page shows. The
model is scripted, and two shell functions stand in for systemd: they run what the unit says.
"""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import zipfile
from contextlib import closing, suppress

import pytest

from tests.examples.waiting import EXAMPLES
from tests.mock_provider import MockProvider, Say

pytestmark = pytest.mark.packaging

PAGE = (EXAMPLES.parent / "tutorial.md").read_text()
WAIT_ID = r"wait_[0-9a-f]{16}"
SYSTEMD = r"""
loginctl() { [ "$*" = enable-linger ]; }
setting() { sed -n "s|%h|$HOME|g; s|^$1=||p" "$unit"; }
systemctl() {
    [ "$1 $2 $3" = "--user enable --now" ] || return 1
    local unit=$4
    env -i -C "$(setting WorkingDirectory)" HOME="$HOME" OPENAI_BASE_URL="$OPENAI_BASE_URL" \
        OPENCLAW_GATEWAY_PORT="$OPENCLAW_GATEWAY_PORT" $(setting ExecStart) &
}
"""
MODEL = (
    *(Say(calls=[("products", {})]), "A kettle costs 80 dollars.", "Two cost 160 dollars."),
    *(Say(calls=[("my_orders", {})]), "One kettle, in order 1042."),
    Say(calls=[("refund", {"number": "1042", "dollars": 80})]),
    *("I have asked our staff to approve that.", "Your refund was approved."),
    *("Yes, 80 dollars are on their way back to you.", "You are welcome."),
)


class Reader:
    """Someone who follows the page, at one shell."""

    def __init__(self, shell, home):
        self.shell, self.project = shell, home / "shop"
        self.wait_id = None

    def follow(self, prose, language, block):
        if language == "sh":
            for command in block.splitlines():
                self.run(command)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                printed = self.run(re.sub(WAIT_ID, self.wait_id or "", command))
                self.wait_id = next(iter(re.findall(WAIT_ID, printed)), self.wait_id)
                assert printed == re.sub(WAIT_ID, self.wait_id or "", shown)
        elif name := re.search(r"Save this as\s+`(\S+)`:", prose):
            (self.project / name[1]).write_text(block)
        else:
            path = self.project / re.search(r"in place\s+of the last line of `(\S+)`:", prose)[1]
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]) + block)

    def run(self, command):
        self.shell.stdin.write(f'{command}\nprintf "\\nstatus %d\\n" $?\n')
        printed = ""
        while not (line := self.shell.stdout.readline()).startswith("status "):
            assert line, f"The shell ended at: {command}"
            printed += line
        assert line == "status 0\n", f"{command}\n{printed}"
        return printed.removesuffix("\n")


def test_the_tutorial_works_as_written(tmp_path, free_port):
    if not (shutil.which("uv") and shutil.which("curl")):
        pytest.skip("needs uv and curl on the path")
    (tmp_path / "turnkeeper").symlink_to(EXAMPLES.parents[1])
    port, environ = str(free_port()), os.environ | uv_folders()
    for name in ("OPENCLAW_STATE_DIR", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE"):
        environ.pop(name, None)
    with MockProvider(api_key="your-key") as provider:
        provider.script(*MODEL)
        own = {"HOME": str(tmp_path), "OPENAI_BASE_URL": provider.base_url}
        with subprocess.Popen(
            ["bash"],
            cwd=tmp_path,
            env=environ | own | {"OPENCLAW_GATEWAY_PORT": port},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            start_new_session=True,
        ) as shell:
            try:
                reader = Reader(shell, tmp_path)
                reader.run(SYSTEMD)
                page = PAGE.replace("18789", port)
                for part in re.findall(r"(.*?)^```(\w+)\n(.*?)^```", page, re.S | re.M):
                    reader.follow(*part)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)

    assert "How much is a kettle?" in str(provider.requests[2])
    results = [m["content"] for m in provider.requests[-1]["messages"] if m["role"] == "tool"]
    assert results[0] == '[["1042","kettle",80,0]]'
    assert results[-1].endswith("Refunded 80 dollars.")
    with closing(sqlite3.connect(reader.project / "shop.db")) as database:
        assert database.execute("SELECT refunded FROM orders").fetchall() == [(80,), (0,)]
    assert zipfile.is_zipfile(reader.project / "monday.zip")


def uv_folders():
    """uv keeps its downloads and settings in the real home directory."""
    cache = subprocess.check_output(["uv", "cache", "dir"], text=True).strip()
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return {"UV_CACHE_DIR": cache, "XDG_CONFIG_HOME": settings}
