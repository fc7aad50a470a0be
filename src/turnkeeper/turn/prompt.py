"""The system prompt."""

from collections.abc import Mapping
from datetime import date
from functools import lru_cache

from turnkeeper.config.schema import AgentConfig
from turnkeeper.transcript.tokens import estimate_tokens

DEFAULT_PROMPT = (
    "Have a friendly conversation with the user. "
    "Answer their questions, and remember the conversation so far."
)
"""Told that it is "a helpful assistant", the local model refuses to recall what a person said."""
PUBLIC_FILES = ("AGENTS.md", "SOUL.md", "IDENTITY.md")
PRIVATE_FILES = ("USER.md", "MEMORY.md")
"""They are about the operator, so other people's sessions never see them."""


def system_prompt(instructions: str, extra: str | None, today: date | None) -> str:
    """The agent's instructions, one run's own, and last the date, which changes most often."""
    return "\n\n".join(filter(None, (instructions, extra, _dated(today) if today else None)))


@lru_cache(maxsize=4)
def _dated(today: date) -> str:
    return f"Today is {today:%A}, {today.isoformat()}."


def workspace_prompt(files: Mapping[str, str], agent: AgentConfig, *, private: bool) -> str:
    """The instructions of an agent that was given none: its workspace's files, within its caps."""
    if agent.context_injection == "never":
        return DEFAULT_PROMPT
    sections: list[str] = []
    room = agent.bootstrap_total_max_chars
    for name in PUBLIC_FILES + (PRIVATE_FILES if private else ()):
        text, cap = files.get(name, "").strip(), min(room, agent.bootstrap_max_chars)
        if text and cap:
            ending = f"\n[The rest of {name} did not fit.]" if len(text) > cap else ""
            sections.append(f'<file name="{name}">\n{text[:cap]}{ending}\n</file>')
            room -= min(len(text), cap)
    if not sections:
        return DEFAULT_PROMPT
    return "\n\n".join(
        ["These files from your workspace say who you are and how to act.", *sections]
    )


@lru_cache(maxsize=64)
def estimate_prompt(system: str) -> int:
    """Prompts are long, and the same from turn to turn."""
    return estimate_tokens(system)
