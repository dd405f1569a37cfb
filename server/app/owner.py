"""A private server is a part of its owner's process. It ends with that, and neither drains nor saves."""

import asyncio
import contextlib
import os
import select
import sys
import time
from typing import NoReturn

import psutil

from lossd.protos.addresses import unix_path
from lossd.protos.sharing import socket_beside

from .lifecycle import Server

_POLL_SECONDS, _RECONNECT_SECONDS = 0.2, 0.5


async def end_with_owner(owner: int, listen: str, ready: asyncio.Future[Server]) -> NoReturn:
    """Even while it warms up. If the owner releases it to the other ranks of its job, it waits for those."""
    is_released = await _last_word(owner) == "release"
    if ready.done():
        server = ready.result()
        if is_released:
            await _until_unused(server.listen)
        server.engine.parameters.close()
    with contextlib.suppress(OSError):
        if path := unix_path(listen):
            for socket in path, socket_beside(path):
                socket.unlink(missing_ok=True)
            path.parent.rmdir()
    os._exit(0)


async def _until_unused(listen: str) -> None:
    """By its connections. Those outlast a rank that is too busy for heartbeats, and end at once with a killed one."""
    used = time.monotonic()
    while time.monotonic() < used + _RECONNECT_SECONDS:
        await asyncio.sleep(_POLL_SECONDS)
        if _has_connections(listen):
            used = time.monotonic()


def _has_connections(listen: str) -> bool:
    if path := unix_path(listen):
        sockets = [each for each in psutil.Process().net_connections("unix") if str(each.laddr) == str(path)]
        return len(sockets) > 1  # of which one listens
    return any(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


async def _last_word(owner: int) -> str:
    """A line on standard input, or nothing from an owner that was killed."""
    loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, has_spoken.set)
    while os.getppid() == owner and not has_spoken.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_spoken.wait(), _POLL_SECONDS)
    loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip() if select.select([sys.stdin], [], [], 0)[0] else ""
