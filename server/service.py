"""LossService: turns each RPC into calls."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import grpc

from ..protos import errors
from ..protos import lossd_pb2 as pb
from ..protos.attributes import encode_attributes
from ..protos.errors import Cancelled, DeadlineExceeded, InvalidArgument, LossdError, NotFound
from ..protos.tensors import decode_tensor, encode_specs, encode_tensor
from .callers import Caller, Shares, new_request_id
from .calls import Call, Engine
from .catalogue import describe_ops
from .logs import logs_every_request
from .ops.declaration import GRAD_OUTPUT
from .parameters.parameter import Name
from .plans import RPCS, op_label
from .regions import Regions
from .rpcs import Context, Reporter, parse
from .signatures import check
from .stream import Stream

SERVICE = pb.DESCRIPTOR.services_by_name["LossService"]


class _UnaryCall(Call):
    copies = 4  # between gRPC's buffers, protobuf's and ours

    def __init__(self, engine: Engine, header: bytes, timeout: float | None, peer: str) -> None:
        super().__init__(engine, header, timeout)
        self._peer = peer
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def answer(self) -> None:
        if self.error or logs_every_request():
            self.log(new_request_id(), self._peer)
        self.answered.set_result(None)


class LossService:
    """Calls that come before `open` wait for it, so that none sees a server that is still warming up."""

    def __init__(self, regions: Regions, reporter: Reporter, shares: Shares) -> None:
        self._regions, self._reporter, self._shares = regions, reporter, shares
        self._engine: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()

    def open(self, engine: Engine) -> None:
        self._engine.set_result(engine)

    def handler(self) -> grpc.GenericRpcHandler:
        """Written out, not generated, because Stream does its own encoding."""

        def unary(method: Any, kind: Any) -> Any:
            async def serve(message: bytes, context: Context) -> Any:
                try:
                    request = parse(kind, message)
                except InvalidArgument as error:
                    await self._reporter.refuse(kind.__name__.removesuffix("Request"), "unknown", error, context)
                return await method(request, context)

            return grpc.unary_unary_rpc_method_handler(serve, None, lambda reply: reply.SerializeToString())

        methods = {
            "Forward": unary(self._forward, pb.ForwardRequest),
            "Backward": unary(self._backward, pb.BackwardRequest),
            "CrossEntropy": unary(self._cross_entropy, pb.CrossEntropyRequest),
            "InferShape": unary(self._infer_shape, pb.InferShapeRequest),
            "ListOps": unary(self._list_ops, pb.ListOpsRequest),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    async def _forward(self, request: pb.ForwardRequest, context: Context) -> pb.ForwardResponse:
        header = pb.CallHeader(
            method=pb.METHOD_FORWARD, op=request.op, attributes=request.attributes, wanted=request.outputs
        )
        response = pb.ForwardResponse()
        await self._compute(header, request.inputs.items(), response.outputs.__getitem__, context)
        return response

    async def _backward(self, request: pb.BackwardRequest, context: Context) -> pb.BackwardResponse:
        header = pb.CallHeader(
            method=pb.METHOD_BACKWARD,
            op=request.op,
            attributes=request.attributes,
            wanted=request.gradients,
            tickets=request.tickets,
        )
        upstream = [(GRAD_OUTPUT, request.grad_output)] if request.HasField("grad_output") else []
        response = pb.BackwardResponse()
        await self._compute(header, [*request.inputs.items(), *upstream], response.gradients.__getitem__, context)
        return response

    async def _cross_entropy(self, request: pb.CrossEntropyRequest, context: Context) -> pb.CrossEntropyResponse:
        given = {field.name: value for field, value in request.ListFields()}
        wanted = given.pop("outputs", ())
        tensors = [
            ("input" if name in ("logits", "hidden") else name, value)
            for name, value in given.items()
            if isinstance(value, pb.Tensor)
        ]
        attributes = encode_attributes(
            {name: value for name, value in given.items() if not isinstance(value, pb.Tensor)}
        )
        op = "linear_cross_entropy" if given.keys() & {"hidden", "linear_weight"} else "cross_entropy"
        header = pb.CallHeader(method=pb.METHOD_CROSS_ENTROPY, op=op, attributes=attributes, wanted=wanted)
        response = pb.CrossEntropyResponse()
        await self._compute(header, tensors, lambda name: getattr(response, name), context)
        return response

    async def _compute(
        self,
        header: pb.CallHeader,
        inputs: Iterable[tuple[str, pb.Tensor]],
        field_for: Callable[[str], pb.Tensor],
        context: Context,
    ) -> None:
        """Run a unary call, and put each result in its field of the response."""
        caller = Caller.of(context)
        engine = replace(await asyncio.shield(self._engine), budget=self._shares.of(caller))
        tensors = []
        for name, tensor in sorted(inputs, key=lambda entry: entry[0]):
            if tensor.HasField("parameter"):
                try:
                    info = engine.store.find(Name.of(tensor.parameter)).describe()
                except NotFound as error:
                    await self._reporter.refuse(RPCS[header.method], op_label(header.op), error, context)
                header.inputs.add(name=name, dtype=info.dtype, shape=info.shape, parameter=tensor.parameter)
            else:
                header.inputs.add(name=name, dtype=tensor.dtype, shape=tensor.shape, omitted=tensor.omitted)
                tensors += [] if tensor.omitted else [tensor]
        as_values = any(tensor.values for tensor in tensors)
        call = _UnaryCall(engine, header.SerializeToString(deterministic=True), context.time_remaining(), caller.peer)
        try:
            plan = call.check()
            call.admit(plan.input_bytes + plan.result_bytes)
            arrays = [decode_tensor(tensor, slot) for tensor, slot in zip(tensors, plan.inputs)]
            call.start(arrays, [engine.allocate(slot) for slot in plan.results])
            await asyncio.shield(call.answered)
            if not call.error:
                for name, array in call.results.items():
                    encode_tensor(array, field_for(plan.signature.names[name]), as_values=as_values)
        except asyncio.CancelledError:
            expired = context.time_remaining() == 0
            call.fail(DeadlineExceeded() if expired else Cancelled())
            raise
        except Exception as error:
            call.fail(error)
        finally:
            call.answered.add_done_callback(lambda _: call.close())
        if call.error:
            await context.abort_with_status(errors.to_status(call.error))

    async def _infer_shape(self, request: pb.InferShapeRequest, context: Context) -> pb.InferShapeResponse:
        header = pb.CallHeader(
            method=pb.METHOD_FORWARD,
            op=request.op,
            inputs=request.inputs,
            attributes=request.attributes,
            wanted=request.outputs,
        )
        async with self._reporter.reporting("InferShape", context, op_label(request.op)):
            return pb.InferShapeResponse(outputs=encode_specs(check(header).results))

    async def _list_ops(self, request: pb.ListOpsRequest, context: Context) -> pb.ListOpsResponse:
        async with self._reporter.reporting("ListOps", context):
            return pb.ListOpsResponse(ops=describe_ops())

    async def _stream(self, requests: object, context: Context) -> None:
        try:
            await Stream(await asyncio.shield(self._engine), self._regions, self._shares, context).serve()
        except LossdError as error:
            await self._reporter.refuse("Stream", "unknown", error, context)
