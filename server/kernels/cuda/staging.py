"""Moves host arrays of any size and strides to the device and back, through a fixed pinned buffer."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lossd.server.kernels.backend import DeviceArray

_ALIGNMENT = 256

# A contiguous device array, and the host arrays that make it up when joined on their first axis.
type Transfer = tuple[DeviceArray, Sequence[NDArray[Any]]]
type _Pair = tuple[NDArray[Any], NDArray[Any]]  # a piece in the buffer, and in the caller's memory
type _Span = tuple[int, int, int]  # an address on the device, one in the buffer, and a size


def _pieces(arrays: Iterable[NDArray[Any]], most_bytes: int) -> Iterator[NDArray[Any]]:
    """Views that cover the arrays in order."""
    for array in arrays:
        if array.nbytes <= most_bytes:
            # NumPy copies its own types faster than bfloat16, and without the GIL.
            yield array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array
        elif rows := most_bytes // (array.nbytes // len(array)):
            yield from _pieces((array[at : at + rows] for at in range(0, len(array), rows)), most_bytes)
        else:
            yield from _pieces(array, most_bytes)


class Lane:
    """A stream and its pinned buffer, for one thread at a time. Copies have ended when its methods return.

    Lanes overlap one another's work. Within one there is little to gain, as the host's copies take most of
    its time.
    """

    def __init__(self, cupy: Any, pinned_bytes: int) -> None:
        self._runtime = cupy.cuda.runtime
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # Not from CuPy's pool, which rounds sizes up to a power of two.
        memory = cupy.cuda.PinnedMemory(pinned_bytes // _ALIGNMENT * _ALIGNMENT)
        self._buffer, self._address = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8), memory.ptr
        self.seconds_in = self.seconds_out = 0.0

    def copy_in(self, transfers: Iterable[Transfer]) -> None:
        started, runtime = time.perf_counter(), self._runtime
        for pairs, spans in self._fillings(transfers):
            for pinned, host in pairs:
                pinned[...] = host
            for on_device, in_buffer, size in spans:
                runtime.memcpyAsync(on_device, in_buffer, size, runtime.memcpyHostToDevice, self.stream.ptr)
            self.stream.synchronize()
        self.seconds_in += time.perf_counter() - started

    def copy_out(self, transfers: Iterable[Transfer]) -> None:
        started, runtime = time.perf_counter(), self._runtime
        for pairs, spans in self._fillings(transfers):
            for on_device, in_buffer, size in spans:
                runtime.memcpyAsync(in_buffer, on_device, size, runtime.memcpyDeviceToHost, self.stream.ptr)
            self.stream.synchronize()
            for pinned, host in pairs:
                host[...] = pinned
        self.seconds_out += time.perf_counter() - started

    def _fillings(self, transfers: Iterable[Transfer]) -> Iterator[tuple[list[_Pair], list[_Span]]]:
        """What goes where, for each time that the buffer is filled. A slice usually needs one."""
        pairs: list[_Pair] = []
        spans: list[_Span] = []
        used, capacity = 0, len(self._buffer)
        for array, parts in transfers:
            on_device = array.data.ptr
            start = used = -(-used // _ALIGNMENT) * _ALIGNMENT
            for piece in _pieces(parts, capacity):
                if used + piece.nbytes > capacity:
                    yield pairs, spans + self._span(on_device, start, used)
                    on_device += used - start
                    pairs, spans, start, used = [], [], 0, 0
                pairs.append((np.ndarray(piece.shape, piece.dtype, self._buffer, used), piece))
                used += piece.nbytes
            spans += self._span(on_device, start, used)
        if spans:
            yield pairs, spans

    def _span(self, on_device: int, start: int, end: int) -> list[_Span]:
        return [(on_device, self._address + start, end - start)] if end > start else []
