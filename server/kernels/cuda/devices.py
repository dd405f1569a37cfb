"""Finds CuPy and a GPU that the kernels can run on, or says what is missing."""

import contextlib
import importlib
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from lossd.server.kernels.cache import cache_folder, warn_uncached
from lossd.server.kernels.errors import DeviceUnavailable

_OLDEST_ARCHITECTURE = 80  # the first that rounds to bfloat16
_INSUFFICIENT_DRIVER = 35  # the runtime's status, also when there is no driver at all
_LARGE_KERNEL_BYTES = 1024**2

INSTALL = "pip install '.[cuda13]' in lossd's checkout, or '.[cuda12]' if nvidia-smi shows CUDA version 12"


class Gpu(NamedTuple):
    number: int
    model: str
    architecture: str  # the compute capability without its dot
    shared_bytes: int  # of each multiprocessor


def import_cupy(*, owns_process: bool = True) -> Any:
    """CuPy fails without a cache that it can write, unless it is told to keep its kernels in memory.

    Only the environment can tell it, so in somebody else's process its cache is left to them.
    """
    folder = cache_folder("cupy", variable="CUPY_CACHE_DIR")
    if unwritable := owns_process and _write_error(folder):
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR="/")  # which must exist, though it is not used
    elif owns_process:
        os.environ.update(CUPY_CACHE_DIR=str(folder))
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceUnavailable(f"CuPy cannot be imported ({str(error).strip()}). Run {INSTALL}.") from None
    except OSError as error:
        raise DeviceUnavailable(f"CuPy cannot be imported ({error}).") from None
    if unwritable:
        warn_uncached(folder, unwritable)
    return cupy


def _write_error(folder: Path) -> OSError | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LARGE_KERNEL_BYTES))
    except OSError as error:
        return error
    return None


def first_gpu(cupy: Any, default: int) -> int:
    """The first from `default` on that is new enough and starts. If none does, that one, whose start tells why."""
    runtime = cupy.cuda.runtime
    for number in itertools.chain(range(default, count_gpus(cupy)), range(default)):
        with contextlib.suppress(DeviceUnavailable, runtime.CUDARuntimeError):
            find_gpu(cupy, number)
            runtime.setDevice(number)
            runtime.deviceSynchronize()  # which fails if it is broken, full, or another process's alone
            return number
    return default


def count_gpus(cupy: Any) -> int:
    runtime = cupy.cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            cause = "the NVIDIA driver is missing, or too old for this CuPy"
            mend = "Install or update it, or in a container pass the GPU in (docker run --gpus all)"
        else:
            cause, mend = "the driver offers no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise DeviceUnavailable(f"{cause} ({error}). {mend}.") from None


def find_gpu(cupy: Any, number: int) -> Gpu:
    runtime = cupy.cuda.runtime
    if number >= (count := count_gpus(cupy)):
        choices = ", ".join(f"cuda:{each}" for each in range(count))
        raise DeviceUnavailable(f"there is no GPU {number}. Choose from {choices}, or check CUDA_VISIBLE_DEVICES.")
    facts = runtime.getDeviceProperties(number)
    major, minor = facts["major"], facts["minor"]
    gpu = Gpu(number, facts["name"].decode(), f"{major}{minor}", facts["sharedMemPerMultiprocessor"])
    if int(gpu.architecture) < _OLDEST_ARCHITECTURE:
        raise DeviceUnavailable(
            f"{gpu.model} has compute capability {major}.{minor}, but the kernels need 8.0. Choose a newer GPU."
        )
    return gpu
