"""The call of ParameterService that follows a Backward on a stream, which saves the caller a round trip."""

from google.protobuf.message import Message

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.sequels import SEQUELS, set_patience
from lossd.server.engine.engine import Engine
from lossd.server.engine.plans import Plan

from .reporting import parse


class Sequel:
    """Making one checks it, before its Backward has any effect."""

    def __init__(self, message: pb.Sequel, plan: Plan) -> None:
        if message.rpc not in SEQUELS or not plan.signature.accumulated:
            raise InvalidArgument(
                f"the sequel is {quoted(message.rpc)}, but must be one of {', '.join(SEQUELS)}, after a Backward "
                "with tickets."
            )
        self.rpc = message.rpc
        self._request: Message = parse(SEQUELS[message.rpc][0], message.request)

    async def run(self, engine: Engine, seconds_left: float | None) -> bytes:
        if seconds_left is not None:
            set_patience(self._request, seconds_left)
        response: Message = await engine.unary[self.rpc](self._request)
        return response.SerializeToString()
