"""The transport interface over gRPC."""

import functools
import math
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
from google.protobuf.message import Message

from lossd.client._concurrency.future import CallFuture
from lossd.client._concurrency.signals import receive, uninterrupted
from lossd.client._concurrency.timers import DeliveryThread
from lossd.client._environment import File
from lossd.client._private import PrivateServer
from lossd.client._results import Results
from lossd.client._transports.base import Ask, Cancel, Deliver, Distance, Download, Progress, Request, Transport, Upload
from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.addresses import unix_path
from lossd.protos.errors import Cancelled, InvalidArgument, LossdError
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.sequels import ALONE, set_patience
from lossd.protos.shards import Shard
from lossd.protos.tensors import Array

from .connection import Connection
from .credentials import TLS, Credentials, chosen_tls
from .exchange import RESPONSE, Exchange, Outcome
from .route import Route, split_addresses
from .rpcs import Rpc
from .transfers import download, upload

# The methods that replicas answer alike. All others need a single server.
_FOR_ANY_REPLICA = frozenset(["Check", "ListOps", "InferShape", "Get", "List", "Heartbeat"])

# Connections that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: set[Connection] = set()


class GrpcTransport(Transport):
    def __init__(self, route: Route, server: PrivateServer | None = None) -> None:
        self.address, self._route, self._server = route.name, route, server
        self._connection = Connection(route, server)
        self.distance = Distance.HOST if unix_path(route.addresses[0]) else Distance.NETWORK
        self._closed = False

    @classmethod
    def to_address(
        cls,
        address: object,
        patience: float | None,
        tls: TLS | bool | None,
        token: str | None,
        token_file: File | None,
        shard: Shard | None = None,
    ) -> Self:
        """The arguments are those of `connect`."""
        try:
            addresses = split_addresses(address)
            credentials = Credentials(None if unix_path(addresses[0]) else chosen_tls(tls), token, token_file)
            return cls(Route(addresses, credentials, patience, shard))
        except ValueError as error:
            raise InvalidArgument(str(error)) from None

    @classmethod
    def to_private(cls, server: PrivateServer) -> Self:
        """The server ends with the transport. Nothing restarts it, so no call waits for it to come back."""
        return cls(Route([server.address], Credentials(), patience=0), server)

    def compute(self, request: Request, timeout: float) -> Results[Array]:
        results: Results[Array] = self._exchange(request, None, timeout)
        return results

    def compute_and_ask(self, first: Request, method: str, request: Message, timeout: float) -> Any:
        return self._exchange(first, Ask(method, request), timeout)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        with uninterrupted():
            return np.ndarray(shape, dtype, self._connected().pool.take(nbytes)[0] if nbytes >= LARGE_BYTES else None)

    def empty_input(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        with uninterrupted():
            session = self._connected().session(math.inf, verify=False) if nbytes >= LARGE_BYTES else None
            lent = session.lend(nbytes) if session and nbytes <= session.memory_limit else None
            return self.empty(shape, dtype) if lent is None else np.ndarray(shape, dtype, lent)

    def start(self, first: Request | None, then: Ask | None, timeout: float, deliver: Deliver) -> Cancel:
        is_callback = isinstance(threading.current_thread(), DeliveryThread)
        if not first and then and (is_callback or then.method not in ALONE):
            return super().start(first, then, timeout, deliver)
        if is_callback:
            raise LossdError(
                "a future's callback cannot wait for a call, whose answer its thread would read. Use client.futures."
            )
        if (first and first.trains) or (then and then.method not in _FOR_ANY_REPLICA):
            timeout = self._route.check_one_server(timeout)
        header, arrays, _ = first or Request(b"", [])
        sequel = then and pb.Sequel(rpc=then.method, request=then.request.SerializeToString())
        on_outcome = functools.partial(_deliver_response, ALONE[then.method][1], deliver) if then else deliver
        exchange = Exchange(self._connected(), header, timeout, on_outcome)

        def cancel() -> None:
            exchange.fail(Cancelled("the caller was interrupted."))

        try:
            exchange.start(arrays, copy=False, sequel=sequel)
        except BaseException:
            cancel()
            raise
        return cancel

    def _exchange(self, first: Request, then: Ask | None, timeout: float) -> Any:
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with uninterrupted():
            cancel = self.start(first, then, timeout, outcomes.put)
            try:
                outcome = receive(outcomes)
            except BaseException:  # such as KeyboardInterrupt
                cancel()
                raise
        if isinstance(outcome, LossdError):
            raise outcome
        return outcome

    def submit(self, request: Request, timeout: float) -> Future[Results[Array]]:
        if request.trains:
            timeout = self._route.check_one_server(timeout)
        future: CallFuture[Results[Array]] = CallFuture()
        with uninterrupted():
            exchange = Exchange(self._connected(), request.header, timeout, future.settle)
            exchange.start(request.arrays, copy=True)
            future.on_cancel(lambda: exchange.fail(Cancelled("the call was cancelled.")))
        return future

    def ask(self, method: str, request: Message, timeout: float) -> Any:
        def attempt(call: Any, **options: Any) -> Any:
            set_patience(request, options["timeout"])
            return call(request, **options)

        return self._rpc(method, timeout).run(attempt)

    def put(
        self, request: Upload, arrays: Sequence[Array], progress: Progress, timeout: float
    ) -> messages.ParameterInfo:
        method = "Put" if isinstance(request, messages.PutRequest) else "Write"
        return self._rpc(method, timeout, large=True).run(functools.partial(upload, request, arrays, progress))

    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Download:
        return self._rpc("Get", timeout, large=True).run(functools.partial(download, request, progress))

    def close(self) -> None:
        self._closed = True
        if self._connection.origin.is_here():
            self._connection.close()
        else:
            _inherited.add(self._connection)
        if self._server:
            self._server.close()

    def _rpc(self, method: str, timeout: float, *, large: bool = False) -> Rpc:
        if method not in _FOR_ANY_REPLICA:
            timeout = self._route.check_one_server(timeout)
        return Rpc(self._connected(), method, timeout, large=large)

    def _connected(self) -> Connection:
        """This process's connection: a new one after a fork."""
        if self._closed:
            raise Cancelled("the client is closed.")
        if not self._connection.origin.is_here():
            _inherited.add(self._connection)
            self._connection = Connection(self._route, self._server)
        return self._connection


def _deliver_response(kind: type[Message], deliver: Deliver, outcome: Outcome) -> None:
    deliver(outcome if isinstance(outcome, LossdError) else kind.FromString(outcome[RESPONSE]))
