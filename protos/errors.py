"""The exception tree, and its only translation to and from gRPC status."""

from collections.abc import Iterator
from types import TracebackType
from typing import ClassVar, Self

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from . import lossd_pb2 as pb

# A status travels twice in the trailers, once percent-encoded, and 8 KB of trailers hide it.
_LONGEST_STATUS = 1600
_LONGEST_QUOTE = 48


class LossdError(Exception):
    """A call failed. Raised as itself for a fault in the server."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL
    reason: ClassVar[str] = "INTERNAL"

    request_id: str | None = None
    """Finds the call in the server's log. None if the call did not get that far."""

    def identified(self, request_id: str | None) -> Self:
        """With the id, which a traceback then shows as its innermost frame."""
        if request_id:
            self.request_id = request_id
            self.__traceback__ = _traceback_in(f"<lossd request id: {request_id}>")
        return self

    def __setstate__(self, state: dict[str, object] | None) -> None:
        """Copying and pickling drop the traceback."""
        super().__setstate__(state)
        self.identified(self.request_id)


def _traceback_in(file: str) -> TracebackType:
    """One made-up frame. A note would stand below the message, and a `__cause__` would hide the error's context."""

    def call() -> Iterator[None]:  # a generator's frame does not keep its caller's alive
        yield

    call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=1)
    return TracebackType(None, call().gi_frame, 0, 1)  # type: ignore[attr-defined]


class InvalidArgument(LossdError, ValueError):
    """The request is wrong, and the message says how."""

    code, reason = grpc.StatusCode.INVALID_ARGUMENT, "INVALID_ARGUMENT"


class TooLarge(LossdError):
    """The request would not fit even if the server were idle."""

    code, reason = grpc.StatusCode.RESOURCE_EXHAUSTED, "TOO_LARGE"


class Overloaded(LossdError):
    """The server was full. The SDK raises this only after trying until the deadline."""

    code, reason = grpc.StatusCode.RESOURCE_EXHAUSTED, "OVERLOADED"


class DeadlineExceeded(LossdError, TimeoutError):
    """The call's time ran out."""

    code, reason = grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED"


class Cancelled(LossdError):
    """The caller withdrew the call or closed the client."""

    code, reason = grpc.StatusCode.CANCELLED, "CANCELLED"


class Unavailable(LossdError, ConnectionError):
    """The server cannot be reached."""

    code, reason = grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE"


class Unauthenticated(LossdError, PermissionError):
    """The call has no token, or one that the server does not accept."""

    code, reason = grpc.StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED"


class NotFound(LossdError, LookupError):
    """The server has no such parameter or checkpoint."""

    code, reason = grpc.StatusCode.NOT_FOUND, "NOT_FOUND"


class AlreadyExists(LossdError):
    """A parameter has that name."""

    code, reason = grpc.StatusCode.ALREADY_EXISTS, "ALREADY_EXISTS"


class Conflict(LossdError):
    """The caller and the server disagree on where training stands, and the message says how to go on."""

    code, reason = grpc.StatusCode.FAILED_PRECONDITION, "FAILED_PRECONDITION"


class StorageError(LossdError):
    """The server cannot write a checkpoint, or cannot read one."""

    code, reason = grpc.StatusCode.DATA_LOSS, "DATA_LOSS"


_BY_REASON = {kind.reason: kind for kind in LossdError.__subclasses__()}
# Without a reason, RESOURCE_EXHAUSTED is gRPC's own refusal of an oversized message.
_BY_CODE = {kind.code: kind for kind in LossdError.__subclasses__() if kind is not Overloaded}
# And CANCELLED is its word for an RPC that arrived as the server began to stop.
_BY_CODE[grpc.StatusCode.CANCELLED] = Unavailable


def quoted(value: object) -> str:
    """A caller's value as one short line of ASCII, fit for a message or a log."""
    text = ascii(value[: _LONGEST_QUOTE + 1] if isinstance(value, str | tuple) else value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def to_frame(error: LossdError) -> pb.Error:
    return pb.Error(code=error.code.value[0], reason=error.reason, message=str(error), request_id=error.request_id)


def from_frame(error: pb.Error) -> LossdError:
    return _BY_REASON.get(error.reason, LossdError)(error.message).identified(error.request_id)


def to_status(error: LossdError) -> grpc.Status:
    message = str(error)
    if len(message) > _LONGEST_STATUS:
        message = f"{message[:_LONGEST_STATUS]}..."
    why, which = Any(), Any()
    why.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="lossd"))
    which.Pack(error_details_pb2.RequestInfo(request_id=error.request_id))
    status: grpc.Status = rpc_status.to_status(
        status_pb2.Status(code=error.code.value[0], message=message, details=[why, which])
    )
    return status


def from_rpc(error: grpc.RpcError, address: str) -> LossdError:
    """The failure of a whole RPC, as the server gave it or else as gRPC did."""
    why, which, message = error_details_pb2.ErrorInfo(), error_details_pb2.RequestInfo(), error.details()
    trailers = {each.key: each.value for each in error.trailing_metadata() or ()}
    for detail in status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(why) or detail.Unpack(which)
    if why.domain == "lossd":
        return _BY_REASON.get(why.reason, LossdError)(message).identified(which.request_id)
    kind = _BY_CODE.get(error.code(), LossdError)
    return kind(f"cannot reach lossd at {address}: {message}" if kind is Unavailable else message)
