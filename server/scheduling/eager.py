"""Tasks that start at once, as Python's own can from 3.12 on. One that never waits costs no turn of the event loop."""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_now(work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
    """As `create_task`. Until it first waits, `work` has no task of its own, so it cannot use `asyncio.timeout`."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[Result] = loop.create_future()
    try:
        awaited = work.send(None)
    except StopIteration as stop:
        ended.set_result(stop.value)
    except Exception as error:
        ended.set_exception(error)
    else:
        return loop.create_task(_Rest(work, awaited))
    return ended


class _Rest(Coroutine[Any, Any, Any]):
    """A coroutine that waits already. Its task's first step learns what for."""

    def __init__(self, work: Coroutine[Any, Any, Any], awaited: asyncio.Future[Any] | None) -> None:
        self._work, self._awaited = work, awaited
        if awaited is not None:
            awaited._asyncio_future_blocking = False  # as a task does, so that others can wait for it too

    def send(self, value: Any) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is None:
            return self._work.send(value)
        awaited._asyncio_future_blocking = True
        return awaited

    def throw(self, *exception: Any) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            awaited.cancel()
        return self._work.throw(*exception)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only its task runs it")
