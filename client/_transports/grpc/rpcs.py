"""RPCs other than Stream, of any service: with the client's credentials, its errors and its retries."""

import contextlib
import functools
import queue
import time
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import HealthStub

from lossd.client._concurrency.forks import between_forks
from lossd.client._concurrency.signals import on_main_thread, receive, sleep, uninterrupted
from lossd.client._transports.retries import Retries
from lossd.protos.errors import DeadlineExceeded, LossdError
from lossd.protos.lossd_pb2_grpc import LossServiceStub
from lossd.protos.parameters_pb2_grpc import ParameterServiceStub

from .connection import Connection

# The services of the methods that are not ParameterService's.
_STUBS: dict[str, Callable[[grpc.Channel], Any]] = {
    "Check": HealthStub,
    "ListOps": LossServiceStub,
    "InferShape": LossServiceStub,
}


def finish(call: Any) -> None:
    """Wait for a gRPC future. If a signal handler raises meanwhile, the server is told to drop the call."""
    done: queue.SimpleQueue[object] = queue.SimpleQueue()
    call.add_done_callback(done.put)
    try:
        receive(done)
    except BaseException:
        call.cancel()
        raise


def _call_interruptibly(method: Any, request: Any, **options: Any) -> Any:
    call = method.future(request, **options)
    finish(call)
    return call.result()


class Rpc:
    """One call of the method `name`. `large` puts it on the connection that small calls do not use."""

    def __init__(self, connection: Connection, name: str, timeout: float, *, large: bool = False) -> None:
        self._connection, self._name, self._timeout, self._large = connection, name, timeout, large
        self._deadline = time.monotonic() + timeout
        self._retries = Retries(connection.route)

    def run[Reply](self, attempt: Callable[..., Reply]) -> Reply:
        """`attempt` gets the method and gRPC's options for it, and makes the whole RPC, so that it can be made again.

        It needs none of the threads that run futures' callbacks, so that even a callback can wait for it.
        """
        with uninterrupted():
            while (seconds := self._deadline - time.monotonic()) > 0:
                outcome = self._try(attempt, seconds)
                if not isinstance(outcome, LossdError):
                    self._connection.route.reached = True
                    return outcome
                if isinstance(outcome, DeadlineExceeded) and not outcome.request_id:  # or the server has said why
                    break
                if (pause := self._retries.pause_after(outcome)) is None:
                    raise outcome
                sleep(min(pause, self._deadline - time.monotonic()))
        raise self._retries.cause_of_delay(self._timeout) or DeadlineExceeded(
            f"no answer to {self._name} from {self._connection.address} within {self._timeout:g} s. "
            "If it needs longer, pass timeout= to the call or to connect."
        )

    def _try[Reply](self, attempt: Callable[..., Reply], seconds: float) -> Reply | LossdError:
        """Returns the call's own error. One from a signal handler or a `progress` callback is raised, not retried."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(between_forks())
                stub = self._connection.stub(_STUBS.get(self._name, ParameterServiceStub), large=self._large)
            except LossdError as error:
                return error
            method = getattr(stub, self._name)
            if isinstance(method, grpc.UnaryUnaryMultiCallable) and on_main_thread():
                method = functools.partial(_call_interruptibly, method)
            try:
                return attempt(method, timeout=seconds, metadata=self._connection.metadata())
            except grpc.RpcError as failure:
                self._connection.check_open()
                return self._connection.route.explain(failure)
            except ValueError:  # how gRPC says that another thread has closed the channel
                self._connection.check_open()
                raise
