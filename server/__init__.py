"""The server: RPC handlers, admission, the scheduler, ops and kernels."""

from .app.lifecycle import Addresses, running
from .app.settings import Settings
from .engine.catalogue import describe_ops
from .telemetry.failures import StartupError

__all__ = ["Addresses", "Settings", "StartupError", "describe_ops", "running"]
