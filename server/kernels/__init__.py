"""The hot loops, behind one interface for every device."""

from .backend import Backend, DeviceArray, Launch, Shared, SoftmaxOptions, Update, Window, arithmetic_type
from .errors import DeviceLost, DeviceUnavailable, DoesNotFit

__all__ = [
    "Backend",
    "DeviceArray",
    "DeviceLost",
    "DeviceUnavailable",
    "DoesNotFit",
    "Launch",
    "Shared",
    "SoftmaxOptions",
    "Update",
    "Window",
    "arithmetic_type",
]
