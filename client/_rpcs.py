"""RPCs other than Stream, of any service: with the client's credentials, its errors and its retries.

An attempt gets a generated stub and gRPC's options, and makes the whole RPC, so that it can be made again:

    Rpc(transport, Stub, seconds).run(lambda stub, **options: stub.Unary(request, **options))
    Rpc(transport, Stub, seconds, large=True).run(lambda stub, **options: stub.Upload(chunks(), **options))
    Rpc(transport, Stub, seconds, large=True).run(lambda stub, **options: join(stub.Download(request, **options)))
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from ..protos.errors import Cancelled, DeadlineExceeded, LossdError
from ._forks import OpenRpc
from ._future import CallFuture
from ._retries import Retries
from ._timers import later
from ._transport import Transport

Reply = TypeVar("Reply")


class Rpc:
    """One call. `large` puts it on the connection that small calls do not use."""

    def __init__(
        self, transport: Transport, stub: Callable[[grpc.Channel], Any], timeout: float, *, large: bool = False
    ) -> None:
        self._transport, self._stub, self._timeout, self._large = transport, stub, timeout, large
        self._deadline = time.monotonic() + timeout
        self._retries = Retries(transport.route)

    def run(self, attempt: Callable[..., Reply]) -> Reply:
        """Needs no other thread, so that even a future's callback can wait for it."""
        while True:
            try:
                with contextlib.closing(OpenRpc()), self._translating():
                    reply = self._make(attempt)
            except LossdError as error:
                time.sleep(self._pause_after(error))
            else:
                self._transport.route.reached = True
                return reply

    def start(self, attempt: Callable[..., Any], read: Callable[[Any], Reply], future: CallFuture[Reply]) -> None:
        """The non-blocking form, for an attempt that returns gRPC's future. `read` makes the result of the reply."""

        def send() -> None:
            if future.done():
                return
            rpc = OpenRpc()
            try:
                with self._translating():
                    call = self._make(attempt)
            except BaseException as error:
                rpc.close()
                if not isinstance(error, LossdError):
                    raise
                retry(error)
            else:
                call.add_done_callback(lambda _: rpc.close())
                # The caller's callbacks must not hold up gRPC's thread, which serves the whole connection.
                call.add_done_callback(lambda _: later(0, lambda: deliver(call)))
                future.on_cancel(call.cancel)

        def deliver(call: Any) -> None:
            try:
                with self._translating():
                    reply = call.result()
            except LossdError as error:
                retry(error)
            else:
                self._transport.route.reached = True
                future.settle(read(reply))

        def retry(error: LossdError) -> None:
            try:
                later(self._pause_after(error), send)
            except LossdError as final:
                future.settle(final)

        send()

    def _make(self, attempt: Callable[..., Reply]) -> Reply:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise DeadlineExceeded("the call's timeout left it no time.")
        stub = self._transport.stub(self._stub, large=self._large)
        return attempt(stub, timeout=seconds, metadata=self._transport.metadata())

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self._transport.check_open()
            raise self._transport.route.explain(error) from None
        except grpc.FutureCancelledError:
            raise Cancelled("the call was cancelled.") from None
        except ValueError:  # how gRPC says that another thread has closed the channel
            self._transport.check_open()
            raise

    def _pause_after(self, error: LossdError) -> float:
        """Raises if there is to be no further attempt."""
        if isinstance(error, DeadlineExceeded):
            raise self._retries.cause_of_delay(self._timeout) or error
        if (pause := self._retries.pause_after(error)) is None:
            raise error
        return min(pause, max(self._deadline - time.monotonic(), 0))
