"""A server from start to finish: listen, warm up, serve, drain."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lossd.protos import sharing
from lossd.protos.addresses import unix_path
from lossd.protos.pool import keep_chunks_on_the_heap
from lossd.server.engine.engine import Engine
from lossd.server.kernels import DeviceLost
from lossd.server.memory.budget import in_units
from lossd.server.memory.host import HostMemory
from lossd.server.memory.quotas import Quotas
from lossd.server.rpc import memfd
from lossd.server.rpc.regions import Regions
from lossd.server.rpc.reporting import Reporter
from lossd.server.rpc.services import SERVICES, Services
from lossd.server.telemetry.metrics import Metrics

from . import heap
from .devices import WrapBackend, open_device
from .listeners import export_metrics, listen
from .security import Security
from .settings import Settings
from .starting import start_engine

_log = logging.getLogger(__name__)

# gRPC reads a whole message before the server can admit it, so larger tensors must come in chunks.
_LARGEST_MESSAGE = 256 * 1024**2
_NARROWEST_WINDOW, _WIDEST_WINDOW = 2 * 1024**2, 64 * 1024**2

_WIND_DOWN_SECONDS = 1.0

_SERVICES = [each.full_name for each in SERVICES]
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
    ("grpc.max_receive_message_length", _LARGEST_MESSAGE),
    ("grpc.http2.max_frame_size", _NARROWEST_WINDOW),  # so that a chunk fits in one frame
    ("grpc.http2.max_ping_strikes", 0),  # callers may ping as often as they like during a long call
    ("grpc.keepalive_time_ms", 10_000),  # frees the memory of callers that vanished
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_concurrent_streams", 256),  # on one connection; further RPCs wait in the caller
]


def _grpc_options(settings: Settings) -> list[tuple[str, int]]:
    # gRPC buffers a flow-control window of each stream outside the budget, and by itself widens it to tens of MiB.
    window = min(max(settings.memory_limit // 512, _NARROWEST_WINDOW), _WIDEST_WINDOW)
    options = [*_GRPC_OPTIONS, ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
    if unix_path(settings.listen) or not settings.connection_seconds:
        return options
    return [*options, ("grpc.max_connection_age_ms", math.ceil(1000 * settings.connection_seconds))]


class _Health:
    """Whether the server is ready, for gRPC's health service and for the probes."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._servicer, self._is_ready = health.aio.HealthServicer(), False
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    def is_ready(self) -> bool:
        return self._is_ready

    async def report(self, *, ready: bool) -> None:
        self._is_ready = ready
        state = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in health.OVERALL_HEALTH, *_SERVICES:
            await self._servicer.set(name, state)


async def _wait_for_other_tasks() -> None:
    """gRPC's `stop` may return before its cancelled handlers end, and logs a traceback if they are cancelled again."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_WIND_DOWN_SECONDS)


class Server(NamedTuple):
    listen: str
    metrics: str | None
    engine: Engine


@contextlib.asynccontextmanager
async def running(
    settings: Settings, leave: Callable[[], None], wrap: WrapBackend | None = None
) -> AsyncIterator[Server]:
    """A server that is ready inside the block. Leaving it lets the calls in flight finish.

    If the device fails for good, `leave` is called to end the block, which then raises DeviceLost.
    Otherwise its training is saved, unless the block fails. `wrap` puts another back end in front of the device's.
    """
    loop = asyncio.get_running_loop()
    device_failures: list[DeviceLost] = []
    keep_chunks_on_the_heap()
    heap.use_one_arena()
    memory = HostMemory(settings.memory_limit, loop.call_later)
    budget, regions = memory.budget, Regions(settings.memory_limit, memory.pages)
    gauges = {
        "in_flight_bytes": ("Memory that admitted calls hold.", lambda: budget.in_flight),
        "memory_limit_bytes": ("The most that admitted calls may hold.", lambda: budget.limit),
        "shared_regions": ("Shared memory regions that clients hold.", regions.count),
    }
    metrics = Metrics(gauges)

    reporter = Reporter(metrics)
    services = Services(regions, reporter, Quotas(budget))
    security = Security(settings, functools.partial(reporter.refuse, "unknown", "unknown"))
    server = grpc.aio.server(interceptors=security.interceptors, options=_grpc_options(settings))
    server.add_generic_rpc_handlers(services.handlers())
    status = _Health(server)
    reflection.enable_server_reflection([*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    def on_lost(error: DeviceLost) -> None:
        device_failures.append(DeviceLost(*error.args))  # without the frames, which hold a call's tensors
        loop.call_soon_threadsafe(leave)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(_wait_for_other_tasks)
        address = listen(server, settings.listen, security.credentials)
        stack.callback(asyncio.create_task(security.follow_files()).cancel)
        exported = settings.metrics and stack.enter_context(export_metrics(metrics, settings.metrics, status.is_ready))
        if (path := unix_path(address)) and memfd.IS_AVAILABLE:
            await stack.enter_async_context(regions.serve(sharing.socket_beside(path)))
        await status.report(ready=False)
        await server.start()
        stack.push_async_callback(server.stop, 0)

        _log.info("warming up; the first start compiles the kernels")
        device = await asyncio.to_thread(open_device, settings, metrics, on_lost, wrap)
        stack.callback(asyncio.create_task(heap.trim_beyond(budget.limit - device.pinned_bytes)).cancel)
        engine = stack.enter_context(contextlib.closing(await start_engine(settings, device, memory, metrics)))
        services.open(engine)
        await status.report(ready=True)
        _log.info(
            "computing on %s with %d threads and %s",
            device.backend.name,
            device.backend.workers,
            in_units(budget.limit),
        )
        yield Server(address, exported or None, engine)

        _log.info("draining for up to %g seconds", settings.drain_seconds)
        await status.report(ready=False)
        await engine.parameters.before_drain()
        await server.stop(settings.drain_seconds)
        if device_failures:
            raise device_failures[0]
        await engine.parameters.save_before_stop(settings.drain_seconds)
