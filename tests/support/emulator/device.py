"""The emulated GPU: its memory, streams and errors."""

# ruff: noqa: N802, N815 (the names are CuPy's)

import contextlib
import ctypes
import threading
import weakref

import numpy as np

POISON = 0xFF  # NaN in every float format, and −1 as an integer
GUARD_BYTES = 512  # also the alignment of CuPy's allocations
FACTS = {"name": b"Emulated GPU", "major": 9, "minor": 0, "sharedMemPerMultiprocessor": 228 * 1024}
_MEMORY_BYTES = 80 * 2**30
_ILLEGAL_ADDRESS = 700

lock = threading.RLock()
_current = threading.local()
_live = weakref.WeakSet()
_pinned = weakref.WeakSet()
_fault = None


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}: {_fault}")
        self.status = status


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes ({total:,} of {limit:,} are taken).")


def reset():
    """A fresh device, without the arrays whose guards a planted bug has broken."""
    set_fault(None)
    for each in list(_live):
        if not each.is_intact():
            _live.discard(each)


def set_fault(reason):
    """Like a real fault it shows at the next call, and at every one after it."""
    global _fault
    _fault = reason


def check_health():
    if _fault:
        raise CUDARuntimeError(_ILLEGAL_ADDRESS)


class Guarded:
    """Poisoned bytes between guards, which are poison too: a stray read gives NaN, and a stray write shows."""

    def __init__(self, size):
        self._whole = np.full(size + 3 * GUARD_BYTES, POISON, np.uint8)
        self._start = GUARD_BYTES + -self._whole.ctypes.data % GUARD_BYTES
        self.bytes = self._whole[self._start : self._start + size]
        self.ptr, self.size = self._whole.ctypes.data + self._start, size

    def is_intact(self):
        return self._whole[: self._start].min() == self._whole[self._start + self.size :].min() == POISON

    def holds(self, address, size):
        return self.ptr <= address <= self.ptr + self.size - size


class MemoryPool:
    """It keeps what it has once taken until it is told to free that, but has no blocks to split."""

    def __init__(self):
        self._limit, self._taken, self._live = _MEMORY_BYTES, 0, weakref.WeakSet()

    def set_limit(self, size=None):
        self._limit = size or _MEMORY_BYTES

    def used_bytes(self):
        with lock:
            return sum(each.size for each in self._live)

    def total_bytes(self):
        return self._taken

    def free_all_blocks(self, stream=None):
        with lock:
            self._taken = self.used_bytes()

    def malloc(self, size):
        with lock:
            if size + (used := self.used_bytes()) > self._limit:
                raise OutOfMemoryError(size, used, self._limit)
            _live.add(memory := Guarded(size))
            self._live.add(memory)
            self._taken = max(self._taken, used + size)
            return memory


_default_pool = MemoryPool()


@contextlib.contextmanager
def using_allocator(allocator=None):
    before, _current.allocator = getattr(_current, "allocator", None), allocator
    try:
        yield
    finally:
        _current.allocator = before


def allocate(size):
    return (getattr(_current, "allocator", None) or _default_pool.malloc)(size)


def allocations():
    with lock:
        return list(_live)


class PinnedMemory:
    def __init__(self, size):
        self._memory = Guarded(size)
        self.ptr = self._memory.ptr
        with lock:
            _pinned.add(self._memory)


def PinnedMemoryPointer(mem, offset):
    buffer = (ctypes.c_byte * (mem._memory.size - offset)).from_address(mem.ptr + offset)
    buffer.owner = mem
    return buffer


class Stream:
    """Puts copies off for as long as it may, so that a missing wait shows."""

    def __init__(self, *, non_blocking=False):
        self._copies = []
        self.ptr = self

    def __enter__(self):
        self._before, _current.stream = getattr(_current, "stream", None), self

    def __exit__(self, *args):
        _current.stream = self._before

    def synchronize(self):
        check_health()
        while self._copies:
            ctypes.memmove(*self._copies.pop(0))


def catch_up():
    """Before work on the current stream."""
    if stream := getattr(_current, "stream", None):
        stream.synchronize()


class Runtime:
    CUDARuntimeError = CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToHost = 1, 2
    CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF = 0, 1, 14

    def getDeviceCount(self):
        return 1

    def getDeviceProperties(self, device):
        return FACTS

    def setDevice(self, device):
        assert device < self.getDeviceCount()

    def deviceSynchronize(self):
        check_health()

    def memGetInfo(self):
        return _MEMORY_BYTES - sum(each.size for each in allocations()), _MEMORY_BYTES

    def memcpyAsync(self, dst, src, size, kind, stream):
        check_health()
        on_device, on_host = (dst, src) if kind == self.memcpyHostToDevice else (src, dst)
        with lock:
            assert any(each.holds(on_device, size) for each in _live), "a copy leaves its device array"
            assert any(each.holds(on_host, size) for each in _pinned), "a copy leaves the pinned memory"
        stream._copies.append((dst, src, size))
