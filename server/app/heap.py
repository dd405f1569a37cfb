"""Has glibc give freed memory back to the system when the server nears its limit.

gRPC's buffers, scratch and small parameters come from malloc, which keeps what is freed for reuse. That saves time, and
malloc cannot tell how much of it is resident, so this watches the size of the process.
"""

import asyncio
import ctypes
import mmap
from pathlib import Path
from typing import BinaryIO

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_M_ARENA_MAX = -8

_FASTEST_GROWTH = 8 * 1024**3  # bytes a second, which says how soon the size could reach the limit
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0
_LEAST_GROWTH = 8 * 1024**2  # between trims, so that a server that is simply full does not trim all the time


def use_one_arena() -> None:
    """Call this before threads start. An arena for each would keep up to 64 MiB that no trim gives back."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


async def trim_beyond(limit: int) -> None:
    """Trim the heap whenever the process has grown by more than `limit` from its size now."""
    if not _IS_GLIBC:
        return
    with Path("/proc/self/statm").open("rb", buffering=0) as statm:
        trimmed = _size(statm)
        ceiling = trimmed + limit
        while True:
            size = _size(statm)
            trimmed = min(trimmed, size)
            if size > max(ceiling, trimmed + max(_LEAST_GROWTH, limit // 64)):
                _libc.malloc_trim(0)
                trimmed = _size(statm)
            await asyncio.sleep(min(max((ceiling - size) / _FASTEST_GROWTH, _SHORTEST_PAUSE), _LONGEST_PAUSE))


def _size(statm: BinaryIO) -> int:
    statm.seek(0)
    return int(statm.read().split()[1]) * mmap.PAGESIZE
