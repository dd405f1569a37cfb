"""The client in its blocking and non-blocking forms, and `connect`."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from lossd.protos import lossd_pb2 as pb
from lossd.protos.addresses import unix_path
from lossd.protos.errors import Cancelled, InvalidArgument, LossdError, quoted
from lossd.protos.lossd_pb2_grpc import LossServiceStub
from lossd.protos.tensors import Array, Spec

from ._background import start_errand
from ._calls import Calls, Declarations
from ._checks import checked_name, checked_seconds
from ._concurrency.future import CallFuture, failed
from ._concurrency.signals import receive, uninterrupted
from ._concurrency.timers import DeliveryThread
from ._headers import Request
from ._private import PrivateServer
from ._results import Results
from ._session import Link
from ._training import TrainingCalls
from ._transports.grpc.credentials import TLS, Credentials, File, chosen_tls, variable
from ._transports.grpc.exchange import Exchange, Outcome
from ._transports.grpc.route import Route, split_addresses

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def connect(
    address: str | Sequence[str] | None = None,
    *,
    run: str = "",
    timeout: float = 300.0,
    patience: float | None = None,
    tls: TLS | bool | None = None,
    token: str | None = None,
    token_file: File | None = None,
    state_dir: File | None = None,
) -> "Client":
    """A client of the server at HOST:PORT or unix:PATH. It connects when it is first used.

    Calls are spread over the replicas of a list, or of a name with several addresses.
    Without an address it uses LOSSD_ADDRESS, or else starts a private server, which ends with the client.

    `run` scopes the names of resident parameters and checkpoints, so that jobs can share a server.
    A private server keeps those in `state_dir`: by default "lossd-checkpoints" in the working directory.

    `timeout` is the seconds that a call may take unless it is given its own. Of those it spends at most `patience`
    on trying again while no server can be reached: by default 30, but 1 until a server has first answered.

    `tls` defaults to LOSSD_TLS_CA, LOSSD_TLS_CLIENT_CERT, LOSSD_TLS_CLIENT_KEY and LOSSD_TLS_SERVER_NAME, and the
    token to LOSSD_TOKEN_FILE or else LOSSD_TOKEN. `tls=False` and `token=""` turn them off.
    """
    timeout, patience = checked_seconds(timeout), None if patience is None else checked_seconds(patience, "patience")
    run = checked_name("run", run)
    if address is None:
        address = variable("LOSSD_ADDRESS")
    if address is None:
        server = PrivateServer(state_dir=state_dir)
        route = Route([server.address], Credentials(), patience=0)  # since none restarts it
        return Client(Link(route, run, timeout, server))
    if state_dir is not None:
        raise InvalidArgument(
            f"state_dir is for a private server. The one at {quoted(address)} has its own --state-dir."
        )
    try:
        addresses = split_addresses(address)
        credentials = Credentials(None if unix_path(addresses[0]) else chosen_tls(tls), token, token_file)
        route = Route(addresses, credentials, patience)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    return Client(Link(route, run, timeout))


class _Blocking(TrainingCalls):
    def __init__(self, link: Link) -> None:
        self._link = link

    def is_serving(self, *, timeout: float | None = None) -> bool:
        """False while the server warms up or drains. Raises Unavailable if it cannot be reached."""
        reply = self._link.rpc(HealthStub, "Check", timeout).ask(HealthCheckRequest())
        return bool(reply.status == reply.SERVING)

    def _declarations(self, timeout: float | None) -> Declarations:
        return self._link.declarations(timeout)

    def _compute(self, request: Callable[[], Request], timeout: float | None) -> Results[Array]:
        if isinstance(threading.current_thread(), DeliveryThread):
            raise LossdError(
                "a future's callback cannot wait for a call, whose answer its thread would read. Use client.futures."
            )
        header, arrays = request()
        outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        with uninterrupted():
            exchange = Exchange(self._link.transport(), header, self._link.seconds(timeout), outcomes.put)
            try:
                exchange.start(arrays, copy=False)
                outcome = receive(outcomes)
            except BaseException:  # such as KeyboardInterrupt
                exchange.fail(Cancelled("the caller was interrupted."))
                raise
        if isinstance(outcome, LossdError):
            raise outcome
        return outcome

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        return read(self._link.rpc(LossServiceStub, rpc, timeout).ask(request()))


def _on_a_thread(
    call: Callable[Concatenate[_Blocking, Arguments], Result],
) -> Callable[Concatenate["Futures", Arguments], Future[Result]]:
    def start(futures: "Futures", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Future[Result]:
        return start_errand(call, _Blocking(futures._link), *arguments, **keywords)

    start.__doc__ = call.__doc__
    return start


class Futures(Calls[Future[Results[Array]], Future[Results[Spec]], Future[Results[pb.OpInfo]]]):
    """A client's calls in their non-blocking form. The caller may change its arrays as soon as one returns.

    The first call that names an op waits for the server's list of ops. Calls that train one handle run in the order
    in which they were made. Only those that compute an op can be cancelled.
    """

    is_serving = _on_a_thread(_Blocking.is_serving)
    put = _on_a_thread(_Blocking.put)
    attach = _on_a_thread(_Blocking.attach)
    get = _on_a_thread(_Blocking.get)
    list_parameters = _on_a_thread(_Blocking.list_parameters)
    delete = _on_a_thread(_Blocking.delete)
    accumulate = _on_a_thread(_Blocking.accumulate)
    sync = _on_a_thread(_Blocking.sync)
    scale = _on_a_thread(_Blocking.scale)
    reserve = _on_a_thread(_Blocking.reserve)
    step = _on_a_thread(_Blocking.step)
    skip = _on_a_thread(_Blocking.skip)
    settle = _on_a_thread(_Blocking.settle)
    save = _on_a_thread(_Blocking.save)
    load = _on_a_thread(_Blocking.load)
    list_checkpoints = _on_a_thread(_Blocking.list_checkpoints)
    delete_checkpoint = _on_a_thread(_Blocking.delete_checkpoint)

    def __init__(self, link: Link) -> None:
        self._link = link

    def _declarations(self, timeout: float | None) -> Declarations:
        return self._link.declarations(timeout)

    def _compute(self, request: Callable[[], Request], timeout: float | None) -> Future[Results[Array]]:
        future: CallFuture[Results[Array]] = CallFuture()
        try:
            header, arrays = request()
            with uninterrupted():
                exchange = Exchange(self._link.transport(), header, self._link.seconds(timeout), future.settle)
                exchange.start(arrays, copy=True)
                future.on_cancel(lambda: exchange.fail(Cancelled("the call was cancelled.")))
        except LossdError as error:
            return failed(error)
        return future

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        try:
            message = request()  # while the caller's arrays are as it gave them
        except LossdError as error:
            return failed(error)
        return start_errand(lambda: read(self._link.rpc(LossServiceStub, rpc, timeout).ask(message)))


class Client(_Blocking):
    """Made by `connect`. Threads may share it. `client.futures` has the same calls, returning futures."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.address, self.run, self.futures = link.route.name, link.run, Futures(link)

    def close(self) -> None:
        """Fail the calls in flight with Cancelled, and end a private server. Results stay valid."""
        with uninterrupted():
            self._link.close()

    def __repr__(self) -> str:
        return f"<client of lossd at {self.address}, run {self.run!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be copied or pickled. Pass its address, and connect in the other process.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
