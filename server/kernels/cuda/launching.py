"""Loads kernels and launches them. Each takes one struct by value, whose fields are all 8 bytes wide."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..backend import DeviceArray
from .compiler import Source, cached_binary
from .devices import Gpu

# The types' names in formats.cuh, in the order of its `Operand::Format`.
FORMATS = {np.dtype(each): np.dtype(each).name for each in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)}
_FORMAT_NUMBERS = {dtype: number for number, dtype in enumerate(FORMATS)}

_RESERVED_SHARED_BYTES = 1024  # that the system takes for each block


def pointer(array: DeviceArray | None) -> int:
    """For an array that is contiguous, or left out."""
    return 0 if array is None else int(array.data.ptr)


def operand(array: DeviceArray | None) -> tuple[int, ...]:
    """The fields of an `Operand`, for a float array of three axes with any strides."""
    if array is None:
        return 0, 0, 0, 0, 0
    return array.data.ptr, _FORMAT_NUMBERS[array.dtype], *[stride // array.itemsize for stride in array.strides]


class Kernels:
    """Every kernel of the sources, compiled and loaded on the current device."""

    def __init__(self, cupy: Any, gpu: Gpu, sources: Iterable[Source]) -> None:
        self.gpu = gpu
        self._functions = {}
        driver = cupy.cuda.driver
        for source in sources:
            binary, module = cached_binary(cupy.cuda.nvrtc, source, gpu.architecture), cupy.cuda.Module()
            module.load(binary.code)
            for name, symbol in binary.symbols.items():
                self._functions[name] = function = module.get_function(symbol)
                # Without this a launch may ask for 48 KiB at most.
                static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.ptr)
                most = gpu.shared_bytes - _RESERVED_SHARED_BYTES - static
                driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        integers: Sequence[int],
        reals: Sequence[float] = (),
        shared_bytes: int = 0,
    ) -> None:
        """On the current stream. The kernel's struct has `integers`, which include pointers, and then `reals`."""
        if blocks:
            fields = struct.pack(f"{len(integers)}q{len(reals)}d", *integers, *reals)
            by_value = np.frombuffer(fields, f"V{len(fields)}")  # which is how CuPy takes an array of one element
            self._functions[name]((blocks,), (threads,), (by_value,), shared_mem=shared_bytes)
