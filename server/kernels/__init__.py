"""The hot loops, behind one interface for every device."""

from .backend import (
    CHANNELS_LAST,
    Backend,
    DeviceArray,
    Launch,
    Shared,
    SoftmaxOptions,
    Update,
    Window,
    arithmetic_type,
)
from .errors import DeviceLost, DeviceUnavailable, DoesNotFit

__all__ = [
    "CHANNELS_LAST",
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
