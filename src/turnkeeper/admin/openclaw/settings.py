"""Making a copy of OpenClaw's config fit to run here. All of this blocks, and none writes."""

import json
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from turnkeeper.config.agents import read_agents
from turnkeeper.config.cutting import cut
from turnkeeper.config.files import absolute_path, read_text
from turnkeeper.config.load import load_config
from turnkeeper.config.reader import Reader
from turnkeeper.config.tree import Node, build, merge
from turnkeeper.config.variables import UnresolvedError
from turnkeeper.errors import ConfigError

Steps = tuple[str | tuple[str], ...]
"""A setting's path. A string is a key, and `(id,)` is the element of a list that has this id."""

_MAX_REFUSALS = 50
_RESTRICTIONS = {"models", "sendPolicy", "sandbox", "commands", "id"}
"""Without one of these, conversations could go where the user did not mean them to."""


class Adapted(NamedTuple):
    text: str
    """Our `openclaw.json`: the source's, less the paths that lead back to it."""
    overlay: dict[str, Any]
    """Our `turnkeeper.json`."""
    changes: list[str]
    problems: list[str]


def workspaces_of(
    root: Node, source: Path, environ: Mapping[str, str]
) -> tuple[dict[str, Path], str]:
    """Each agent's workspace, and the default agent's id. A mistake in another key is no bar."""

    def only(node: Node) -> Node:
        kept = ("id", "default", "workspace", "systemAgent")
        return node.holding({key: node[key] for key in kept if node[key].is_set})

    agents, reader = root["agents"], Reader(environ, source, Node(None, ""))
    listed = agents["list"].holding([only(entry) for entry in agents["list"].elements])
    pared = agents.holding({"defaults": only(agents["defaults"]), "list": listed})
    found, default_id = read_agents(reader, pared, source)
    return {name: agent.workspace for name, agent in found.items()}, default_id


def adapt(
    path: Path,
    root: Node,
    environ: Mapping[str, str],
    profiles: Mapping[str, str],
    *,
    uses_sqlite: bool,
) -> Adapted:
    """Our two config files, for the settings `root` that were read from `path`.

    `profiles` names, by provider, the auth profile whose key will be in our `.env`. `uses_sqlite`
    says that the settings are of OpenClaw 2026.9.
    """
    adapted = Adapted(_own_text(path, root), {}, [], [])
    limits = (root.at("session", "maintenance", name) for name in ("pruneAfter", "maxEntries"))
    if uses_sqlite and any(limit.is_set for limit in limits):
        _put(adapted.overlay, ("session", "maintenance", "mode"), "warn")
        adapted.changes.append(
            'session.maintenance.mode is "warn": past its limits OpenClaw archives a session, and '
            "Turnkeeper would delete it."
        )
    for provider, profile in profiles.items():
        # OpenClaw 2026.9 writes a profile's name where the key would be.
        if root.at(*(place := ("models", "providers", provider, "apiKey"))).value == profile:
            _put(adapted.overlay, place, None)
    for steps, node in _walk(root):
        if steps[0] == "agents" and steps[-2:] == ("heartbeat", "every"):
            _put(adapted.overlay, steps, "0m")
        elif steps[:2] == ("secrets", "providers") and steps[-1] == "path":
            written = str(node.value)
            if not written.startswith(("/", "~", "$")):
                _put(adapted.overlay, steps, str(absolute_path(written, environ, path.parent)))
    shared: dict[Path, str] = {}
    workspaces, _ = workspaces_of(root, path.parent, environ)
    for entry, (agent_id, workspace) in zip(
        root["agents"]["list"].elements, workspaces.items(), strict=False
    ):
        if list(workspaces.values()).count(workspace) > 1:
            name = shared.setdefault(workspace, f"workspace-{agent_id}")
            _put(adapted.overlay, ("agents", "list", (entry["id"].value,), "workspace"), name)
    _settle_refusals(adapted, path, root, environ)
    return adapted


def _own_text(path: Path, root: Node) -> str:
    """Comments are kept, unless the settings come from several files and have to be joined."""
    text = read_text(path)
    if "$include" in text:
        root = build(plain := _plain(root), "")
        text = json.dumps(plain, indent=2) + "\n"
    agents = root["agents"]
    workspaces = [entry["workspace"] for entry in (agents["defaults"], *agents["list"].elements)]
    for node in (*workspaces, root["session"]["store"]):
        text = cut(text, node.path) if node.is_set else text
    return text


def _settle_refusals(adapted: Adapted, path: Path, root: Node, environ: Mapping[str, str]) -> None:
    """Load the source's config again and again, each time without the setting that was refused."""
    probing: dict[str, Any] = json.loads(json.dumps(adapted.overlay))
    if root["session"]["store"].is_set:
        _put(probing, ("session", "store"), None)
    for _ in range(_MAX_REFUSALS):
        try:
            load_config(path.parent, probing, environ=environ, path=path)
        except ConfigError as error:
            refusal, missing = str(error), isinstance(error, UnresolvedError)
        else:
            return
        places = _walk(merge(root, build(probing, "config overrides")))
        steps, node = next(
            ((s, n) for s, n in places if refusal.startswith(f"{n.place}: ")), ((), root)
        )
        said = refusal.removeprefix(f"{node.source}: ")
        if missing or not steps or _RESTRICTIONS.intersection(steps):
            adapted.problems.append(said)
            if not steps:
                return
            _put(probing, steps[:1] if steps[0] == "models" else steps, None)
            continue
        changes, effect = _instead(steps)
        for settings in (probing, adapted.overlay):
            for place, value in changes.items():
                _put(settings, place, value)
        adapted.changes.append(f"{said} {effect}")


def _instead(steps: Steps) -> tuple[dict[Steps, object], str]:
    """A protection that cannot be given is replaced by a stricter one."""
    if steps[0] == "gateway":
        return {
            steps: None,
            ("gateway", "bind"): "loopback",
        }, "For now it is unset, and the gateway is on loopback."
    if "tools" in steps and "contextPruning" not in steps:
        policy = steps[: steps.index("tools") + 1]
        return {
            steps[: len(policy) + 1]: None,
            (*policy, "deny"): ["*"],
        }, "For now every tool is denied."
    if steps[:2] == ("session", "maintenance"):
        return {steps[:2]: None}, "For now the default limits apply."
    return {steps: None}, "For now it is unset."


def _walk(node: Node, steps: Steps = ()) -> Iterator[tuple[Steps, Node]]:
    """Every setting. An element that has no id can be reached only through its whole list."""
    if isinstance(node.value, dict):
        for key, member in node.members.items():
            if member.is_set:
                yield (*steps, key), member
                yield from _walk(member, (*steps, key))
    elif isinstance(node.value, list):
        for element in node.elements:
            if isinstance(element.value, dict) and isinstance(element["id"].value, str):
                yield from _walk(element, (*steps, (element["id"].value,)))
            else:
                yield steps, element
                yield from ((steps, inner) for _, inner in _walk(element))


def _put(settings: Any, steps: Steps, value: object) -> None:
    for step, following in pairwise(steps):
        if isinstance(step, tuple):
            if not any(element["id"] == step[0] for element in settings):
                settings.append({"id": step[0]})
            settings = next(element for element in settings if element["id"] == step[0])
        else:
            if settings.get(step) is None:
                settings[step] = [] if isinstance(following, tuple) else {}
            settings = settings[step]
    settings[steps[-1]] = value


def _plain(node: Node) -> object:
    if isinstance(node.value, dict):
        return {key: _plain(member) for key, member in node.members.items()}
    return [_plain(each) for each in node.elements] if isinstance(node.value, list) else node.value
