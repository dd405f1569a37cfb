"""The client in its blocking and non-blocking forms, and `connect`."""

import numbers
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

import grpc

from ..protos import lossd_pb2 as pb
from ..protos.addresses import unix_path
from ..protos.errors import Cancelled, InvalidArgument, LossdError, quoted
from ..protos.lossd_pb2_grpc import LossServiceStub
from ..protos.tensors import Array, Spec
from ._calls import Calls
from ._credentials import TLS, Credentials, File, chosen_tls, variable
from ._exchange import Exchange, Outcome
from ._future import CallFuture
from ._private import PrivateServer
from ._results import Results
from ._route import Route, split_addresses
from ._rpcs import Rpc
from ._timers import DeliveryThread
from ._transport import Transport

_LONGEST_TIMEOUT = 1e8  # three years, which gRPC can still express

# Transports that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: set[Transport] = set()


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float = 300.0,
    patience: float | None = None,
    tls: TLS | bool | None = None,
    token: str | None = None,
    token_file: File | None = None,
) -> "Client":
    """A client of the server at HOST:PORT or unix:PATH. It connects when it is first used.

    Calls are spread over the replicas of a list, or of a name with several addresses.
    Without an address it uses LOSSD_ADDRESS, or else starts a private server, which ends with the client.

    `timeout` is the seconds that a call may take unless it is given its own. Of those it spends at most `patience`
    on trying again while no server can be reached: by default 30, but 1 until a server has first answered.

    `tls` defaults to LOSSD_TLS_CA, LOSSD_TLS_CLIENT_CERT, LOSSD_TLS_CLIENT_KEY and LOSSD_TLS_SERVER_NAME, and the
    token to LOSSD_TOKEN_FILE or else LOSSD_TOKEN. `tls=False` and `token=""` turn them off.
    """
    timeout, patience = _checked(timeout), None if patience is None else _checked(patience, "patience")
    if address is None:
        address = variable("LOSSD_ADDRESS")
    if address is None:
        server = PrivateServer()
        return Client(Route([server.address], Credentials(), patience=0), timeout, server)  # nothing would restart it
    try:
        addresses = split_addresses(address)
        credentials = Credentials(None if unix_path(addresses[0]) else chosen_tls(tls), token, token_file)
        route = Route(addresses, credentials, patience)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    return Client(route, timeout)


def _checked(seconds: object, name: str = "timeout") -> float:
    if not isinstance(seconds, numbers.Real) or seconds != seconds:
        raise InvalidArgument(f"{name} must be a number of seconds; got {quoted(seconds)}.")
    return min(max(float(seconds), 0.0), _LONGEST_TIMEOUT)


class _Link:
    """What the two forms of a client share."""

    def __init__(self, route: Route, timeout: float, server: PrivateServer | None) -> None:
        self._timeout, self._server = timeout, server
        self._transport = Transport(route, server)
        self._declarations: dict[str, dict[str, str | None]] = {}
        self._closed = False

    def transport(self) -> Transport:
        if self._closed:
            raise Cancelled("the client is closed.")
        if self._transport.pid != os.getpid():
            _inherited.add(self._transport)
            self._transport = Transport(self._transport.route, self._server)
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

    def rpc(self, stub: Callable[[grpc.Channel], Any], timeout: float | None, *, large: bool = False) -> Rpc:
        return Rpc(self.transport(), stub, self.seconds(timeout), large=large)

    def ask(self, rpc: str, request: Any, timeout: float | None) -> Any:
        return self.rpc(LossServiceStub, timeout).run(lambda stub, **options: getattr(stub, rpc)(request, **options))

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

        try:
            message, call = request(), self._link.rpc(LossServiceStub, timeout)
        except LossdError as error:
            future.settle(error)
        else:
            call.start(lambda stub, **options: getattr(stub, rpc).future(message, **options), read, future)
        return future


class Client(Calls[Results[Array], Results[Spec], Results[pb.OpInfo]]):
    """Made by `connect`. Threads may share it. `client.futures` has the same calls, returning futures."""

    def __init__(self, route: Route, timeout: float, server: PrivateServer | None = None) -> None:
        self.address = route.name
        self._link = _Link(route, timeout, server)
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
