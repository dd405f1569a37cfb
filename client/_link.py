"""What the blocking and the non-blocking form of a client share."""

import numbers
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import grpc

from ..protos import lossd_pb2 as pb
from ..protos.errors import Cancelled, InvalidArgument, quoted
from ..protos.lossd_pb2_grpc import LossServiceStub
from ._calls import Declarations
from ._private import PrivateServer
from ._route import Route
from ._rpcs import Rpc
from ._transport import Transport

Stub: TypeAlias = Callable[[grpc.Channel], Any]

_LONGEST_TIMEOUT = 1e8  # three years, which gRPC can still express

# Transports that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: set[Transport] = set()


def checked_seconds(seconds: object, name: str = "timeout") -> float:
    if not isinstance(seconds, numbers.Real) or seconds != seconds:
        raise InvalidArgument(f"{name} must be a number of seconds; got {quoted(seconds)}.")
    return min(max(float(seconds), 0.0), _LONGEST_TIMEOUT)


class Link:
    def __init__(self, route: Route, run: str, timeout: float, server: PrivateServer | None = None) -> None:
        self.address, self.run = route.name, run
        self._timeout, self._server = timeout, server
        self._transport = Transport(route, server)
        self._declarations: Declarations = {}
        self._closed = False

    def transport(self) -> Transport:
        if self._closed:
            raise Cancelled("the client is closed.")
        if self._transport.pid != os.getpid():
            _inherited.add(self._transport)
            self._transport = Transport(self._transport.route, self._server)
        return self._transport

    def seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else checked_seconds(timeout)

    def declarations(self, timeout: float | None) -> Declarations:
        if not self._declarations:
            self._declarations = {
                op.name: {each.name: None for each in op.attributes} | {each.name: each for each in op.inputs}
                for op in self.ask(LossServiceStub, "ListOps", pb.ListOpsRequest(), timeout).ops
            }
        return self._declarations

    def rpc(self, stub: Stub, timeout: float | None, *, large: bool = False) -> Rpc:
        return Rpc(self.transport(), stub, self.seconds(timeout), large=large)

    def rpc_to_one(self, stub: Stub, timeout: float | None, *, large: bool = False) -> Rpc:
        """For a call that changes what a server holds."""
        if len(self._transport.route.addresses) > 1:
            raise InvalidArgument(f"parameters are put and trained on one server, but the client has {self.address}.")
        return self.rpc(stub, timeout, large=large)

    def ask(self, stub: Stub, rpc: str, request: Any, timeout: float | None) -> Any:
        return self.rpc(stub, timeout).run(lambda made, **options: getattr(made, rpc)(request, **options))

    def close(self) -> None:
        self._closed = True
        if self._transport.pid == os.getpid():
            self._transport.close()
        else:
            _inherited.add(self._transport)
        if self._server:
            self._server.close()
