"""A region in the client's address space, and what a fork does to it.

A result must act as any array does: after a fork, each process has its own. So a fork maps the regions that hold
results again at the same address, copy-on-write. That copies nothing, and nobody writes to their files again.
The regions of calls in flight stay shared with the server, and the child lets go of them and of the idle ones.
"""

import ctypes
import mmap
import os
import threading
import weakref

from lossd.client._concurrency.forks import Hook, at_fork
from lossd.protos.pool import Block
from lossd.protos.tensors import Array

_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_mmap.restype = ctypes.c_void_p

_lock = threading.RLock()
_shared: weakref.WeakSet["Region"] = weakref.WeakSet()
_forking: set[int] = set()  # the threads that are in a fork


class Region(Block):
    """Memory that the server has mapped too. It owns `descriptor`, even if it cannot be made."""

    def __init__(self, id: int, descriptor: int) -> None:
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        # Python cannot choose a mapping's address, so it reserves the range, and the file is mapped over that.
        super().__init__(mmap.mmap(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE))
        self.id, self._descriptor = id, descriptor
        self._allocated = 0
        self._result: weakref.ref[Array] | None = None
        self._remap(mmap.MAP_SHARED, descriptor)
        with _lock:
            _shared.add(self)

    def allocate(self, nbytes: int) -> None:
        """Linux charges a page to the cgroup that allocates it, and a result's must not count against the server's."""
        if nbytes > self._allocated:
            os.posix_fallocate(self._descriptor, 0, nbytes)
            self._allocated = nbytes

    def hold_result(self, lent: Array) -> None:
        """The server has done with this region, which is the caller's for as long as `lent` lives."""
        with _lock:
            self._result = weakref.ref(lent)
            if _forking:
                self.unshare_result()

    def unshare_result(self) -> None:
        lent = self._result and self._result()  # held, so that the pool cannot lend the region meanwhile
        if lent is not None and self in _shared:
            self.reusable = False
            self._unshare(mmap.MAP_PRIVATE, self._descriptor)

    def abandon(self) -> None:
        """Let go of the file, unless it holds a result that could not be unshared."""
        if self._result is None or self._result() is None:
            self._unshare(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def _unshare(self, flags: int, descriptor: int) -> None:
        self._remap(flags, descriptor)
        _shared.discard(self)
        self._close()

    def _remap(self, flags: int, descriptor: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        if (
            _mmap(address, len(self.memory), mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, descriptor, 0)
            != address
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _before_fork() -> None:
    """Results may still arrive until the fork itself, as while it waits for calls: `hold_result` sees to those."""
    with _lock:
        _forking.add(threading.get_ident())
        for region in list(_shared):
            region.unshare_result()


def _in_parent() -> None:
    _forking.discard(threading.get_ident())


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _forking.clear()
    for region in list(_shared):
        region.abandon()


at_fork(Hook.REGIONS, before=_before_fork, in_parent=_in_parent, in_child=_in_child)
