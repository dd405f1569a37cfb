"""Finds a large array's pages in the background, so that scattered writes need not wait for them to be cleared."""

import ctypes
import mmap
import threading
import weakref

from lossd.protos.tensors import Array

from .pages import mapping_of

_PART_BYTES = 8 * 1024**2  # whole huge pages
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25  # from Linux 5.14 and 6.1 on. Neither changes what memory holds.

_madvise = ctypes.CDLL(None).madvise  # which, unlike Python's, runs without the GIL
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate_soon(array: Array) -> None:
    """For `mapped_zeros`. Until a thread has given a part its huge pages, a write there takes a small one."""
    if (memory := mapping_of(array)) and len(memory) > _PART_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(memory, 0, len(memory), mmap.MADV_NOHUGEPAGE)
        threading.Thread(target=_populate, args=[weakref.ref(memory)], name="lossd-pages", daemon=True).start()


def _populate(mapping: weakref.ref[mmap.mmap]) -> None:
    """It ends early if the array is freed."""
    start = 0
    while (memory := mapping()) is not None and start < len(memory):
        _advise(memory, start, _PART_BYTES, mmap.MADV_HUGEPAGE, _MADV_COLLAPSE, _MADV_POPULATE_WRITE)
        start, memory = start + _PART_BYTES, None


def _advise(memory: mmap.mmap, start: int, nbytes: int, *advice: int) -> None:
    """Advice that the system lacks or refuses only costs time later."""
    first = ctypes.c_char.from_buffer(memory)  # which keeps the mapping where it is
    for each in advice:
        _madvise(ctypes.addressof(first) + start, max(0, min(nbytes, len(memory) - start)), each)
