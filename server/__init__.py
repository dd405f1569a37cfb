"""The server: RPC handlers, admission, the scheduler, ops and kernels."""

from .catalogue import describe_ops
from .failures import StartupError
from .lifecycle import Addresses, running
from .settings import Settings

__all__ = ["Addresses", "Settings", "StartupError", "describe_ops", "running"]
