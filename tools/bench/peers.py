"""The libraries that Turnkeeper is compared with, and the environment that they run in."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

_REQUIREMENTS = Path(__file__).with_name("libraries") / "requirements.txt"
_ENVIRONMENT = Path(__file__).parents[2] / "dist/peers"
PYTHON = _ENVIRONMENT / "bin/python"

PEER_LIBRARIES = {
    "agents-sdk": ("Agents SDK", "openai-agents"),
    "pydantic-ai": ("Pydantic AI", "pydantic-ai-slim"),
    "langgraph": ("LangGraph", "langgraph"),
    "dbos": ("DBOS", "dbos"),
}
"""Each target's name for readers, and the package that its version is taken from."""


def titles() -> dict[str, str]:
    pins = dict(re.findall(r"^([\w-]+)\S*==(\S+)", _REQUIREMENTS.read_text(), re.MULTILINE))
    return {target: f"{name} {pins[package]}" for target, (name, package) in PEER_LIBRARIES.items()}


def install() -> None:
    """Make the environment, unless it has today's requirements. That needs a package index."""
    installed = _ENVIRONMENT / _REQUIREMENTS.name
    if installed.exists() and installed.read_text() == _REQUIREMENTS.read_text():
        return
    if not (uv := shutil.which("uv")):
        sys.exit("The peers are installed with uv, which is not on PATH.")
    print(f"Installing the peers in {_ENVIRONMENT}", file=sys.stderr)
    make = ["venv", "--clear", "--python", sys.executable, _ENVIRONMENT]
    fill = ["pip", "install", "--compile-bytecode", "--python", PYTHON, "-r", _REQUIREMENTS]
    for command in (make, fill):
        if subprocess.run([uv, "--quiet", *map(str, command)]).returncode:
            sys.exit("The peers could not be installed. Name the other targets with --targets.")
    shutil.copy(_REQUIREMENTS, installed)
