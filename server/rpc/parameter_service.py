"""ParameterService: turns each RPC into work on the store."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, Unavailable
from lossd.server.engine.residents import Residents
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.storage import chunks
from lossd.server.parameters.store import lock_current
from lossd.server.parameters.uploads import put

from .reporting import Context, Reporter, parse

SERVICE = messages.DESCRIPTOR.services_by_name["ParameterService"]

_STALL_SECONDS = 30.0  # of a transfer, which holds memory or keeps a step waiting


class ParameterService:
    """Calls that come before `open` wait for it, so that none misses a parameter that is still being loaded."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._residents: asyncio.Future[Residents] = asyncio.get_running_loop().create_future()

    def open(self, residents: Residents) -> None:
        self._residents.set_result(residents)

    def handler(self) -> grpc.GenericRpcHandler:
        def serving(rpc: str, method: Any) -> Any:
            async def serve(request: Any, context: Context) -> Any:
                async with self._reporter.reporting(rpc, context):
                    if isinstance(request, bytes):
                        request = parse(getattr(messages, f"{rpc}Request"), request)
                    reply = await method(await asyncio.shield(self._residents), request, context)
                return reply and reply.SerializeToString()

            return serve

        unary = {
            "List": _list,
            "Delete": _delete,
            "Reserve": _reserve,
            "Sync": _sync,
            "Scale": _scale,
            "Step": _step,
            "Settle": _settle,
            "Heartbeat": _heartbeat,
            "Save": _save,
            "Load": _load,
            "ListCheckpoints": _list_checkpoints,
            "DeleteCheckpoint": _delete_checkpoint,
        }
        methods: dict[str, Any] = {
            rpc: grpc.unary_unary_rpc_method_handler(serving(rpc, method)) for rpc, method in unary.items()
        }
        methods["Put"] = grpc.stream_unary_rpc_method_handler(serving("Put", _put))
        methods["Get"] = grpc.unary_stream_rpc_method_handler(serving("Get", _get))
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


async def _unless_stalled(transfer: Any) -> Any:
    try:
        return await asyncio.wait_for(transfer, _STALL_SECONDS)
    except TimeoutError:
        raise Unavailable(f"the transfer stood still for {_STALL_SECONDS:g} s.") from None


async def _put(residents: Residents, requests: object, context: Context) -> messages.PutResponse:
    async def read() -> messages.PutRequest | None:
        message = await _unless_stalled(context.read())
        return None if message is grpc.aio.EOF else parse(messages.PutRequest, message)

    async def data(request: messages.PutRequest | None) -> AsyncIterator[bytes]:
        while request is not None:
            yield request.data
            request = await read()

    if (first := await read()) is None:
        raise InvalidArgument("the upload ended before its first message.")
    parameter = await put(residents.store, residents.claims, first, data(first))
    return messages.PutResponse(info=parameter.describe(Name.of(first.parameter)))


async def _get(residents: Residents, request: messages.GetRequest, context: Context) -> None:
    with contextlib.ExitStack() as locks:
        (parameter,) = await lock_current(lambda: [residents.store.find_as_seen(request.parameter)], locks)
        await _unless_stalled(context.write(messages.GetResponse(info=parameter.describe()).SerializeToString()))
        for part in chunks(parameter.value):
            data = (await residents.store.storage.read(parameter.value, part)).tobytes()
            await _unless_stalled(context.write(messages.GetResponse(data=data).SerializeToString()))


def _described(parameters: Iterable[Parameter]) -> list[messages.ParameterInfo]:
    return [each.describe() for each in sorted(parameters, key=lambda each: each.name.name)]


async def _list(residents: Residents, request: messages.ListRequest, context: Context) -> messages.ListResponse:
    store = residents.store
    visible = {*store.common, *[each.name.name for each in store.of_run(request.run)]}
    names = [Name(request.run, each) for each in ([request.name] if request.HasField("name") else sorted(visible))]
    with contextlib.ExitStack() as locks:
        if any(store.find(name).value is None for name in names):  # its replacement is about to be whole
            await lock_current(lambda: store.named(names), locks)
        return messages.ListResponse(parameters=[store.find(name).describe(name) for name in names])


async def _delete(residents: Residents, request: messages.DeleteRequest, context: Context) -> messages.DeleteResponse:
    residents.store.check_own(name := Name.of(request.parameter))
    existed = residents.store.remove(name)
    residents.claims.release_if_unused(name.run)
    return messages.DeleteResponse(existed=existed)


async def _reserve(
    residents: Residents, request: messages.ReserveRequest, context: Context
) -> messages.ReserveResponse:
    await residents.rounds.reserve(request)
    return messages.ReserveResponse()


async def _sync(residents: Residents, request: messages.SyncRequest, context: Context) -> messages.SyncResponse:
    return messages.SyncResponse(squared_norms=await residents.rounds.sync(request))


async def _scale(residents: Residents, request: messages.ScaleRequest, context: Context) -> messages.ScaleResponse:
    await residents.rounds.scale(request)
    return messages.ScaleResponse()


async def _step(residents: Residents, request: messages.StepRequest, context: Context) -> messages.StepResponse:
    for ticket in request.tickets[:1]:  # its first heartbeat may be on its way still
        residents.heartbeats.hear(ticket.client)
    return messages.StepResponse(parameters=await residents.rounds.step(request))


async def _settle(residents: Residents, request: messages.SettleRequest, context: Context) -> messages.SettleResponse:
    return messages.SettleResponse(parameters=await residents.rounds.settle(request))


async def _heartbeat(
    residents: Residents, request: messages.HeartbeatRequest, context: Context
) -> messages.HeartbeatResponse:
    residents.heartbeats.hear(request.client, leaving=request.leaving)
    return messages.HeartbeatResponse()


async def _save(residents: Residents, request: messages.SaveRequest, context: Context) -> messages.SaveResponse:
    saved = await residents.checkpoints.save(request.run, request.checkpoint, request.seen)
    return messages.SaveResponse(parameters=_described(saved))


async def _load(residents: Residents, request: messages.LoadRequest, context: Context) -> messages.LoadResponse:
    return messages.LoadResponse(parameters=_described(await residents.checkpoints.load(request)))


async def _list_checkpoints(
    residents: Residents, request: messages.ListCheckpointsRequest, context: Context
) -> messages.ListCheckpointsResponse:
    return messages.ListCheckpointsResponse(checkpoints=await residents.checkpoints.describe(request.run))


async def _delete_checkpoint(
    residents: Residents, request: messages.DeleteCheckpointRequest, context: Context
) -> messages.DeleteCheckpointResponse:
    existed = await residents.checkpoints.delete(request.run, request.checkpoint)
    return messages.DeleteCheckpointResponse(existed=existed)
