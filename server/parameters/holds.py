"""A shard holds a put or an edit once it has done all that can fail, until the client has heard that from every shard.

Shard 0 lets the changes of one parameter take turns, and clients commit there last, so all shards see one order.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from lossd.protos.errors import Cancelled

from .commits import WITHDRAWN, Commits
from .parameter import Name
from .waiting import to_the_end

type Hold = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]  # runs the rest of a change, once it may

_LONGEST_WAIT_SECONDS = 0.1  # so that a client need not cancel a wait that it has no more use for


@dataclass(eq=False)
class _Change:
    name: Name
    id: int  # which is the same for all ranks that make it
    call: int
    scope: asyncio.Timeout  # which ends the call if it is withdrawn
    committed: asyncio.Event = field(default_factory=asyncio.Event)


class Holds:
    def __init__(self, commits: Commits, *, takes_turns: bool) -> None:
        self._commits, self._takes_turns, self._news = commits, takes_turns, asyncio.Event()
        self._changes: set[_Change] = set()
        self._held: list[_Change] = []  # in the order in which they were prepared, until they have ended

    @contextlib.asynccontextmanager
    async def changing(self, name: Name, change: int, call: int) -> AsyncIterator[Hold]:
        """The block prepares, and ends if the call is withdrawn. With a `change` of 0 nothing is held."""
        if not change:
            yield lambda finish: finish()
            return
        self._commits.check_not_withdrawn(call)
        own = _Change(name, change, call, asyncio.timeout(None))
        try:
            async with own.scope:
                self._changes.add(own)
                yield functools.partial(self._hold, own)
        except TimeoutError:
            if not own.scope.expired():
                raise
            raise Cancelled(WITHDRAWN) from None
        finally:
            self._forget(own)

    async def _hold(self, change: _Change, finish: Callable[[], Awaitable[Any]]) -> Any:
        """Once it is committed, it goes on even if its caller leaves."""
        if change in self._changes:
            self._held.append(change)
            self._announce()
        await change.committed.wait()
        return await to_the_end(finish())

    async def is_held(self, change: int) -> bool:
        """Waits a moment for it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while not self._ready(change):
                    await self._news.wait()
        return bool(self._ready(change))

    def names(self) -> set[Name]:
        """Of the parameters with a change that is held, or committed and not yet made."""
        return {each.name for each in self._held}

    def commit(self, change: int) -> None:
        for each in self._ready(change):
            each.committed.set()

    def withdraw(self, call: int) -> bool:
        """False if it is too late for that."""
        found = [each for each in self._changes if each.call == call]
        if any(each.committed.is_set() for each in found):
            return False
        for each in found:
            self._forget(each)
            each.scope.reschedule(0)
        return True

    def _ready(self, change: int) -> list[_Change]:
        first = {each.name: each.id for each in reversed(self._held)} if self._takes_turns else {}
        waiting = [each for each in self._held if each.id == change and not each.committed.is_set()]
        return [each for each in waiting if first.get(each.name, change) == change]

    def _forget(self, change: _Change) -> None:
        self._changes.discard(change)
        self._held = [each for each in self._held if each is not change]
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
