"""A private server is a part of its owner's process. It ends with that, and neither drains nor saves."""

import asyncio
import contextlib
import os
import select
import sys
from typing import NoReturn

from lossd.protos.addresses import unix_path
from lossd.protos.sharing import socket_beside

from .lifecycle import Server

_POLL_SECONDS = 0.2


async def end_with_owner(owner: int, listen: str, ready: asyncio.Future[Server]) -> NoReturn:
    """Even while it warms up. If the owner releases it to the other ranks of its job, it waits for those."""
    is_released = await _last_word(owner) == "release"
    if ready.done():
        parameters = ready.result().engine.parameters
        while is_released and parameters.has_live_clients():
            await asyncio.sleep(_POLL_SECONDS)
        parameters.close()
    with contextlib.suppress(OSError):
        if path := unix_path(listen):
            for socket in path, socket_beside(path):
                socket.unlink(missing_ok=True)
            path.parent.rmdir()
    os._exit(0)


async def _last_word(owner: int) -> str:
    """A line on standard input, or nothing from an owner that was killed."""
    loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, has_spoken.set)
    while os.getppid() == owner and not has_spoken.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(has_spoken.wait(), _POLL_SECONDS)
    loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip() if select.select([sys.stdin], [], [], 0)[0] else ""
