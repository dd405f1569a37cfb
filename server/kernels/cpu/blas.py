"""Keeps BLAS to one thread while our matrix products run, since each worker has a core to itself."""

import functools
import os
import threading
from typing import Any

_SET_ON_IMPORT = "KMP_DUPLICATE_LIB_OK"  # by threadpoolctl


class OneThread:
    """A context that many threads may be in. The last to leave restores the counts that the first found."""

    def __init__(self, libraries: list[Any]) -> None:
        self._libraries, self._lock, self._inside = libraries, threading.Lock(), 0
        self._counts: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._counts = [(library, library.get_num_threads()) for library in self._libraries]
            self._inside += 1
            for library in self._libraries:
                _set_threads(library, 1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            for library, count in self._counts:
                if not self._inside or _counts_by_thread(library):
                    _set_threads(library, count)


def _counts_by_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def _set_threads(library: Any, count: int) -> None:
    # In threadpoolctl 3.8, OpenBLAS's `set_num_threads` obeys the first thread that calls it and then no other.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@functools.cache
def one_thread() -> OneThread:
    """All back ends share one, as they share the libraries."""
    was_set = _SET_ON_IMPORT in os.environ
    from threadpoolctl import ThreadpoolController

    if not was_set:
        os.environ.pop(_SET_ON_IMPORT, None)
    return OneThread(ThreadpoolController().select(user_api="blas").lib_controllers)
