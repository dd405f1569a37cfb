"""The hot loops, behind one interface for every device."""

from .backend import Backend, DeviceArray, Launch, Shared, SoftmaxOptions, Window, arithmetic_type

__all__ = ["Backend", "DeviceArray", "Launch", "Shared", "SoftmaxOptions", "Window", "arithmetic_type"]
