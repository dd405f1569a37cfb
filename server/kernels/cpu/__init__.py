"""The CPU back end: NumPy arrays and Numba loops. Making one compiles the kernels or loads them."""

from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from lossd.server.kernels.backend import BagLoops, DeviceArray, Launch, arithmetic_type

from . import blas


class CpuBackend:
    name = "cpu"
    xp: ModuleType = np
    slice_bytes = 2 * 1024**2
    fewest_channels_last = 16.0  # a vector
    slice_flops = 2**32
    tile_elements, tile_rows = 256 * 1024, 256
    factor_type = staticmethod(arithmetic_type)

    def __init__(
        self, workers: int, *, serves_others: bool = True, resident_zeros: Callable[..., DeviceArray] = np.zeros
    ) -> None:
        """Unless its thread `serves_others` meanwhile, a caller gains nothing by handing a single slice on."""
        self.inline_bytes = self.slice_bytes // 2 if serves_others else self.slice_bytes
        self.helped_bytes = 0 if serves_others else 32 * self.slice_bytes
        self.workers = self.units = workers
        self.resident_zeros = resident_zeros
        self._one_thread = blas.one_thread()
        from . import bags, depthwise, dots, gather, optimize, rectify, selection, slots, softmax, tiled_softmax

        self.row_softmax: Callable[..., None] = softmax.row_softmax
        self.rectify: Callable[..., None] = rectify.rectify
        self.gather_reduce: Callable[..., None] = gather.gather_reduce
        self.bag_loops: BagLoops | None = bags
        self.assign_slots: Callable[..., int] = slots.assign_slots
        self.depthwise: Callable[..., None] = depthwise.depthwise
        self.softmax_terms: Callable[..., None] = tiled_softmax.softmax_terms
        self.softmax_gradient: Callable[..., None] = tiled_softmax.softmax_gradient
        self.gather_dot: Callable[..., None] = dots.gather_dot
        self.keep_largest: Callable[..., None] = selection.keep_largest
        self.optimize: Callable[..., None] = optimize.optimize
        self.squared_norm: Callable[..., None] = optimize.squared_norm

    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray, *, add: bool = False) -> None:
        with self._one_thread:
            if add:
                out += a @ b
            else:
                np.matmul(a, b, out)

    def batched_matmul(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        with self._one_thread:
            return a @ b

    def run(self, launches: Sequence[Launch]) -> None:
        head = launches[0]
        shared = {name: each.on_device(np.asarray) for name, each in head.shared.items()}
        if len(launches) == 1:
            head.kernel(self, head.options, **head.reads, **head.writes, **shared)
            return
        reads = {name: np.concatenate([each.reads[name] for each in launches]) for name in head.reads}
        writes = {
            name: np.empty((sum([len(each.writes[name]) for each in launches]), *part.shape[1:]), part.dtype)
            for name, part in head.writes.items()
        }
        head.kernel(self, head.options, **reads, **writes, **shared)
        for name, joined in writes.items():
            end = 0
            for each in launches:
                part = each.writes[name]
                start, end = end, end + len(part)
                part[...] = joined[start:end]
