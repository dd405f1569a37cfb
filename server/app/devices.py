"""Chooses the back end that `--device` asks for."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lossd.server.kernels import Backend, DeviceLost, DeviceUnavailable
from lossd.server.kernels.cache import cache_folder
from lossd.server.memory.budget import Budget, in_units
from lossd.server.memory.pages import mapped_zeros
from lossd.server.ops.warm_up import warm_up
from lossd.server.telemetry.failures import StartupError
from lossd.server.telemetry.metrics import Metrics

from .settings import Settings

_log = logging.getLogger(__name__)

_MOST_PINNED = 0.25  # of the memory limit

type WrapBackend = Callable[[Backend], Backend]


class Device(NamedTuple):
    backend: Backend
    budget: Budget | None = None  # of its own memory, if it has any
    pinned_bytes: int = 0  # of the host's memory, which it holds for good


def open_device(
    settings: Settings, metrics: Metrics, on_lost: Callable[[DeviceLost], None], wrap: WrapBackend | None = None
) -> Device:
    """Returns once its kernels are compiled."""
    _make_kernel_cache()
    device = _open_chosen(settings, metrics, on_lost)
    if wrap:
        device = device._replace(backend=wrap(device.backend))
    metrics.record_device(device.backend.name, device.backend.workers)
    return device


def _make_kernel_cache() -> None:
    """The back ends run what they find in it, so it is its user's alone. They manage without one."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)


def _open_chosen(settings: Settings, metrics: Metrics, on_lost: Callable[[DeviceLost], None]) -> Device:
    """The imports are slow, and only a running server needs them."""
    if settings.device != "cpu":
        try:
            with ThreadPoolExecutor(1) as thread:  # so that the caller's thread keeps its current device
                return thread.submit(_open_gpu, settings, metrics, on_lost).result()
        except DeviceUnavailable as error:
            if settings.device != "auto":
                raise StartupError(f"cannot use --device {settings.device}: {error}") from None
            _log.info("--device auto chose the CPU, because %s", error)
    from lossd.server.kernels.cpu import CpuBackend

    return Device(CpuBackend(settings.threads, serves_others=settings.owns_process, resident_zeros=mapped_zeros))


def _open_gpu(settings: Settings, metrics: Metrics, on_lost: Callable[[DeviceLost], None]) -> Device:
    from lossd.server.kernels.cuda import CudaBackend
    from lossd.server.kernels.cuda.devices import count_gpus, first_gpu, import_cupy

    cupy, (_, _, number) = import_cupy(owns_process=settings.owns_process), settings.device.partition(":")
    default = settings.default_gpu % count_gpus(cupy)  # as when each rank sees only its own
    backend = CudaBackend(
        cupy,
        first_gpu(cupy, default) if settings.device == "auto" else int(number or default),
        threads=settings.threads,
        most_pinned_bytes=int(_MOST_PINNED * settings.memory_limit),
        memory_limit=settings.device_memory_limit,
        on_lost=on_lost,
    )
    warm_up(backend)
    if settings.device == "auto":
        _log.info("--device auto chose %s, because it is the first GPU that the kernels run on", backend.name)
    _log.info("using up to %s of the GPU's memory", in_units(backend.memory_limit))
    budget = Budget(backend.memory_limit, "on the GPU", "--device-memory-limit")
    metrics.watch(
        gauges={
            "device_used_bytes": ("Device memory that arrays hold.", backend.memory.used_bytes),
            "device_taken_bytes": ("Device memory that the server has taken.", backend.memory.taken_bytes),
            "device_in_flight_bytes": ("Device memory set aside for admitted calls.", lambda: budget.in_flight),
            "device_memory_limit_bytes": ("The most device memory that the server takes.", lambda: budget.limit),
            "pinned_bytes": ("Host memory that is pinned for copies.", lambda: backend.pinned_bytes),
        },
        counters={
            "device_copy_in_seconds": ("Time that threads spent on copies to the device.", backend.seconds_in),
            "device_copy_out_seconds": ("Time that threads spent on copies from the device.", backend.seconds_out),
        },
    )
    return Device(backend, budget, backend.pinned_bytes)
