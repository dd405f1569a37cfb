"""The unary RPCs that compute: each request becomes the header and tensors of one call."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import grpc

from lossd.protos import lossd_pb2 as pb
from lossd.protos import status
from lossd.protos.attributes import encode_attributes
from lossd.protos.errors import Cancelled, DeadlineExceeded, NotFound
from lossd.protos.tensors import decode_tensor, encode_tensor
from lossd.server.engine.calls import Call
from lossd.server.engine.engine import Engine
from lossd.server.engine.plans import RPCS, op_label
from lossd.server.memory.quotas import Quotas
from lossd.server.ops import OPS
from lossd.server.ops.core.declaration import GRAD_OUTPUT
from lossd.server.parameters.parameter import Name
from lossd.server.parameters.store import Store
from lossd.server.telemetry.failures import as_failure
from lossd.server.telemetry.logs import logs_every_request, new_id

from .callers import Caller
from .reporting import Context, Reporter

_COPIES = 4  # of a tensor, between gRPC's buffers, protobuf's and ours
_COPIES_AS_VALUES = 32  # an element of as few as 2 bytes becomes a Python float, and several doubles


class Unary:
    """One RPC."""

    def __init__(self, engine: Engine, quotas: Quotas, reporter: Reporter, context: Context) -> None:
        self._engine, self._reporter, self._context, self._caller = engine, reporter, context, Caller.of(context)
        self._quota = quotas.of(self._caller.name or self._caller.peer)
        self._answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def compute(self, request: Any) -> Any:
        match request:
            case pb.ForwardRequest():
                return await self._forward(request)
            case pb.BackwardRequest():
                return await self._backward(request)
        return await self._cross_entropy(request)

    async def _forward(self, request: pb.ForwardRequest) -> pb.ForwardResponse:
        header = pb.CallHeader(
            method=pb.METHOD_FORWARD, op=request.op, attributes=request.attributes, wanted=request.outputs
        )
        response = pb.ForwardResponse()
        await self._compute(header, request.inputs.items(), response.outputs.__getitem__)
        return response

    async def _backward(self, request: pb.BackwardRequest) -> pb.BackwardResponse:
        header = pb.CallHeader(
            method=pb.METHOD_BACKWARD,
            op=request.op,
            attributes=request.attributes,
            wanted=request.gradients,
            tickets=request.tickets,
        )
        upstream = [(GRAD_OUTPUT, request.grad_output)] if request.HasField("grad_output") else []
        response = pb.BackwardResponse()
        await self._compute(header, [*request.inputs.items(), *upstream], response.gradients.__getitem__)
        return response

    async def _cross_entropy(self, request: pb.CrossEntropyRequest) -> pb.CrossEntropyResponse:
        given = {field.name: value for field, value in request.ListFields()}
        wanted = given.pop("outputs", ())
        op, names = _loss_with(given)
        tensors = [(names.get(name, name), value) for name, value in given.items() if isinstance(value, pb.Tensor)]
        attributes = encode_attributes(
            {name: value for name, value in given.items() if not isinstance(value, pb.Tensor)}
        )
        header = pb.CallHeader(method=pb.METHOD_CROSS_ENTROPY, op=op, attributes=attributes, wanted=wanted)
        response = pb.CrossEntropyResponse()
        await self._compute(header, tensors, lambda name: getattr(response, name))
        return response

    def _on_answer(self, call: Call) -> None:
        if call.error or logs_every_request():
            call.log(new_id(), self._caller.peer)
        self._answered.set_result(None)

    async def _compute(
        self, header: pb.CallHeader, inputs: Iterable[tuple[str, pb.Tensor]], field_for: Callable[[str], pb.Tensor]
    ) -> None:
        """Run the call, and put each result in its field of the response."""
        engine, context = self._engine, self._context
        try:
            tensors = _add_inputs(header, inputs, engine.store)
        except NotFound as error:
            with _freeing_the_request():
                await self._reporter.refuse(RPCS[header.method], op_label(header.op), error, context)
        as_values = any(tensor.values for tensor in tensors)
        call = engine.new_call(context.time_remaining(), self._on_answer, self._quota)
        call.copies = _COPIES_AS_VALUES if as_values else _COPIES
        try:
            plan = call.check(header.SerializeToString(deterministic=True))
            call.admit(plan.input_bytes + plan.result_bytes)
            arrays = [decode_tensor(tensor, slot) for tensor, slot in zip(tensors, plan.inputs, strict=True)]
            call.start(arrays, list(map(engine.memory.allocate, plan.results)))
            engine.scheduler.dispatch_soon()
            await asyncio.shield(self._answered)
            if not call.error:
                for name, array in call.named_results().items():
                    encode_tensor(array, field_for(name), as_values=as_values)
        except asyncio.CancelledError:
            expired = context.time_remaining() == 0
            call.fail(DeadlineExceeded("the call's deadline passed.") if expired else Cancelled("the caller has left."))
            raise
        except Exception as error:
            call.fail(error)
            call.error = call.error or as_failure(error)  # if it came after the answer
        finally:
            self._answered.add_done_callback(lambda _: call.close())
        if call.error:
            with _freeing_the_request():
                await context.abort_with_status(status.to_status(call.error))


@contextlib.contextmanager
def _freeing_the_request() -> Iterator[None]:
    """gRPC keeps an abort in a cycle, whose frames would hold the request until the next full garbage collection."""
    try:
        yield
    except grpc.aio.AbortError as abort:
        asyncio.get_running_loop().call_soon(abort.with_traceback, None)
        raise


def _loss_with(fields: Collection[str]) -> tuple[str, dict[str, str]]:
    """The first op that takes the most of a CrossEntropyRequest's fields, and its input for each alias."""
    losses = {op: declared for op in OPS.values() if (declared := op.value_and_gradient)}
    op = max(losses, key=lambda op: len({losses[op].alias, *[each.name for each in op.inputs]}.intersection(fields)))
    return op.name, {each.alias: losses[op].of for each in losses.values()}


def _add_inputs(header: pb.CallHeader, inputs: Iterable[tuple[str, pb.Tensor]], store: Store) -> list[pb.Tensor]:
    """Describe the inputs in the header, and return those that bring their elements."""
    sent = []
    for name, tensor in sorted(inputs, key=lambda entry: entry[0]):
        if tensor.HasField("parameter"):
            info = store.find(Name.of(tensor.parameter)).describe()
            header.inputs.add(name=name, dtype=info.dtype, shape=info.shape, parameter=tensor.parameter)
        else:
            header.inputs.add(name=name, dtype=tensor.dtype, shape=tensor.shape, omitted=tensor.omitted)
            if not tensor.omitted:
                sent.append(tensor)
    return sent
