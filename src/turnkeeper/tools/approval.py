"""Whether a call needs an approval, and whose."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

from turnkeeper.config.schema import ToolPolicy
from turnkeeper.runs.waits import Approver
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.schemas import NotUnderstoodError, Schema, alternatives
from turnkeeper.tools.user_code import call_function

logger = logging.getLogger(__name__)

Approval = bool | Literal["user"] | Callable[..., Any]
"""`True` for an operator's approval, `"user"` for the sender's, or a function that returns either.

The function may be async. Its parameters are any of the tool's, and `context`.
"""

_CONTEXT = "context"


def check_approval(approval: object, schema: Schema) -> None:
    """Raises `NotUnderstoodError` unless `approval` suits a tool with these parameters."""
    if not callable(approval):
        if not (isinstance(approval, bool) or approval == "user"):
            raise NotUnderstoodError('its approval is True, "user", or a function')
        return
    known = {name for each in alternatives(schema, schema) for name in each.get("properties", ())}
    for name, parameter in inspect.signature(approval).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD and name not in (*known, _CONTEXT):
            raise NotUnderstoodError(
                f"its approval function takes {name!r}, which it does not have"
            )


async def approver_of(
    name: str,
    approval: Approval,
    arguments: Mapping[str, Any],
    context: ToolContext,
    policies: Iterable[ToolPolicy],
) -> Approver | None:
    """The strictest of what the tool and the config ask for; `None` if the call may run at once."""
    asked = [
        each
        for policy in policies
        for pattern, each in policy.approval.items()
        if fnmatchcase(name.lower(), pattern.lower())
    ]
    asked.append(await _ask(name, approval, arguments, context) if callable(approval) else approval)
    if any(each and each != "user" for each in asked):
        return "operator"
    return "user" if "user" in asked else None


async def _ask(
    name: str, function: Callable[..., Any], arguments: Mapping[str, Any], context: ToolContext
) -> Any:
    """An argument that the model left out is `None`, unless the function has a default for it."""
    keywords: dict[str, Any] = {}
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords = {**arguments, **keywords}
        elif key in arguments or key == _CONTEXT or parameter.default is parameter.empty:
            keywords[key] = arguments.get(key, context if key == _CONTEXT else None)
    try:
        return await call_function(partial(function, **keywords))
    except Exception:  # A rule that cannot be worked out must not let the call through.
        logger.exception("The approval function of tool %s failed, so an operator decides", name)
        return True
