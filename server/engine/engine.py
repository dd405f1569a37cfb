"""The engine: ops and parameters behind one object, which every way into lossd calls."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Cancelled
from lossd.protos.shards import WHOLE, Shard
from lossd.protos.tensors import Array, encode_specs
from lossd.server.kernels import Backend
from lossd.server.memory.budget import Budget
from lossd.server.memory.host import HostMemory
from lossd.server.memory.quotas import CallerQuota
from lossd.server.ops.core.declaration import Specs
from lossd.server.parameters.service import ParameterService
from lossd.server.parameters.storage import Storage
from lossd.server.parameters.store import Store
from lossd.server.scheduling.scheduler import Scheduler
from lossd.server.telemetry.metrics import Metrics

from .calls import Call, Resources
from .catalogue import describe_ops
from .plans import PlanCache
from .signatures import check


class Outputs(NamedTuple):
    arrays: dict[str, Array]
    compact: Specs  # as in a ReplyHeader


class Engine:
    """Its methods are for the event loop that made it. A back end with memory of its own comes with a `device_budget`.

    `compute` calls an op on arrays, and `new_call` does so step by step, for tensors that arrive only once they are
    admitted. `unary` has the protocol's methods that take no tensors, and `parameters` has Put and Get.
    """

    def __init__(
        self,
        backend: Backend,
        memory: HostMemory,
        metrics: Metrics,
        state_dir: Path,
        device_budget: Budget | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        self.memory, self.metrics, self.scheduler = memory, metrics, Scheduler(backend, metrics.batch)
        self.store = Store(Storage(backend, self.scheduler), device_budget or memory.budget, shard)
        self.parameters = ParameterService(self.store, memory.budget, state_dir, metrics.step)
        self.unary: Mapping[str, Callable[[Any], Awaitable[Any]]] = {
            "InferShape": _infer_shape,
            "ListOps": _list_ops,
            **self.parameters.unary,
        }
        self._loop = asyncio.get_running_loop()
        self._resources = Resources(
            self._loop, PlanCache(backend), memory, device_budget, self.scheduler, self.store, metrics
        )
        gauges = {
            "resident_bytes": ("Memory that parameters take, with gradients and optimizer state.", self.store.nbytes),
            "resident_parameters": ("Parameters that the server holds.", self.store.count),
            "resident_rows": ("Rows of those parameters that it holds.", self.store.rows),
            "shard_index": ("Which shard it is, from 0.", lambda: shard.index),
            "shards": ("How many shards there are: 1 for a server on its own.", lambda: shard.count),
        }
        metrics.watch(gauges, {})

    def close(self) -> None:
        self.parameters.close()
        self.scheduler.close()
        self.memory.close()
        self.store.own.clear()
        self.store.common.clear()

    def new_call(self, timeout: float | None, on_answer: Callable[[Call], None], quota: CallerQuota) -> Call:
        return Call(self._resources, quota, timeout, on_answer)

    def compute(self, header: bytes, inputs: Sequence[Array], timeout: float | None = None) -> asyncio.Future[Outputs]:
        """The results of a CallHeader's op. A small call has run by the time this returns.

        Inputs are read where they lie, unless their strides or byte order need a copy.
        """
        future: asyncio.Future[Outputs] = self._loop.create_future()

        def on_answer(call: Call) -> None:
            if call.error and not future.cancelled():
                future.set_exception(call.error)
            elif not future.cancelled():
                future.set_result(Outputs(call.named_results(), call.plan.signature.results.compact))
            call.close()

        call = Call(self._resources, self.memory.budget, timeout, on_answer)
        try:
            plan = call.check(header)
            call.admit(plan.input_bytes + plan.result_bytes)
            arrays = list(map(_as_kernels_read_it, inputs))
            exposed = [place for place in plan.integer_inputs if _may_change(arrays[place])]
            call.start(arrays, list(map(self.memory.allocate, plan.results)), exposed)
            self.scheduler.dispatch()
        except Exception as error:
            call.fail(error)
        if not future.done():
            future.add_done_callback(lambda _: call.fail(Cancelled("the caller has left.")))
        return future


def _as_kernels_read_it(array: Array) -> Array:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _may_change(array: Array) -> bool:
    return array.flags.writeable or not array.flags.owndata


async def _infer_shape(request: pb.InferShapeRequest) -> pb.InferShapeResponse:
    if request.HasField("call"):
        specs, names, _ = check(request.call).results
        return pb.InferShapeResponse(outputs=encode_specs({names[name]: spec for name, spec in specs.items()}))
    header = pb.CallHeader(
        method=pb.METHOD_FORWARD,
        op=request.op,
        inputs=request.inputs,
        attributes=request.attributes,
        wanted=request.outputs,
    )
    return pb.InferShapeResponse(outputs=encode_specs(check(header).results.specs))


async def _list_ops(request: pb.ListOpsRequest) -> pb.ListOpsResponse:
    return pb.ListOpsResponse(ops=describe_ops())
