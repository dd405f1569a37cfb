"""The unary RPCs that compute: each request becomes the header and tensors of one call."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

import grpc

from lossd.protos import lossd_pb2 as pb
from lossd.protos import status
from lossd.protos.attributes import encode_attributes
from lossd.protos.errors import Cancelled, DeadlineExceeded, NotFound
from lossd.protos.tensors import decode_tensor, encode_tensor
from lossd.server.engine.calls import Call, Engine
from lossd.server.engine.plans import RPCS, op_label
from lossd.server.memory.quotas import Quotas
from lossd.server.ops import OPS
from lossd.server.ops.core.declaration import GRAD_OUTPUT
from lossd.server.parameters.parameter import Name
from lossd.server.parameters.store import Store
from lossd.server.telemetry.logs import logs_every_request, new_id

from .callers import Caller
from .reporting import Context, Reporter

_COPIES_AS_VALUES = 32  # an element of as few as 2 bytes becomes a Python float, and several doubles


class _UnaryCall(Call):
    copies = 4  # between gRPC's buffers, protobuf's and ours

    def __init__(self, engine: Engine, timeout: float | None, peer: str) -> None:
        super().__init__(engine, timeout)
        self._peer = peer
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def answer(self) -> None:
        if self.error or logs_every_request():
            self.log(new_id(), self._peer)
        self.answered.set_result(None)


class Unary:
    def __init__(self, engine: asyncio.Future[Engine], quotas: Quotas, reporter: Reporter) -> None:
        self._engine, self._quotas, self._reporter = engine, quotas, reporter

    async def forward(self, request: pb.ForwardRequest, context: Context) -> pb.ForwardResponse:
        header = pb.CallHeader(
            method=pb.METHOD_FORWARD, op=request.op, attributes=request.attributes, wanted=request.outputs
        )
        response = pb.ForwardResponse()
        await self._compute(header, request.inputs.items(), response.outputs.__getitem__, context)
        return response

    async def backward(self, request: pb.BackwardRequest, context: Context) -> pb.BackwardResponse:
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

    async def cross_entropy(self, request: pb.CrossEntropyRequest, context: Context) -> pb.CrossEntropyResponse:
        given = {field.name: value for field, value in request.ListFields()}
        wanted = given.pop("outputs", ())
        op, names = _loss_with(given)
        tensors = [(names.get(name, name), value) for name, value in given.items() if isinstance(value, pb.Tensor)]
        attributes = encode_attributes(
            {name: value for name, value in given.items() if not isinstance(value, pb.Tensor)}
        )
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
        engine = replace(await asyncio.shield(self._engine), budget=self._quotas.of(caller.name or caller.peer))
        try:
            tensors = _add_inputs(header, inputs, engine.store)
        except NotFound as error:
            with _freeing_the_request():
                await self._reporter.refuse(RPCS[header.method], op_label(header.op), error, context)
        as_values = any(tensor.values for tensor in tensors)
        call = _UnaryCall(engine, context.time_remaining(), caller.peer)
        if as_values:
            call.copies = _COPIES_AS_VALUES
        try:
            plan = call.check(header.SerializeToString(deterministic=True))
            call.admit(plan.input_bytes + plan.result_bytes)
            arrays = [decode_tensor(tensor, slot) for tensor, slot in zip(tensors, plan.inputs)]
            call.start(arrays, [engine.allocate(slot) for slot in plan.results])
            await asyncio.shield(call.answered)
            if not call.error:
                for name, array in call.results.items():
                    encode_tensor(array, field_for(plan.signature.results.names[name]), as_values=as_values)
        except asyncio.CancelledError:
            expired = context.time_remaining() == 0
            call.fail(DeadlineExceeded("the call's deadline passed.") if expired else Cancelled("the caller has left."))
            raise
        except Exception as error:
            call.fail(error)
        finally:
            call.answered.add_done_callback(lambda _: call.close())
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
