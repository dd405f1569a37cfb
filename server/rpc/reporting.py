"""What the handlers of both services do alike: parse a request, and count, log and report how it ended."""

import contextlib
import traceback
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from lossd.protos import status
from lossd.protos.errors import Cancelled, InvalidArgument, LossdError
from lossd.server.telemetry.failures import as_failure
from lossd.server.telemetry.logs import log_request, new_id
from lossd.server.telemetry.metrics import Metrics

type Context = grpc.aio.ServicerContext[Any, Any]


def parse[Request: Message](kind: type[Request], message: bytes) -> Request:
    try:
        return kind.FromString(message)
    except DecodeError:  # for which gRPC would say UNKNOWN, and log a traceback
        raise InvalidArgument(f"the request is not a valid {kind.__name__}.") from None


def clear_frames(error: BaseException | None) -> None:
    """gRPC keeps an RPC's exception in a reference cycle, where its frames would keep a deleted parameter alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Reporter:
    """For RPCs that are not a `Call`, which reports itself."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    @contextlib.asynccontextmanager
    async def reporting(self, rpc: str, context: Context, op: str = "none") -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            clear_frames(error)
            if not isinstance(error, Exception):
                raise
            has_left = isinstance(error, grpc.aio.InternalError)  # how gRPC says that a write has no reader
            await self.refuse(rpc, op, Cancelled("the caller has left.") if has_left else as_failure(error), context)
        self._metrics.count(rpc, op, None)

    async def refuse(self, rpc: str, op: str, error: LossdError, context: Context) -> None:
        self._metrics.count(rpc, op, error)
        log_request(new_id(), error, rpc=rpc, op=op, peer=context.peer())
        await context.abort_with_status(status.to_status(error))
