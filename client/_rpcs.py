"""RPCs other than Stream, of any service: with the client's credentials, its errors and its retries."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import grpc

from ..protos.errors import DeadlineExceeded, LossdError
from ._forks import between_forks
from ._retries import Retries
from ._transport import Transport

Stub: TypeAlias = Callable[[grpc.Channel], Any]
Reply = TypeVar("Reply")


class Rpc:
    """One call of a stub's method `name`. `large` puts it on the connection that small calls do not use."""

    def __init__(self, transport: Transport, stub: Stub, name: str, timeout: float, *, large: bool = False) -> None:
        self._transport, self._stub, self._name, self._timeout, self._large = transport, stub, name, timeout, large
        self._deadline = time.monotonic() + timeout
        self._retries = Retries(transport.route)

    def ask(self, request: Any) -> Any:
        """The reply of a unary method."""
        return self.run(lambda method, **options: method(request, **options))

    def run(self, attempt: Callable[..., Reply]) -> Reply:
        """`attempt` gets the method and gRPC's options for it, and makes the whole RPC, so that it can be made again.

        It needs no other thread, so that even a future's callback can wait for it.
        """
        while (seconds := self._deadline - time.monotonic()) > 0:
            try:
                with between_forks(), self._translating():
                    method = getattr(self._transport.stub(self._stub, large=self._large), self._name)
                    reply = attempt(method, timeout=seconds, metadata=self._transport.metadata())
            except LossdError as error:
                if isinstance(error, DeadlineExceeded) and not error.request_id:  # with one, the server has said why
                    break
                if (pause := self._retries.pause_after(error)) is None:
                    raise
                time.sleep(min(pause, max(self._deadline - time.monotonic(), 0)))
            else:
                self._transport.route.reached = True
                return reply
        raise self._retries.cause_of_delay(self._timeout) or DeadlineExceeded(
            f"no answer to {self._name} from {self._transport.address} within {self._timeout:g} s. "
            "If it needs longer, pass timeout= to the call or to connect."
        )

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            self._transport.check_open()
            raise self._transport.route.explain(failure) from None
        except ValueError:  # how gRPC says that another thread has closed the channel
            self._transport.check_open()
            raise
