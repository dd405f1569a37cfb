"""The unary calls that may travel on a stream: with a Backward as its sequel, or alone."""

from google.protobuf.message import Message

from . import lossd_pb2 as pb
from . import parameters_pb2 as messages

SEQUELS: dict[str, tuple[type[Message], type[Message]]] = {
    "Sync": (messages.SyncRequest, messages.SyncResponse),
    "Scale": (messages.ScaleRequest, messages.ScaleResponse),
    "Step": (messages.StepRequest, messages.StepResponse),
}
ALONE = SEQUELS | {
    "Commit": (messages.CommitRequest, messages.CommitResponse),
    "AwaitHeld": (messages.AwaitHeldRequest, messages.AwaitHeldResponse),
    "List": (messages.ListRequest, messages.ListResponse),
    "InferShape": (pb.InferShapeRequest, pb.InferShapeResponse),
}

_LEAST_PATIENCE = 1e-6  # since 0 is no limit


def set_patience(request: Message, seconds_left: float) -> None:
    """A barrier gives up a little before its call does, so that the caller hears which ranks are missing."""
    if hasattr(request, "patience"):
        request.patience = max(_LEAST_PATIENCE, 0.9 * seconds_left)
