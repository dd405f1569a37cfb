"""LossService: hands each RPC to its handler, and answers those that compute nothing."""

import asyncio
from typing import Any

import grpc

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument, LossdError
from lossd.protos.tensors import encode_specs
from lossd.server.engine.calls import Engine
from lossd.server.engine.catalogue import describe_ops
from lossd.server.engine.plans import op_label
from lossd.server.engine.signatures import check
from lossd.server.memory.quotas import Quotas

from .regions import Regions
from .reporting import Context, Reporter, parse
from .stream import Stream
from .unary import Unary

SERVICE = pb.DESCRIPTOR.services_by_name["LossService"]


class LossService:
    """Calls that come before `open` wait for it, so that none sees a server that is still warming up."""

    def __init__(self, regions: Regions, reporter: Reporter, quotas: Quotas) -> None:
        self._regions, self._reporter, self._quotas = regions, reporter, quotas
        self._engine: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()

    def open(self, engine: Engine) -> None:
        self._engine.set_result(engine)

    def handler(self) -> grpc.GenericRpcHandler:
        """Written out, not generated, because Stream does its own encoding."""

        def parsing(method: Any, kind: Any) -> Any:
            async def serve(message: bytes, context: Context) -> Any:
                try:
                    request = parse(kind, message)
                except InvalidArgument as error:
                    await self._reporter.refuse(kind.__name__.removesuffix("Request"), "unknown", error, context)
                return await method(request, context)

            return grpc.unary_unary_rpc_method_handler(serve, None, lambda reply: reply.SerializeToString())

        unary = Unary(self._engine, self._quotas, self._reporter)
        methods = {
            "Forward": parsing(unary.forward, pb.ForwardRequest),
            "Backward": parsing(unary.backward, pb.BackwardRequest),
            "CrossEntropy": parsing(unary.cross_entropy, pb.CrossEntropyRequest),
            "InferShape": parsing(self._infer_shape, pb.InferShapeRequest),
            "ListOps": parsing(self._list_ops, pb.ListOpsRequest),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    async def _infer_shape(self, request: pb.InferShapeRequest, context: Context) -> pb.InferShapeResponse:
        header = pb.CallHeader(
            method=pb.METHOD_FORWARD,
            op=request.op,
            inputs=request.inputs,
            attributes=request.attributes,
            wanted=request.outputs,
        )
        async with self._reporter.reporting("InferShape", context, op_label(request.op)):
            return pb.InferShapeResponse(outputs=encode_specs(check(header).results.specs))

    async def _list_ops(self, request: pb.ListOpsRequest, context: Context) -> pb.ListOpsResponse:
        async with self._reporter.reporting("ListOps", context):
            return pb.ListOpsResponse(ops=describe_ops())

    async def _stream(self, requests: object, context: Context) -> None:
        try:
            await Stream(await asyncio.shield(self._engine), self._regions, self._quotas, context).serve()
        except LossdError as error:
            await self._reporter.refuse("Stream", "unknown", error, context)
