"""The server: RPC handlers, admission, the scheduler, ops and kernels."""

from .catalogue import describe_ops
from .lifecycle import Addresses, running
from .listeners import StartupError
from .settings import Settings

__all__ = ["Addresses", "Settings", "StartupError", "describe_ops", "running"]
