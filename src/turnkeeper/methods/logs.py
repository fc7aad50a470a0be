"""The handler of `logs.tail`."""

from functools import partial

from turnkeeper.disk import Disk
from turnkeeper.methods.call import Call
from turnkeeper.protocol.discovery import log_path
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params.system import LogsTail


async def logs_tail(call: Call, params: LogsTail) -> Json:
    """Gives `{lines, cursor, truncated, reset}`. Pass `cursor` back to follow the log."""
    disk = call.runtime.storage.disk
    return await disk.run(partial(_tail, disk, str(log_path(call.config)), params))


def _tail(disk: Disk, path: str, params: LogsTail) -> Json:
    """The last whole lines after the cursor. A cursor past the end means a rotated log."""
    if not disk.stamp(path):  # Nothing has been logged, or only the HTTP app is embedded.
        return {"file": path, "cursor": 0, "size": 0, "lines": []}
    with disk.opened(path, "read-link") as fd:
        size = stamp.size if (stamp := disk.stamp(fd)) else 0
        reset = (params.cursor or 0) > size
        cursor = 0 if reset else params.cursor or 0
        start = max(cursor, size - params.max_bytes - 1)
        *lines, unfinished = disk.read_at(fd, start, size - start).split(b"\n")
    whole = lines[1:] if start > cursor else lines
    return {
        "file": path,
        "cursor": size - len(unfinished),
        "size": size,
        "lines": [line.decode(errors="replace") for line in whole[-params.limit :]],
        "truncated": start > cursor or len(whole) > params.limit,
        "reset": reset,
    }
