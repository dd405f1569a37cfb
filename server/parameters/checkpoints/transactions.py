"""A shard's side of a save, load or restore, which must take effect on all shards or on none.

The work runs as it would on a single server, but stops twice, until the client has heard from every shard.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from lossd.protos.errors import Conflict, LossdError
from lossd.protos.parameters_pb2 import BeginRequest, FinishRequest, PrepareRequest, TransactionResponse
from lossd.server.telemetry.failures import as_failure

from .jobs import Heartbeats

type Request = BeginRequest | PrepareRequest | FinishRequest

_PATIENCE_SECONDS = 5.0  # with a client that no longer counts as alive
_POLL_SECONDS = 0.5
_MOST_REMEMBERED = 256
_GIVEN_UP = "the shard has given the call up, because its client fell silent or the shard restarted. Make it again."


class Phases:
    """Where the work stops. On a single server it need not."""

    async def begun(self, response: TransactionResponse | None = None) -> PrepareRequest:
        """It holds what it works on, and has checked what is quick to check."""
        return PrepareRequest()

    async def prepared(self) -> None:
        """It has done all that can fail. Once this returns, it must take effect."""


type Work = Callable[[Phases], Awaitable[TransactionResponse]]


class _Transaction(Phases):
    def __init__(self, work: Work, is_client_alive: Callable[[], bool]) -> None:
        loop, kinds = asyncio.get_running_loop(), (BeginRequest, PrepareRequest, FinishRequest)
        self._requests: dict[type, asyncio.Future[Any]] = {kind: loop.create_future() for kind in kinds}
        self._responses: dict[type, asyncio.Future[Any]] = {kind: loop.create_future() for kind in kinds}
        self._is_client_alive, self.task = is_client_alive, loop.create_task(self._run(work))

    async def answer(self, request: Request) -> TransactionResponse | LossdError:
        """The work goes on if the call is dropped, and the same call again waits for the same answer."""
        if not (heard := self._requests[type(request)]).done():
            heard.set_result(request)
            if isinstance(request, FinishRequest) and not request.commit:
                self.task.cancel()
        response = self._responses[type(request)]
        await asyncio.wait([response, self.task], return_when=asyncio.FIRST_COMPLETED)
        if self.task.cancelled():
            return Conflict(_GIVEN_UP)
        return self.task.result() if not response.done() else response.result()

    async def begun(self, response: TransactionResponse | None = None) -> PrepareRequest:
        self._responses[BeginRequest].set_result(response or TransactionResponse())
        request: PrepareRequest = await self._wait_for(PrepareRequest)
        return request

    async def prepared(self) -> None:
        if not self._responses[PrepareRequest].done():
            self._responses[PrepareRequest].set_result(TransactionResponse())
        await self._wait_for(FinishRequest)  # or be cancelled by one that does not commit

    async def _wait_for(self, kind: type) -> Any:
        request, alive = self._requests[kind], time.monotonic()
        while not request.done():
            if self._is_client_alive():
                alive = time.monotonic()
            elif time.monotonic() > alive + _PATIENCE_SECONDS:
                raise Conflict(_GIVEN_UP)
            await asyncio.wait([request], timeout=_POLL_SECONDS)
        return request.result()

    async def _run(self, work: Work) -> TransactionResponse | LossdError:
        try:
            return await work(self)
        except Exception as error:
            failure = as_failure(error)
            return type(failure)(*failure.args)  # without the frames, which hold its arrays


class Transactions:
    def __init__(self, heartbeats: Heartbeats) -> None:
        self._heartbeats = heartbeats
        self._by_id: OrderedDict[int, _Transaction] = OrderedDict()

    async def begin(self, request: BeginRequest, work: Work) -> TransactionResponse:
        if request.id not in self._by_id:
            for old in [key for key, each in self._by_id.items() if each.task.done()][:-_MOST_REMEMBERED]:
                del self._by_id[old]
            self._by_id[request.id] = _Transaction(work, lambda: self._heartbeats.is_heard(request.id))
        try:
            return await self.advance(request)
        except LossdError:
            self._by_id.pop(request.id, None)  # so that it can be tried again
            raise

    async def advance(self, request: Request) -> TransactionResponse:
        transaction = self._by_id.get(request.id)
        outcome = await transaction.answer(request) if transaction else Conflict(_GIVEN_UP)
        if isinstance(outcome, TransactionResponse):
            return outcome
        if isinstance(request, FinishRequest) and not request.commit:
            return TransactionResponse()
        raise type(outcome)(*outcome.args)

    async def end_all(self) -> None:
        """Those that the client has committed take effect."""
        for key in list(self._by_id):
            with contextlib.suppress(LossdError):
                await self.advance(FinishRequest(id=key))
