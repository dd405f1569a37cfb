"""Errors on the wire: as a stream's frame, and as gRPC status."""

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from . import lossd_pb2 as pb
from .errors import LossdError, Overloaded, Unavailable

# A status travels twice in the trailers, once percent-encoded, and 8 KB of trailers hide it.
_LONGEST_STATUS = 1600

_BY_REASON = {kind.reason: kind for kind in LossdError.__subclasses__()}
# Without a reason, RESOURCE_EXHAUSTED is gRPC's own refusal of an oversized message.
_BY_CODE = {grpc.StatusCode[kind.code]: kind for kind in LossdError.__subclasses__() if kind is not Overloaded}
# And CANCELLED is its word for an RPC that arrived as the server began to stop.
_BY_CODE[grpc.StatusCode.CANCELLED] = Unavailable


def to_frame(error: LossdError) -> pb.Error:
    return pb.Error(
        code=grpc.StatusCode[error.code].value[0], reason=error.reason, message=str(error), request_id=error.request_id
    )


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
        status_pb2.Status(code=grpc.StatusCode[error.code].value[0], message=message, details=[why, which])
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
