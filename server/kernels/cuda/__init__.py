"""The CUDA back end: CuPy arrays, and kernels in `.cu` files. Making one compiles the kernels or loads them."""

import functools
import math
import queue
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lossd.server.kernels.backend import BagLoops, DeviceArray, Launch, SoftmaxOptions, Update, Window, arithmetic_type
from lossd.server.kernels.errors import DeviceLost, DeviceUnavailable, DoesNotFit

from . import depthwise, dots, gather, optimize, products, rectify, selection, softmax, sums, tiled_softmax
from .devices import INSTALL, find_gpu
from .launching import Kernels
from .memory import DeviceMemory
from .staging import Lane, Transfer

# Warm-up, the compile check and the emulator all find the kernels here.
SOURCES = tuple(
    module.SOURCE for module in (softmax, rectify, gather, depthwise, tiled_softmax, dots, selection, optimize, sums)
)

# One thread copies to pinned memory at about a sixth of the bus's rate, and the bus runs both ways at once.
_MOST_WORKERS = 12
_SHARE_OF_FREE_MEMORY = 0.9


class CudaBackend:
    """`on_lost` is called, on any thread, when the device has failed for good."""

    # Python spends a few tenths of a millisecond on a slice, which must stay near its time on the bus.
    slice_bytes = 8 * 1024**2
    fewest_channels_last = math.inf
    bag_loops: BagLoops | None = None
    units = 1  # its threads only overlap copies with kernels
    inline_bytes = helped_bytes = 0  # the event loop never waits for the device, not even for an empty stage
    # Products over this many rows and 16,384 classes are bound by the tensor cores, and not by their float32
    # results. More rows would leave too few slices for their copies to overlap the products of others.
    tile_elements, tile_rows = 32 * 1024**2, 2048
    slice_flops = 2**42  # two products of those rows with a head of 131,072×4096

    def __init__(
        self,
        cupy: Any,
        number: int,
        *,
        threads: int,
        most_pinned_bytes: int,
        memory_limit: int | None = None,
        on_lost: Callable[[DeviceLost], None] = lambda error: None,
    ) -> None:
        from lossd.server.kernels.cpu.slots import assign_slots  # ids stay on the host

        self.xp: ModuleType = cupy
        self.assign_slots: Callable[..., int] = assign_slots
        self.gpu = gpu = find_gpu(cupy, number)
        self.name = f"cuda:{number} ({gpu.model})"
        self.workers = min(threads, _MOST_WORKERS)
        lane_bytes = min(2 * self.slice_bytes, most_pinned_bytes // self.workers)
        self.pinned_bytes = self.workers * lane_bytes
        self._on_lost, self._runtime = on_lost, cupy.cuda.runtime
        self._cuda_errors = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        try:
            self._runtime.setDevice(number)
            self._kernels = Kernels(cupy, gpu, SOURCES)
            self._lanes = [Lane(cupy, lane_bytes) for _ in range(self.workers)]
            self.memory_limit: int = memory_limit or int(_SHARE_OF_FREE_MEMORY * self._runtime.memGetInfo()[0])
            self.memory = DeviceMemory(cupy, number, self.memory_limit)
            self.resident_zeros: Callable[..., DeviceArray] = self.memory.resident_zeros
            with self.memory.in_use():
                cupy.cumsum(cupy.arange(2))  # CuPy's own kernels need CUDA's headers, which ours do not
            cupy.cuda.get_cublas_handle()  # which loads the library
            self._runtime.deviceSynchronize()
        except (*self._cuda_errors, MemoryError) as error:
            raise DeviceUnavailable(f"{self.name} does not start ({error}). Check it with nvidia-smi.") from error
        except Exception as error:
            raise DeviceUnavailable(
                f"kernels do not compile or load for {self.name} ({error}). Run {INSTALL}."
            ) from error
        # The lane that was used last has its memory ready, in the pool and in the caches.
        self._idle: queue.LifoQueue[Lane] = queue.LifoQueue()
        for lane in self._lanes:
            self._idle.put(lane)

    def run(self, launches: Sequence[Launch]) -> None:
        """Arrays that are on the device already are used as they are, and cannot be joined."""
        lane = self._idle.get()
        try:
            self._runtime.setDevice(self.gpu.number)
            with lane.stream, self.memory.in_use():
                self._run(lane, launches)
        except Exception as error:
            self._check_health(lane)
            if isinstance(error, MemoryError):  # the pool's, or Thrust's
                raise DoesNotFit(f"the GPU is out of memory: {error} Send less at a time, or try later.") from None
            raise
        finally:
            self._idle.put(lane)

    def row_softmax(self, options: SoftmaxOptions, **arrays: Any) -> None:
        softmax.row_softmax(self._kernels, options, **arrays)

    def rectify(self, threshold: float, **arrays: Any) -> None:
        rectify.rectify(self._kernels, threshold, **arrays)

    def gather_reduce(self, **arguments: Any) -> None:
        gather.gather_reduce(self._kernels, **arguments)

    def depthwise(self, window: Window, computes: str, **arrays: Any) -> None:
        depthwise.depthwise(self._kernels, window, computes, **arrays)

    def factor_type(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Not float16, in which most terms of a softmax would vanish."""
        return dtype if dtype == ml_dtypes.bfloat16 else arithmetic_type(dtype)

    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray, *, add: bool = False) -> None:
        products.matmul(self.xp, a, b, out, add)

    def batched_matmul(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return self.xp.matmul(a, b)

    def softmax_terms(self, first: int, **arrays: Any) -> None:
        tiled_softmax.softmax_terms(self._kernels, first, **arrays)

    def softmax_gradient(self, first: int, **arrays: Any) -> None:
        tiled_softmax.softmax_gradient(self._kernels, first, **arrays)

    def gather_dot(self, **arrays: Any) -> None:
        dots.gather_dot(self._kernels, **arrays)

    def keep_largest(self, first: int, k: int, **arguments: Any) -> None:
        selection.keep_largest(self._kernels, first, k, **arguments)

    def optimize(self, update: Update, **arrays: Any) -> None:
        optimize.optimize(self._kernels, update, **arrays)

    def squared_norm(self, **arrays: Any) -> None:
        optimize.squared_norm(self._kernels, **arrays)

    def seconds_in(self) -> float:
        return sum(lane.seconds_in for lane in self._lanes)

    def seconds_out(self) -> float:
        return sum(lane.seconds_out for lane in self._lanes)

    def _run(self, lane: Lane, launches: Sequence[Launch]) -> None:
        head, upload = launches[0], functools.partial(self._upload, lane)
        arrays = {name: each.on_device(upload) for name, each in head.shared.items()}
        reads: list[Transfer] = []
        writes: list[Transfer] = []
        for name in head.reads:
            arrays[name] = self._place([each.reads[name] for each in launches], reads)
        for name in head.writes:
            arrays[name] = self._place([each.writes[name] for each in launches], writes)
        lane.copy_in(reads)
        head.kernel(self, head.options, **arrays)
        lane.stream.synchronize()
        lane.copy_out(writes)

    def _place(self, parts: Sequence[NDArray[Any]], transfers: list[Transfer]) -> DeviceArray:
        """The device array that stands for the parts, joined. If it needs a copy, that is added to the list."""
        first = parts[0]
        if len(parts) == 1 and isinstance(first, self.xp.ndarray):
            return first
        shape = first.shape if len(parts) == 1 else (sum(map(len, parts)), *first.shape[1:])
        array = self.xp.empty(shape, first.dtype)
        transfers.append((array, parts))
        return array

    def _upload(self, lane: Lane, host: NDArray[Any]) -> DeviceArray:
        transfers: list[Transfer] = []
        array = self._place([host], transfers)
        lane.copy_in(transfers)  # which has ended before any other stream reads the array
        return array

    def _check_health(self, lane: Lane) -> None:
        """Wait for what a failed run has started. After a fatal error CUDA fails every call, this one too."""
        try:
            lane.stream.synchronize()
        except self._cuda_errors as error:
            lost = DeviceLost(f"{self.name} has failed ({error})")
            self._on_lost(lost)
            raise lost from None
