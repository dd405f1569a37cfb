"""One thread in each process for all that the SDK does later: deadlines, retries and freeing idle memory."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable


class DeliveryThread(threading.Thread):
    """A thread that ends calls and so runs their futures' callbacks. It cannot wait for a call."""


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    DeliveryThread(target=loop.run_forever, name="lossd-timers", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)


def later(seconds: float, callback: Callable[[], None]) -> None:
    loop = _loop()
    loop.call_soon_threadsafe(loop.call_later, seconds, callback)
