"""Keeping a long-lived process's memory near what it uses. Only glibc needs this, or has it."""

import ctypes
import platform

_M_ARENA_MAX = -8
_TRIM_SECONDS = 10

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Or each thread has its own, which creeps up to the most that any job needs."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)


async def return_free_pages() -> None:
    """By itself, glibc returns only those at the heap's end."""
    import trio

    while _glibc:
        _glibc.malloc_trim(0)
        await trio.sleep(_TRIM_SECONDS)
