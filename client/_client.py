"""The client in its blocking and non-blocking forms, and `connect`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, NoReturn, Self

from grpc_health.v1.health_pb2 import HealthCheckRequest

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument, LossdError, quoted
from lossd.protos.tensors import Array, Spec

from ._background import start_in_background
from ._calls import Names, OpCalls
from ._checks import checked_name, checked_seconds
from ._concurrency.future import failed
from ._concurrency.signals import uninterrupted
from ._contents import ContentCalls
from ._environment import File, chosen_state_dir, variable
from ._lookups import LookupCalls, forward_once_each
from ._parameters import ParameterCalls
from ._private import PrivateServer
from ._results import Results
from ._session import Session
from ._training import TrainingCalls
from ._transports.base import Request, Transport
from ._transports.grpc.credentials import TLS
from ._transports.grpc.transport import GrpcTransport
from ._transports.in_process import InProcessTransport
from ._transports.sharded.shards import PREFIX, listed_shards
from ._transports.sharded.transport import ShardedTransport


def connect(
    address: str | Sequence[str] | None = None,
    *,
    shards: str | Sequence[str] | None = None,
    run: str = "",
    timeout: float = 300.0,
    patience: float | None = None,
    tls: TLS | bool | None = None,
    token: str | None = None,
    token_file: File | None = None,
    state_dir: File | None = None,
) -> "Client":
    """A client of the server at HOST:PORT or unix:PATH. It connects when it is first used.

    At "inprocess" it has an engine of its own in this process, with no server.
    Calls are spread over the replicas of a list, or of a name with several addresses.
    `shards` lists servers that each hold a share of every parameter, in the order of their indices.
    With neither, it uses LOSSD_ADDRESS or LOSSD_SHARDS, or else starts a private server, which ends with the client.

    `run` scopes the names of resident parameters and checkpoints, so that jobs can share a server.
    A private server keeps those in `state_dir`: by default "lossd-checkpoints" in the working directory.

    `timeout` is the seconds that a call may take unless it is given its own. Of those it spends at most `patience`
    on trying again while no server can be reached: by default 30, but 1 until a server has first answered.

    `tls` defaults to LOSSD_TLS_CA, LOSSD_TLS_CLIENT_CERT, LOSSD_TLS_CLIENT_KEY and LOSSD_TLS_SERVER_NAME, and the
    token to LOSSD_TOKEN_FILE or else LOSSD_TOKEN. `tls=False` and `token=""` turn them off.
    """
    timeout, patience = checked_seconds(timeout), None if patience is None else checked_seconds(patience, "patience")
    run = checked_name("run", run)
    if address is None and shards is None:
        address, shards = variable("LOSSD_ADDRESS"), variable("LOSSD_SHARDS")
    if address is not None and shards is not None:
        raise InvalidArgument("give an address or shards, and set LOSSD_ADDRESS or LOSSD_SHARDS, but not both.")
    if isinstance(address, str) and address.strip().lower().startswith(PREFIX):
        shards, address = address.strip()[len(PREFIX) :], None
    if address is None and shards is None:
        return Client(GrpcTransport.to_private(PrivateServer(state_dir=state_dir)), run=run, timeout=timeout)
    if isinstance(address, str) and address.strip().lower() == InProcessTransport.address:
        return Client(InProcessTransport(chosen_state_dir(state_dir)), run=run, timeout=timeout)
    if state_dir is not None:
        raise InvalidArgument(
            f"state_dir is for a private server. The one at {quoted(address or shards)} has its own --state-dir."
        )
    to = functools.partial(GrpcTransport.to_address, patience=patience, tls=tls, token=token, token_file=token_file)
    if shards is None:
        return Client(to(address), run=run, timeout=timeout)
    transports = [to(each, shard=shard) for shard, each in listed_shards(shards).items()]
    return Client(ShardedTransport(transports) if transports[1:] else transports[0], run=run, timeout=timeout)


class Client(
    OpCalls[Results[Array], Results[Spec], Results[pb.OpInfo]], ParameterCalls, ContentCalls, LookupCalls, TrainingCalls
):
    """Made by `connect`. Threads may share it. `client.futures` has the same calls, returning futures."""

    def __init__(self, transport: Transport, *, run: str = "", timeout: float = 300.0) -> None:
        self._session = Session(transport, run, timeout)
        self.address, self.run, self.timeout = transport.address, run, self._session.timeout
        self.futures = Futures(self._session)

    @classmethod
    def _on(cls, session: Session) -> Self:
        """The blocking calls for `Futures`. A reference to its client would be a cycle, which keeps a server alive."""
        client = object.__new__(cls)
        client._session = session
        return client

    def forward(
        self, op: str, /, *, outputs: Names = (), timeout: float | None = None, **arguments: Any
    ) -> Results[Array]:
        """An op's `output` and its further outputs. `arguments` are its inputs and attributes, by name."""
        if not outputs and (rows := forward_once_each(self._session, op, arguments, timeout)) is not None:
            return Results({"output": rows})
        return super().forward(op, outputs=outputs, timeout=timeout, **arguments)

    def is_serving(self, *, timeout: float | None = None) -> bool:
        """False while the server warms up or drains. Raises Unavailable if it cannot be reached."""
        reply = self._session.ask("Check", HealthCheckRequest(), timeout)
        return bool(reply.status == reply.SERVING)

    def close(self) -> None:
        """Fail the calls in flight with Cancelled, and end a private server. Results stay valid."""
        with uninterrupted():
            self._session.close()

    def __repr__(self) -> str:
        return f"<client of lossd at {self.address}, run {self.run!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be copied or pickled. Pass its address, and connect in the other process.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _compute(self, timeout: float | None, build: Callable[..., Request], *arguments: Any) -> Results[Array]:
        return self._session.transport.compute(build(*arguments), self._session.seconds(timeout))

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        return read(self._session.ask(rpc, request(), timeout))


def own_servers(client: Client, servers: contextlib.ExitStack) -> None:
    """Servers that were started for it. It stays connected, which keeps them alive, and closes them with itself."""
    client._session.owned.push(servers)
    client._session.heartbeat.start()


def _on_a_thread[**Arguments, Result](
    call: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate["Futures", Arguments], Future[Result]]:
    def start(futures: "Futures", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Future[Result]:
        return start_in_background(call, Client._on(futures._session), *arguments, **keywords)

    start.__doc__ = call.__doc__
    return start


class Futures(OpCalls[Future[Results[Array]], Future[Results[Spec]], Future[Results[pb.OpInfo]]]):
    """A client's calls in their non-blocking form. The caller may change its arrays as soon as one returns.

    The first call that names an op waits for the server's list of ops. Calls that train one handle run in the order
    in which they were made. Only those that compute an op can be cancelled.
    """

    is_serving = _on_a_thread(Client.is_serving)
    embedding_bags = _on_a_thread(Client.embedding_bags)
    put = _on_a_thread(Client.put)
    attach = _on_a_thread(Client.attach)
    get = _on_a_thread(Client.get)
    get_optimizer_state = _on_a_thread(Client.get_optimizer_state)
    write = _on_a_thread(Client.write)
    assign = _on_a_thread(Client.assign)
    set_optimizer_state = _on_a_thread(Client.set_optimizer_state)
    resize = _on_a_thread(Client.resize)
    restore = _on_a_thread(Client.restore)
    list_parameters = _on_a_thread(Client.list_parameters)
    delete = _on_a_thread(Client.delete)
    accumulate = _on_a_thread(Client.accumulate)
    sync = _on_a_thread(Client.sync)
    scale = _on_a_thread(Client.scale)
    reserve = _on_a_thread(Client.reserve)
    step = _on_a_thread(Client.step)
    skip = _on_a_thread(Client.skip)
    settle = _on_a_thread(Client.settle)
    join = _on_a_thread(Client.join)
    rejoin = _on_a_thread(Client.rejoin)
    save = _on_a_thread(Client.save)
    save_once = _on_a_thread(Client.save_once)
    load = _on_a_thread(Client.load)
    list_checkpoints = _on_a_thread(Client.list_checkpoints)
    delete_checkpoint = _on_a_thread(Client.delete_checkpoint)

    def __init__(self, session: Session) -> None:
        self._session = session

    def _compute(self, timeout: float | None, build: Callable[..., Request], *arguments: Any) -> Future[Results[Array]]:
        try:
            return self._session.transport.submit(build(*arguments), self._session.seconds(timeout))
        except LossdError as error:
            return failed(error)

    def _ask(self, rpc: str, request: Callable[[], Any], read: Callable[[Any], Any], timeout: float | None) -> Any:
        try:
            message = request()  # while the caller's arrays are as it gave them
        except LossdError as error:
            return failed(error)
        return start_in_background(lambda: read(self._session.ask(rpc, message, timeout)))
