"""The handler of `logs.tail`."""

from functools import partial
from pathlib import Path

import trio

from turnkeeper.errors import StorageError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.discovery import log_path
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params.system import LogsTail


async def logs_tail(call: Call, params: LogsTail) -> Json:
    """Gives `{lines, cursor, truncated, reset}`. Pass `cursor` back to follow the log."""
    path = log_path(call.config)
    try:
        return await trio.to_thread.run_sync(partial(_tail, path, params))
    except FileNotFoundError:  # A program that embeds the gateway keeps its own log.
        return {"file": str(path), "cursor": 0, "size": 0, "lines": []}
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None


def _tail(path: Path, params: LogsTail) -> Json:
    """The last whole lines after the cursor. A cursor past the end means a rotated log."""
    with path.open("rb") as file:
        size = file.seek(0, 2)
        reset = (params.cursor or 0) > size
        cursor = 0 if reset else params.cursor or 0
        start = max(cursor, size - params.max_bytes - 1)
        file.seek(start)
        *lines, unfinished = file.read(size - start).split(b"\n")
    whole = lines[1:] if start > cursor else lines
    return {
        "file": str(path),
        "cursor": size - len(unfinished),
        "size": size,
        "lines": [line.decode(errors="replace") for line in whole[-params.limit :]],
        "truncated": start > cursor or len(whole) > params.limit,
        "reset": reset,
    }
