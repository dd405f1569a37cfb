"""Waiting for work that must not be cut short."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any


async def to_the_end[Result](work: Awaitable[Result]) -> Result:
    """A cancellation takes effect once the work has ended, so the caller's locks and files last as long as it does."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # which nobody is left to hear of
        raise


async def on_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, function, *arguments))
