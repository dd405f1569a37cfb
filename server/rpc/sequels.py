"""A unary call on a stream. After a Backward it saves a round trip, and alone the cost of an RPC."""

from google.protobuf.message import Message

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.sequels import ALONE, SEQUELS, set_patience
from lossd.server.engine.engine import Engine
from lossd.server.engine.plans import Plan

from .reporting import parse


class Sequel:
    """Making one checks it, before its Backward has any effect."""

    def __init__(self, message: pb.Sequel, plan: Plan | None) -> None:
        if not plan and message.rpc not in ALONE:
            raise InvalidArgument(f"the call is {quoted(message.rpc)}, but must be one of {', '.join(ALONE)}.")
        if plan and (message.rpc not in SEQUELS or not plan.signature.accumulated):
            raise InvalidArgument(
                f"the sequel is {quoted(message.rpc)}, but must be one of {', '.join(SEQUELS)}, after a Backward "
                "with tickets."
            )
        self.rpc = message.rpc
        self._request: Message = parse(ALONE[message.rpc][0], message.request)

    async def run(self, engine: Engine, seconds_left: float | None) -> bytes:
        if seconds_left is not None:
            set_patience(self._request, seconds_left)
        response: Message = await engine.unary[self.rpc](self._request)
        return response.SerializeToString()
