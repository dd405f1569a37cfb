"""Loads kernels and launches them. Each takes one struct by value, whose fields are all 8 bytes wide."""

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source, cached_binary
from .devices import Gpu

# In the order of `Flat::Format` in formats.cuh, which has NumPy's names for them.
FORMATS = {
    np.dtype(each): number for number, each in enumerate((np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
}
REALS = np.dtype(np.float64), np.dtype(np.float32)

WARP, PACK_BYTES = 32, 16
MOST_THREADS = 1024  # in a block, and at 64 registers each, in a multiprocessor
_USUAL_THREADS = 128  # in a block whose threads need no barrier
_RESERVED_SHARED_BYTES = 1024  # that the system takes for each block


@functools.lru_cache(maxsize=None, typed=True)  # True is not 1 in C++
def instance(template: str, *arguments: object) -> str:
    """A kernel's name in C++, from types, numbers and flags."""
    return f"{template}<{', '.join(str(each).lower() for each in arguments)}>"


def run_lengths(dtypes: Iterable[np.dtype[Any]]) -> list[tuple[np.dtype[Any], int]]:
    """Each type with each answer that `run_length` has for it."""
    return [(dtype, length) for dtype in dtypes for length in (PACK_BYTES // dtype.itemsize, 1)]


def run_length(width: int, first: DeviceArray, *others: DeviceArray | None) -> int:
    """The elements that a thread takes from rows of this width: a pack of `first` if all are aligned, or else 1."""
    length: int = PACK_BYTES // first.itemsize
    return 1 if width % length or any(pointer(each) % PACK_BYTES for each in (first, *others)) else length


def members(work: int, each: int, most: int) -> int:
    """The power of two, up to `most`, that leaves a member of a team at most `each` of the work."""
    return min(most, 1 << (max(1, -(-work // each)) - 1).bit_length())


def pointer(array: DeviceArray | None) -> int:
    """For an array that is contiguous, or left out."""
    return 0 if array is None else int(array.data.ptr)


def flat(array: DeviceArray | None) -> tuple[int, int]:
    """The fields of a `Flat`, for a contiguous float array."""
    return (0, 0) if array is None else (array.data.ptr, FORMATS[array.dtype])


def operand(array: DeviceArray | None) -> tuple[int, ...]:
    """The fields of an `Operand`, for a float array of three axes with any strides."""
    strides = (0, 0, 0) if array is None else [stride // array.itemsize for stride in array.strides]
    return *flat(array), *strides


class Kernels:
    """Every kernel of the sources, compiled and loaded on the current device."""

    def __init__(self, cupy: Any, gpu: Gpu, sources: Iterable[Source]) -> None:
        self.cupy, self.gpu = cupy, gpu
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

    def launch_threads(self, name: str, threads: int, integers: Sequence[int], reals: Sequence[float] = ()) -> None:
        """At least this many threads, which work alone."""
        self.launch_teams(name, threads, 1, integers, reals)

    def launch_teams(
        self,
        name: str,
        teams: int,
        size: int,
        integers: Sequence[int],
        reals: Sequence[float] = (),
        *,
        spacing: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        """At least this many of team.cuh's teams, on the current stream. Their scratch follows `shared_bytes`.

        The kernel's struct has `integers`, which include pointers, and then `reals`.
        """
        threads = _USUAL_THREADS
        if size * spacing > WARP:
            threads = size * spacing
            shared_bytes += 8 * spacing * (threads // WARP)
        if blocks := -(-teams // (threads // size)):
            fields = struct.pack(f"{len(integers)}q{len(reals)}d", *integers, *reals)
            by_value = np.frombuffer(fields, f"V{len(fields)}")  # which is how CuPy takes an array of one element
            self._functions[name]((blocks,), (threads,), (by_value,), shared_mem=shared_bytes)
