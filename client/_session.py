"""What the blocking and the non-blocking form of a client share."""

import os

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Cancelled
from lossd.protos.lossd_pb2_grpc import LossServiceStub
from lossd.protos.parameters_pb2_grpc import ParameterServiceStub

from ._calls import Declarations
from ._checks import checked_seconds
from ._heartbeat import TIMEOUT_SECONDS, Heartbeat
from ._job import Job
from ._private import PrivateServer
from ._transports.grpc.route import Route
from ._transports.grpc.rpcs import Rpc, Stub
from ._transports.grpc.transport import Transport

# Transports that a child process inherited. Using, closing or freeing one can hang it, or harm its parent.
_inherited: set[Transport] = set()


class Link:
    def __init__(self, route: Route, run: str, timeout: float, server: PrivateServer | None = None) -> None:
        self.route, self.run = route, run
        self.job, self.heartbeat = Job(), Heartbeat(self._send_heartbeat)
        self._timeout, self._server = timeout, server
        self._transport = Transport(route, server)
        self._declarations: Declarations = {}
        self._closed = False

    def transport(self) -> Transport:
        if self._closed:
            raise Cancelled("the client is closed.")
        if self._transport.pid != os.getpid():
            _inherited.add(self._transport)
            self._transport = Transport(self.route, self._server)
        return self._transport

    def seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else checked_seconds(timeout)

    def declarations(self, timeout: float | None) -> Declarations:
        if not self._declarations:
            self._declarations = {
                op.name: {each.name: None for each in op.attributes} | {each.name: each for each in op.inputs}
                for op in self.rpc(LossServiceStub, "ListOps", timeout).ask(pb.ListOpsRequest()).ops
            }
        return self._declarations

    def rpc(self, stub: Stub, name: str, timeout: float | None, *, large: bool = False) -> Rpc:
        return Rpc(self.transport(), stub, name, self.seconds(timeout), large=large)

    def _send_heartbeat(self, leaving: bool) -> None:
        request = messages.HeartbeatRequest(client=self.job.id, leaving=leaving)
        self.rpc(ParameterServiceStub, "Heartbeat", TIMEOUT_SECONDS).ask(request)

    def close(self) -> None:
        self.heartbeat.stop()
        self._closed = True
        if self._transport.pid == os.getpid():
            self._transport.close()
        else:
            _inherited.add(self._transport)
        if self._server:
            self._server.close()
