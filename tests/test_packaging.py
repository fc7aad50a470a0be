"""The package as users install it, run from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.mock_provider import MockProvider

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.packaging


def run(*command, cwd, **environ):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_chat_that_continues(tmp_path, source):
    if not shutil.which("uv"):
        pytest.skip("needs uv on the path")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--out-dir", tmp_path, cwd=ROOT)
        (package,) = tmp_path.glob("*.whl")
    run("uv", "venv", "env", cwd=tmp_path)
    run("uv", "pip", "install", "--python", "env", package, cwd=tmp_path)
    (installed,) = tmp_path.glob("env/lib/*/site-packages/turnkeeper")
    assert (installed / "py.typed").exists()
    assert (installed / "models/published/LICENSE").exists()
    assert (installed / "server/console/index.html").exists()
    (state := tmp_path / "state").mkdir()
    with MockProvider() as provider:
        (state / "openclaw.json").write_text(json.dumps(provider.config()))
        for text in ("one", "two"):
            chat = (tmp_path / "env/bin/turnkeeper", "chat", "-m", text)
            assert run(*chat, cwd=tmp_path, OPENCLAW_STATE_DIR=str(state)) == f"re: {text}\n"
    assert [m["content"] for m in provider.requests[-1]["messages"][1:]] == [
        "one",
        "re: one",
        "two",
    ]


def test_the_pins_cover_every_dependency_and_name_no_address():
    pins = (ROOT / "deploy/requirements.txt").read_text()
    options = ("--no-default-groups", "--no-hashes", "--no-emit-project", "--extra", "postgres")
    needed = run("uv", "export", "--quiet", *options, cwd=ROOT)
    names = re.compile(r"^([\w.-]+)==", re.MULTILINE)
    assert set(names.findall(needed)) <= set(names.findall(pins))
    assert "://" not in pins
