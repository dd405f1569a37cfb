"""The back end's device memory: a pool of its own, which gives idle blocks back to the system."""

import contextlib
import threading
import time
import weakref
from typing import Any

import numpy as np

from lossd.server.kernels.backend import DeviceArray

_IDLE_SECONDS = 2.0


class DeviceMemory:
    """CuPy's default pool is left to the program that lossd may be a part of."""

    def __init__(self, cupy: Any, number: int, limit: int) -> None:
        self._cupy, self._number, self._last_use = cupy, number, 0.0
        self._pool = cupy.cuda.MemoryPool()
        self._pool.set_limit(size=limit)
        self._lock, self._resident_stream = threading.Lock(), cupy.cuda.Stream(non_blocking=True)
        threading.Thread(target=_trim_when_idle, args=[weakref.ref(self)], name="lossd-trim", daemon=True).start()

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """This thread's arrays come from the pool meanwhile."""
        self._last_use = time.monotonic()
        return self._cupy.cuda.using_allocator(self._pool.malloc)  # type: ignore[no-any-return]

    def resident_zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """An array that is a whole allocation. As a part of an idle block it would keep all of that for good.

        The pool keeps each stream's blocks apart, so on a stream without any it has to allocate.
        """
        with self._lock, self._resident_stream:
            self._pool.free_all_blocks(self._resident_stream)
            array = self._cupy.empty(shape, dtype)
        array[...] = 0
        return array

    def used_bytes(self) -> int:
        """That arrays hold."""
        return int(self._on_this_thread().used_bytes())

    def taken_bytes(self) -> int:
        """From the system."""
        return int(self._on_this_thread().total_bytes())

    def trim_if_idle(self) -> None:
        """Freeing waits for the device, and allocating again is slow, so a busy server does neither."""
        if time.monotonic() - self._last_use >= _IDLE_SECONDS:
            self._on_this_thread().free_all_blocks()

    def _on_this_thread(self) -> Any:
        """The pool answers for the current device, of which each thread has its own."""
        self._cupy.cuda.runtime.setDevice(self._number)
        return self._pool


def _trim_when_idle(reference: "weakref.ref[DeviceMemory]") -> None:
    with contextlib.suppress(RuntimeError):  # a lost device, which the next call reports
        while memory := reference():
            memory.trim_if_idle()
            del memory
            time.sleep(_IDLE_SECONDS / 2)
