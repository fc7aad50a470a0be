"""The params that need `operator.admin`, in methods that otherwise need less. All pure."""

from turnkeeper.protocol.params import chat, sessions, waits
from turnkeeper.runtime.actor.commands import parse_command

_WRITERS_FIELDS = frozenset(
    {"title", "label", "category", "pinned", "archived", "paused", "unread"}
)
_RESET_COMMANDS = ("new", "reset")
_SETTING_COMMANDS = ("model", "think", "verbose", "queue")


def needs_admin(params: object) -> bool:
    match params:
        case chat.ChatSend():
            is_command = _commands_count(params) and _is_admin_command(params.message)
            return is_command or params.model is not None
        case chat.ChatEdit():
            return params.model is not None
        case chat.Agent():
            is_routed = params.deliver and params.to  # Then `commands.allowFrom` decides.
            chooses_model = bool(params.provider or params.model)
            return chooses_model or (not is_routed and _is_admin_command(params.message))
        case sessions.Send():
            return _is_admin_command(params.message)
        case sessions.Create():
            return _is_admin_command(params.first_message)
        case sessions.Patch():
            return not _WRITERS_FIELDS.issuperset(params.changes)
        case waits.ListWaits():
            return params.user is None
        case sessions.Delete():
            return not params.archived_only
    return False


def _commands_count(params: chat.ChatSend) -> bool:
    """Whether slash commands count on the caller's own authority, and not by `allowFrom`."""
    if params.commands_count is None:
        return params.respond and not (params.sender or params.inbound)
    return params.respond and params.commands_count


def _is_admin_command(text: str) -> bool:
    """Whether `text` is a slash command whose matching method needs admin."""
    command, argument = parse_command(text) or (None, "")
    name = command and command.name
    return name in _RESET_COMMANDS or (name in _SETTING_COMMANDS and bool(argument))
