"""A readers-writer lock for the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager


class Turns:
    """Turns are given in order of arrival, so a stream of shared ones cannot keep an exclusive one waiting."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[bool, asyncio.Future[None]]] = deque()
        self._holders, self._exclusive = 0, False

    async def take(self, *, exclusive: bool) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((exclusive, turn))
        self._give()
        try:
            await turn
        except asyncio.CancelledError:
            self._holders -= not turn.cancelled()
            self._give()
            raise

    def leave(self) -> None:
        self._holders -= 1
        self._give()

    def _give(self) -> None:
        while self._waiting:
            exclusive, turn = self._waiting[0]
            if not turn.cancelled():
                if self._holders and (exclusive or self._exclusive):
                    return
                self._holders, self._exclusive = self._holders + 1, exclusive
                turn.set_result(None)
            self._waiting.popleft()


async def holding(*, shared: Iterable[Turns] = (), exclusive: Iterable[Turns] = ()) -> AbstractContextManager[object]:
    """Takes a turn of each, which the result leaves. All take them in one order, so none wait for each other."""
    wanted = dict.fromkeys(shared, False) | dict.fromkeys(exclusive, True)
    with contextlib.ExitStack() as stack:
        for turns in sorted(wanted, key=id):
            await turns.take(exclusive=wanted[turns])
            stack.callback(turns.leave)
        return stack.pop_all()
