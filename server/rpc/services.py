"""Both services' RPCs, each handed to the engine or to the module that handles its tensors."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, LossdError, Unavailable
from lossd.server.engine.engine import Engine
from lossd.server.engine.plans import op_label
from lossd.server.memory.quotas import Quotas

from .callers import check_shard
from .regions import Regions
from .reporting import Context, Reporter, parse
from .stream import Stream
from .unary import Unary

SERVICES = pb.DESCRIPTOR.services_by_name["LossService"], messages.DESCRIPTOR.services_by_name["ParameterService"]

_STALL_SECONDS = 30.0  # of a transfer, which holds memory or keeps a step waiting


class Services:
    """Calls that come before `open` wait for it, so that none sees a server that is still warming up or restoring."""

    def __init__(self, regions: Regions, reporter: Reporter, quotas: Quotas) -> None:
        self._regions, self._reporter, self._quotas = regions, reporter, quotas
        self._opened: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()

    def open(self, engine: Engine) -> None:
        self._opened.set_result(engine)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        """Written out, not generated, so that they parse their own messages."""
        streaming: dict[str, Any] = {
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
            "Put": grpc.stream_unary_rpc_method_handler(self._put),
            "Write": grpc.stream_unary_rpc_method_handler(self._write),
            "Get": grpc.unary_stream_rpc_method_handler(self._get),
        }
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {each.name: streaming.get(each.name) or self._unary(each) for each in service.methods},
            )
            for service in SERVICES
        ]

    async def _engine(self, rpc: str, context: Context) -> Engine:
        engine = await asyncio.shield(self._opened)
        check_shard(engine.store.shard, rpc, context)
        return engine

    def _unary(self, method: MethodDescriptor) -> Any:
        rpc, kind = method.name, GetMessageClass(method.input_type)

        async def serve(message: bytes, context: Context) -> Any:
            try:
                request: Any = parse(kind, message)
                engine = await self._engine(rpc, context)
            except LossdError as error:
                await self._reporter.refuse(rpc, "unknown", error, context)
            if rpc not in engine.unary:
                return await Unary(engine, self._quotas, self._reporter, context).compute(request)
            async with self._reporter.reporting(
                rpc, context, op_label(request.op) if hasattr(request, "op") else "none"
            ):
                return await engine.unary[rpc](request)

        return grpc.unary_unary_rpc_method_handler(serve, None, lambda reply: reply.SerializeToString())

    async def _stream(self, requests: object, context: Context) -> None:
        try:
            await Stream(await self._engine("Stream", context), self._regions, self._quotas, context).serve()
        except LossdError as error:
            await self._reporter.refuse("Stream", "unknown", error, context)

    async def _put(self, requests: object, context: Context) -> bytes:
        async with self._reporter.reporting("Put", context):
            engine = await self._engine("Put", context)
            info = await engine.parameters.put(*await _upload(messages.PutRequest, context))
        return messages.PutResponse(info=info).SerializeToString()

    async def _write(self, requests: object, context: Context) -> bytes:
        async with self._reporter.reporting("Write", context):
            engine = await self._engine("Write", context)
            info = await engine.parameters.write(*await _upload(messages.WriteRequest, context))
        return messages.WriteResponse(info=info).SerializeToString()

    async def _get(self, message: bytes, context: Context) -> None:
        async with self._reporter.reporting("Get", context):
            request, engine = parse(messages.GetRequest, message), await self._engine("Get", context)
            async with engine.parameters.get(request) as (first, chunks):
                await _unless_stalled(context.write(first.SerializeToString()))
                async for chunk in chunks:
                    await _unless_stalled(context.write(messages.GetResponse(data=chunk.tobytes()).SerializeToString()))


async def _unless_stalled[Result](transfer: Awaitable[Result]) -> Result:
    try:
        return await asyncio.wait_for(transfer, _STALL_SECONDS)
    except TimeoutError:
        raise Unavailable(f"the transfer stood still for {_STALL_SECONDS:g} s.") from None


async def _upload[Upload: (messages.PutRequest, messages.WriteRequest)](
    kind: type[Upload], context: Context
) -> tuple[Upload, AsyncIterator[bytes]]:
    """Its first message, and the bytes of all of them."""

    async def next_request() -> Upload | None:
        message = await _unless_stalled(context.read())
        return None if message is grpc.aio.EOF else parse(kind, message)

    async def data_from(request: Upload | None) -> AsyncIterator[bytes]:
        while request is not None:
            yield request.data
            request = await next_request()

    if (first := await next_request()) is None:
        raise InvalidArgument("the upload ended before its first message.")
    return first, data_from(first)
