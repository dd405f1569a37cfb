"""Linux's files in memory, through the C library.

conda's Pythons are built for a glibc without them, and so lack `os.memfd_create` and these constants.
"""

import ctypes
import fcntl
import os

_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4

IS_AVAILABLE = _create is not None


def create_sealed(size: int) -> int:
    """The descriptor of a file that keeps its size. A client that could shrink it could kill the server with SIGBUS."""
    assert _create
    descriptor: int = _create(b"lossd", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
