"""What happens to messages that arrive while their session is busy."""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from turnkeeper.config.schema import QueueConfig, QueueMode
from turnkeeper.sessions.rows import Row

_MODES = get_args(QueueMode)


class Waiting(msgspec.Struct, frozen=True):
    arrived_ms: int
    kin: Hashable | None
    """Messages may share a turn only if this is equal: same sender, route and options.

    `None` for one that never shares, and never interrupts.
    """


class Step(msgspec.Struct, frozen=True):
    take: int = 0
    """How many waiting messages the next turn answers, or the running turn takes in."""
    not_before_ms: int = 0
    interrupt: bool = False


def queue_settings(config: QueueConfig, row: Row | None, channel: str | None) -> QueueConfig:
    """The session's own choices, then its channel's, then the config's."""
    mode = config.by_channel.get(channel or "", config.mode)
    if row and row.queue_mode in _MODES:
        mode = cast(QueueMode, row.queue_mode)
    debounce_ms = row.queue_debounce_ms if row else None
    if mode == config.mode and debounce_ms is None and not (row and row.queue_cap):
        return config
    return replace(
        config,
        mode=mode,
        debounce_ms=config.debounce_ms if debounce_ms is None else debounce_ms,
        cap=(row and row.queue_cap) or config.cap,
    )


def next_step(settings: QueueConfig, running: Waiting | None, waiting: Sequence[Waiting]) -> Step:
    """`running` is the message that the turn in progress answers, if there is one."""
    if not waiting:
        return Step()
    kin = (running or waiting[0]).kin
    alike = list(takewhile(lambda message: kin is not None and message.kin == kin, waiting))
    match settings.mode, running:
        case "collect", None if alike:
            return Step(len(alike), alike[-1].arrived_ms + settings.debounce_ms)
        case "steer", Waiting():
            return Step(len(alike))
        case "interrupt", Waiting():
            return Step(interrupt=kin is not None and waiting[-1].kin is not None)
    return Step(0 if running else 1)
