"""The client in its blocking and non-blocking forms, and `connect`."""

import numbers
import os
import queue
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

import grpc

from ..protos import errors
from ..protos import lossd_pb2 as pb
from ..protos.errors import Cancelled, InvalidArgument, LossdError, quoted
from ..protos.tensors import Array, Spec
from ._calls import Calls
from ._exchange import Exchange, Outcome
from ._future import CallFuture
from ._private import PrivateServer
from ._results import Results
from ._timers import DeliveryThread, later
from ._transport import Transport

_LONGEST_TIMEOUT = 1e8  # three years, which gRPC can still express

# Transports that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: set[Transport] = set()


def connect(address: str | None = None, *, timeout: float = 300.0) -> "Client":
    """A client of the server at HOST:PORT or unix:PATH. It connects when it is first used.

    Without an address it uses LOSSD_ADDRESS, or else starts a private server, which ends with the client.
    `timeout` is the seconds that a call may take unless it is given its own.
    """
    timeout = _checked(timeout)
    if address is None:
        address = os.environ.get("LOSSD_ADDRESS", "").strip() or None
    if address is None:
        server = PrivateServer()
        return Client(server.address, timeout, server)
    if not isinstance(address, str) or re.fullmatch(r"|unix:|https?://.*", address.strip().lower()):
        raise InvalidArgument(f"the address must be a string, HOST:PORT or unix:PATH; got {quoted(address)}.")
    return Client(address, timeout)


def _checked(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InvalidArgument(f"timeout must be a number of seconds; got {quoted(timeout)}.")
    return min(max(float(timeout), 0.0), _LONGEST_TIMEOUT)


class _Link:
    """What the two forms of a client share."""

    def __init__(self, address: str, timeout: float, server: PrivateServer | None) -> None:
        self._timeout, self._server = timeout, server
        self._transport = Transport(address, server)
        self._declarations: dict[str, dict[str, str | None]] = {}
        self._closed = False

    def transport(self) -> Transport:
        if self._closed:
            raise Cancelled("the client is closed.")
        if self._transport.pid != os.getpid():
            _inherited.add(self._transport)
            self._transport = Transport(self._transport.address, self._server)
        return self._transport

    def seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checked(timeout)

    def declarations(self, timeout: float | None) -> Mapping[str, Mapping[str, str | None]]:
        if not self._declarations:
            self._declarations = {
                op.name: {each.name: None for each in op.attributes} | {each.name: each.elements for each in op.inputs}
                for op in self.ask("ListOps", pb.ListOpsRequest(), timeout).ops
            }
        return self._declarations

    def ask(self, rpc: str, request: Any, timeout: float | None) -> Any:
        """A unary call that needs no other thread, so that even a future's callback can wait for it."""
        transport = self.transport()
        return transport.invoke(getattr(transport.stub, rpc), request, self.seconds(timeout))

    def close(self) -> None:
        self._closed = True
        if self._transport.pid == os.getpid():
            self._transport.close()
        else:
            _inherited.add(self._transport)
        if self._server:
            self._server.close()


class Futures(Calls[Future[Results[Array]], Future[Results[Spec]], Future[Results[pb.OpInfo]]]):
    """A client's calls in their non-blocking form. The caller may change its arrays as soon as one returns.

    The first call that names an op waits for the server's list of ops.
    """

    def __init__(self, link: _Link) -> None:
        self._link = link

    def _declarations(self, timeout: float | None) -> Mapping[str, Mapping[str, str | None]]:
        return self._link.declarations(timeout)

    def _compute(
        self, request: Callable[[], tuple[bytes, Iterable[Array]]], timeout: float | None
    ) -> Future[Results[Array]]:
        future: CallFuture[Results[Array]] = CallFuture()
        try:
            header, arrays = request()
            exchange = Exchange(self._link.transport(), header, self._link.seconds(timeout), future.settle)
            exchange.start(arrays, copy=True)
        except LossdError as error:
            future.settle(error)
        else:
            future.on_cancel(lambda: exchange.fail(Cancelled("the call was cancelled.")))
        return future

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        future: CallFuture[Any] = CallFuture()

        def deliver() -> None:
            try:
                future.settle(read(call.result()))
            except grpc.RpcError as error:
                future.settle(errors.from_rpc(error, transport.address))
            except grpc.FutureCancelledError:
                future.settle(Cancelled("the call was cancelled."))

        try:
            transport = self._link.transport()
            call = transport.invoke(getattr(transport.stub, rpc).future, request(), self._link.seconds(timeout))
        except LossdError as error:
            future.settle(error)
        else:
            # The caller's callbacks must not hold up gRPC's thread, which serves the whole connection.
            call.add_done_callback(lambda _: later(0, deliver))
            future.on_cancel(call.cancel)
        return future


class Client(Calls[Results[Array], Results[Spec], Results[pb.OpInfo]]):
    """Made by `connect`. Threads may share it. `client.futures` has the same calls, returning futures."""

    def __init__(self, address: str, timeout: float, server: PrivateServer | None = None) -> None:
        self.address = address
        self._link = _Link(address, timeout, server)
        self.futures = Futures(self._link)

    def close(self) -> None:
        """Fail the calls in flight with Cancelled, and end a private server. Results stay valid."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _declarations(self, timeout: float | None) -> Mapping[str, Mapping[str, str | None]]:
        return self._link.declarations(timeout)

    def _compute(self, request: Callable[[], tuple[bytes, Iterable[Array]]], timeout: float | None) -> Results[Array]:
        if isinstance(threading.current_thread(), DeliveryThread):
            raise LossdError(
                "a future's callback cannot wait for a call, whose answer its thread would read. Use client.futures."
            )
        header, arrays = request()
        outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        exchange = Exchange(self._link.transport(), header, self._link.seconds(timeout), outcomes.put)
        try:
            exchange.start(arrays, copy=False)
            outcome = outcomes.get()
        except BaseException:  # such as KeyboardInterrupt
            exchange.fail(Cancelled("the caller was interrupted."))
            raise
        if isinstance(outcome, LossdError):
            raise outcome
        return outcome

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        return read(self._link.ask(rpc, request(), timeout))
