"""Counts the pages of pooled buffers and shared regions that are in the server's memory, and evicts idle ones."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lossd.protos.pool import Block
from lossd.protos.tensors import Array

_GRANULE = 64 * 1024  # whole pages on every system, and what Linux maps around a fault in a region
_LEAST_FOR_HUGE_PAGES = 4 * 1024**2  # as in NumPy


def mapped_block(size: int) -> Block:
    """A buffer outside the heap, so that its pages can go back to the system."""
    try:
        return Block(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError(error.strerror) from None


def mapped_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array whose pages go back to the system when it is freed, which malloc does not promise."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < _GRANULE:
        return np.zeros(shape, dtype)
    memory = mapped_block(nbytes).memory
    _limit_huge_pages(memory, nbytes)
    return np.frombuffer(memory, dtype).reshape(shape)


def remap(arrays: list[Any], place: int, shape: tuple[int, ...]) -> None:
    """Give one of some `mapped_zeros` another size, with zeros after its old bytes, and without holding those twice.

    Linux moves no byte for that, unless something beside the list refers to the array.
    """
    dtype, before, memory = arrays[place].dtype, arrays[place].nbytes, mapping_of(arrays[place])
    old = np.empty(0, np.uint8) if memory else arrays[place].reshape(-1).view(np.uint8)
    arrays[place], nbytes = None, math.prod(shape) * dtype.itemsize
    if memory and nbytes >= _GRANULE:
        with contextlib.suppress(BufferError, SystemError, OSError):
            memory.resize(nbytes)
            _limit_huge_pages(memory, nbytes)
            np.frombuffer(memory, np.uint8)[before : before + mmap.PAGESIZE] = 0  # where dropped rows may have been
            arrays[place] = np.frombuffer(memory, dtype).reshape(shape)
            return
    arrays[place] = mapped_zeros(shape, dtype)
    old, new = np.frombuffer(memory, np.uint8) if memory else old, arrays[place].reshape(-1).view(np.uint8)
    for start in range(0, kept := min(before, nbytes), _LEAST_FOR_HUGE_PAGES):
        end = min(start + _LEAST_FOR_HUGE_PAGES, kept)
        new[start:end] = old[start:end]
        if memory:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)


def mapping_of(array: Array) -> mmap.mmap | None:
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base if isinstance(base, mmap.mmap) else None


@dataclass(eq=False, slots=True)
class _Buffer:
    """Tensors lie at its start, so the pages in memory are those of its first `touched` bytes."""

    memory: weakref.ref[mmap.mmap]
    touched: int = 0
    loans: list[int] = field(default_factory=list)  # the size of each tensor in it; a region may be in several calls

    @property
    def idle(self) -> int:
        return max(self.touched - max(self.loans, default=0), 0)


class PageCache:
    """Pages stay mapped after a call, since fresh ones cost several times a copy. For use on the event loop only.

    Evicting a region's pages only unmaps them here: its client keeps them, with their contents.
    """

    def __init__(self) -> None:
        self._idle_bytes = 0
        self._buffers: weakref.WeakKeyDictionary[mmap.mmap, _Buffer] = weakref.WeakKeyDictionary()
        self._with_idle_pages: dict[_Buffer, None] = {}  # least recently used first
        # The garbage collector appends to these, from any thread.
        self._returned: deque[tuple[_Buffer, int]] = deque()
        self._unmapped: deque[_Buffer] = deque()

    def track(self, memory: mmap.mmap, array: Array) -> None:
        """Count the start of `memory` as lent until `array` is gone, which all views of it must keep alive."""
        self._collect()
        if (buffer := self._buffers.get(memory)) is None:
            buffer = self._buffers[memory] = _Buffer(weakref.ref(memory))
            weakref.finalize(memory, self._unmapped.append, buffer).atexit = False
        nbytes = array.nbytes + -array.nbytes % _GRANULE
        weakref.finalize(array, self._returned.append, (buffer, nbytes)).atexit = False
        if nbytes > buffer.touched:
            _limit_huge_pages(memory, nbytes)
        self._update(buffer, max(buffer.touched, nbytes), [*buffer.loans, nbytes])

    def shrink_to(self, nbytes: int) -> None:
        """Evict idle pages until at most so many bytes of them are left."""
        self._collect()
        while (excess := self._idle_bytes - max(nbytes, 0)) > 0:
            buffer = next(iter(self._with_idle_pages))
            kept = buffer.touched - min(buffer.idle, excess)
            kept -= kept % _GRANULE
            if (memory := buffer.memory()) is not None:
                _limit_huge_pages(memory, kept)
                memory.madvise(mmap.MADV_DONTNEED, kept)
            self._update(buffer, kept, buffer.loans)

    def _collect(self) -> None:
        """Take note of the tensors and buffers that have gone."""
        while self._returned:
            buffer, nbytes = self._returned.popleft()
            loans = buffer.loans.copy()
            loans.remove(nbytes)
            self._update(buffer, buffer.touched, loans)
        while self._unmapped:
            buffer = self._unmapped.popleft()
            self._update(buffer, 0, buffer.loans)

    def _update(self, buffer: _Buffer, touched: int, loans: list[int]) -> None:
        self._idle_bytes -= buffer.idle
        buffer.touched, buffer.loans = touched, loans
        self._idle_bytes += buffer.idle
        self._with_idle_pages.pop(buffer, None)
        if buffer.idle:
            self._with_idle_pages[buffer] = None


def _limit_huge_pages(memory: mmap.mmap, end: int) -> None:
    """Ask for huge pages up to `end`. One that reached beyond it would take memory that is not counted."""
    if len(memory) >= _LEAST_FOR_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE, 0, end)
            if end < len(memory):
                memory.madvise(mmap.MADV_NOHUGEPAGE, end)
