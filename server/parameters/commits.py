"""When puts, loads and writes take effect, and what became of them, for a caller whose time ran out before the answer.

A shard holds a change once it has done all that can fail, until the client has heard that from every shard.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from lossd.protos.errors import Cancelled
from lossd.protos.parameters_pb2 import SettleResponse

from .parameter import Parameter
from .waiting import to_the_end

Result = TypeVar("Result")

_MOST_REMEMBERED = 256
_LONGEST_WAIT_SECONDS = 0.1  # so that a client need not cancel a wait that it has no more use for
_WITHDRAWN = "the call was withdrawn. Nothing was changed."


class Commits:
    def __init__(self) -> None:
        self._outcomes: OrderedDict[int, SettleResponse] = OrderedDict()  # by the call's id
        self._held: dict[asyncio.Future[bool], tuple[int, int]] = {}  # whether it is committed; its change and call
        self._news = asyncio.Condition()

    def settle(self, call: int) -> SettleResponse:
        """Withdraws a call that has not begun to take effect."""
        for decision in [decision for decision, (_, its) in self._held.items() if its == call]:
            if not decision.done():
                decision.set_result(False)
            elif decision.result():
                return SettleResponse(is_under_way=True)
        return self._outcomes.get(call) or self._record(call, SettleResponse())

    async def when_committed(self, change: int, call: int, finish: Callable[[], Awaitable[Result]]) -> Result:
        """Hold a call, unless `change` is 0. Once it is committed, it goes on even if its caller leaves."""
        if not change:
            return await finish()
        self._check_not_withdrawn(call)
        decision: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._held[decision] = change, call
        try:
            async with self._news:
                self._news.notify_all()
            if not await asyncio.shield(decision):
                raise Cancelled(_WITHDRAWN)
            return await to_the_end(finish())
        finally:
            del self._held[decision]

    async def is_held(self, change: int) -> bool:
        """Waits a while for it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS), self._news:
                await self._news.wait_for(lambda: self._undecided(change))
        return bool(self._undecided(change))

    def commit(self, change: int) -> None:
        for decision in self._undecided(change):
            decision.set_result(True)

    def _undecided(self, change: int) -> list[asyncio.Future[bool]]:
        return [decision for decision, (its, _) in self._held.items() if its == change and not decision.done()]

    def _check_not_withdrawn(self, call: int) -> None:
        if self._outcomes.get(call) == SettleResponse():
            raise Cancelled(_WITHDRAWN)

    @contextlib.contextmanager
    def committing(self, call: int, parameters: Sequence[Parameter]) -> Iterator[None]:
        """The block puts the parameters in place, and the list holds them once it has."""
        self._check_not_withdrawn(call)
        self._record(call, SettleResponse(is_under_way=True))
        try:
            yield
        finally:
            self._record(call, SettleResponse(parameters=[each.describe() for each in parameters]))

    def _record(self, call: int, outcome: SettleResponse) -> SettleResponse:
        if call:
            self._outcomes[call] = outcome
            if len(self._outcomes) > _MOST_REMEMBERED:
                self._outcomes.popitem(last=False)
        return outcome
