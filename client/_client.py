"""The client in its blocking and non-blocking forms, and `connect`."""

import contextlib
import numbers
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from typing import Any, Self

import grpc

from ..protos import errors
from ..protos import lossd_pb2 as pb
from ..protos.errors import Cancelled, InvalidArgument, LossdError, quoted
from ..protos.tensors import Array, Spec
from ._calls import Calls
from ._exchange import Exchange, Outcome
from ._private import PrivateServer
from ._results import Results
from ._transport import Transport

_LONGEST_TIMEOUT = 1e8  # three years, which gRPC can still express

# Transports that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: list[Transport] = []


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
    if (
        not isinstance(address, str)
        or not address.strip()
        or address.strip().lower().startswith(("http://", "https://"))
    ):
        raise InvalidArgument(f"the address must be a string, HOST:PORT or unix:PATH; got {quoted(address)}.")
    return Client(address, timeout)


def _checked(timeout: object) -> float:
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InvalidArgument(f"timeout must be a number of seconds; got {quoted(timeout)}.")
    return min(float(timeout), _LONGEST_TIMEOUT)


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
            _inherited.append(self._transport)
            self._transport = Transport(self._transport.address, self._server)
        return self._transport

    def seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else _checked(timeout)

    def declarations(self, timeout: float | None) -> Mapping[str, Mapping[str, str | None]]:
        if not self._declarations:
            self._declarations = {
                op.name: {each.name: None for each in op.attributes} | {each.name: each.elements for each in op.inputs}
                for op in self.ask("ListOps", pb.ListOpsRequest, lambda reply: reply.ops, timeout).result()
            }
        return self._declarations

    def ask(
        self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None
    ) -> Future[Any]:
        future: Future[Any] = Future()

        def on_done(call: "grpc.Future[Any]") -> None:
            try:
                _settle(future, read(call.result()))
            except grpc.RpcError as error:
                _settle(future, errors.from_rpc(error, transport.address))
            except grpc.FutureCancelledError:
                _settle(future, Cancelled("the call was cancelled."))

        try:
            transport = self.transport()
            call = getattr(transport.stub, rpc).future(request(), timeout=self.seconds(timeout))
        except LossdError as error:
            _settle(future, error)
        else:
            call.add_done_callback(on_done)
            _on_cancel(future, call.cancel)
        return future

    def close(self) -> None:
        self._closed = True
        if self._transport.pid == os.getpid():
            self._transport.close()
        else:
            _inherited.append(self._transport)
        if self._server:
            self._server.close()


def _settle(future: Future[Any], outcome: object) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        if isinstance(outcome, LossdError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _on_cancel(future: Future[Any], withdraw: Callable[[], object]) -> None:
    def on_done(future: Future[Any]) -> None:
        if future.cancelled():
            withdraw()
            future.set_running_or_notify_cancel()  # wakes wait() and as_completed()

    future.add_done_callback(on_done)


class Futures(Calls[Future[Results[Array]], Future[Results[Spec]], Future[Results[pb.OpInfo]]]):
    """A client's calls in their non-blocking form. The caller may change its arrays as soon as one returns."""

    def __init__(self, link: _Link) -> None:
        self._link = link

    def _declarations(self, timeout: float | None) -> Mapping[str, Mapping[str, str | None]]:
        return self._link.declarations(timeout)

    def _compute(
        self, request: Callable[[], tuple[bytes, Iterable[Array]]], timeout: float | None
    ) -> Future[Results[Array]]:
        future: Future[Results[Array]] = Future()
        try:
            header, arrays = request()
            exchange = Exchange(
                self._link.transport(),
                header,
                self._link.seconds(timeout),
                lambda outcome: _settle(future, outcome),
            )
            exchange.start(arrays, copy=True)
        except LossdError as error:
            _settle(future, error)
        else:
            _on_cancel(future, lambda: exchange.fail(Cancelled("the call was cancelled.")))
        return future

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        return self._link.ask(rpc, request, read, timeout)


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
        if threading.current_thread().name.startswith("lossd-"):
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
        return self._link.ask(rpc, request, read, timeout).result()
