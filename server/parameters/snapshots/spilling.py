"""Room for kept rows: a share of the host's memory, and beyond that a file."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO

from lossd.protos.errors import LossdError, StorageError
from lossd.server.memory.budget import Budget
from lossd.server.parameters.storage import CHUNK_BYTES
from lossd.server.parameters.waiting import to_the_end

from .kept_rows import Run

_SHARE = 0.25  # of the memory that parameters leave, so that calls keep most of it
_BUFFER_BYTES = 2 * CHUNK_BYTES  # that a snapshot has beside the budget, as any transfer has its chunks


class Allowance:
    """What all snapshots together take from the budget. It counts as that of calls."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._taken = budget, 0

    def spare(self) -> int:
        budget = self._budget
        return max(0, min(int(_SHARE * budget.room) - self._taken, budget.room - budget.in_flight))

    def take(self, nbytes: int) -> None:
        """Or give back, if that is negative."""
        self._taken += nbytes
        self._budget.charge_to_calls(nbytes)
        self._budget.reclaim()


class Spiller:
    """Of one snapshot. From half of its memory on it writes runs to the file, so that a step seldom waits for that."""

    def __init__(
        self,
        allowance: Allowance,
        in_memory: Callable[[], list[Run]],
        open_file: Callable[[], AbstractContextManager[IO[bytes]]],
    ) -> None:
        self._allowance, self._in_memory, self._open_file = allowance, in_memory, open_file
        self._held = self._charged = self._end = 0
        self._file: IO[bytes] | None = None
        self._stack = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, "lossd-spill")  # the loop's own may all be waiting for a slow disk
        self._writing: asyncio.Task[None] | None = None
        self._failure: str | None = None

    async def make_room(self, nbytes: int) -> None:
        """Raises StorageError if that needs the file, and it cannot be written."""
        while self._held and self._held + nbytes > self._limit():
            if self._failure:
                raise StorageError(f"the server's state folder cannot take them: {self._failure}")
            await asyncio.wait([self._spill_one()])

    def added(self, nbytes: int) -> None:
        self._hold(self._held + nbytes)
        if 2 * self._held > self._limit() and not self._failure:
            self._spill_one()

    def recount(self) -> None:
        """For when runs have been dropped."""
        self._hold(sum(run.nbytes for run in self._in_memory()))

    async def close(self) -> None:
        self._failure = "it is closed."
        try:
            if self._writing:
                await to_the_end(self._writing)
        finally:
            self._hold(0)
            self._thread.shutdown(wait=False)
            self._stack.close()

    def _limit(self) -> int:
        return _BUFFER_BYTES + self._charged + self._allowance.spare()

    def _hold(self, nbytes: int) -> None:
        self._held, charged = nbytes, max(0, nbytes - _BUFFER_BYTES)
        self._allowance.take(charged - self._charged)
        self._charged = charged

    def _spill_one(self) -> asyncio.Task[None]:
        self._writing = self._writing or asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> None:
        try:
            if run := max(self._in_memory(), key=lambda run: run.nbytes, default=None):
                self._file = self._file or self._stack.enter_context(self._open_file())
                run.is_spilling, offset, self._end = True, self._end, self._end + run.nbytes
                await asyncio.wrap_future(self._thread.submit(run.spill, self._file.fileno(), offset))
                run.is_spilling = False
        except OSError as error:
            self._failure = f"{error.strerror or error}."
        except LossdError as error:
            self._failure = str(error)
        finally:
            self._writing = None
        self.recount()
        self.added(0)
