"""The hot loops, behind one interface for every device."""

from .backend import Backend, DeviceArray, Launch, SoftmaxOptions

__all__ = ["Backend", "DeviceArray", "Launch", "SoftmaxOptions"]
