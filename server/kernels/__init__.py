"""The hot loops, behind one interface for every device."""

from .backend import (
    CHANNELS_LAST,
    Backend,
    BagLoops,
    DeviceArray,
    Feature,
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
    "BagLoops",
    "DeviceArray",
    "DeviceLost",
    "DeviceUnavailable",
    "DoesNotFit",
    "Feature",
    "Launch",
    "Shared",
    "SoftmaxOptions",
    "Update",
    "Window",
    "arithmetic_type",
]
