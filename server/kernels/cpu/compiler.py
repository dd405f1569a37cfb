"""Compiles the functions that Python calls, or loads them from the cache.

Numba's `cache=True` fails on a full disk and does not read a folder that it cannot write. It then turns to
`__pycache__`, where a kernel outlives changes to the functions that it calls.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from numba import njit
from numba.core import caching

from lossd.server.kernels.cache import cache_folder, warn_uncached

_FOLDER = cache_folder(variable="NUMBA_CACHE_DIR")
# Each version of the source has its own subfolder, since Numba notices changes only in a kernel's own file.
_SOURCES = *sorted(Path(__file__).parent.rglob("*.py")), Path(__file__).parents[1] / "backend.py"
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_FILE_ERRORS = OSError, EOFError, pickle.UnpicklingError


class _Locator(caching.UserProvidedCacheLocator):
    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(_FOLDER / _VERSION / self.get_suitable_cache_subpath(self._py_file))


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    _impl_class = _CacheImpl

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except _FILE_ERRORS:
            with contextlib.suppress(OSError):
                self.flush()  # which replaces a damaged index
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except _FILE_ERRORS as error:
            warn_uncached(_FOLDER, error)


def kernel(signatures: Iterable[Any]) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that compiles a function for these signatures alone. It then runs without the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(nogil=True, error_model="numpy")(function)
        dispatcher._cache = _Cache(function)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return decorate
