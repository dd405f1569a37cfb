"""Intermediate values that an op would rather keep than compute twice, and that it can always do without."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from lossd.protos.tensors import Spec
from lossd.server.kernels import DeviceArray

SAVED = "saved"  # the name of a call's `Saved` among its inputs


class Saving(NamedTuple):
    """What a `Program` says of them. Calls of one op whose `inputs` and `options` are equal have equal values."""

    spec: Spec
    inputs: tuple[str, ...]
    resident: str  # the one among those that must be a parameter, if they are to outlast a call
    options: Hashable
    may_be_left: bool  # by an earlier call
    is_read_twice: bool  # by this call
    is_read_later: bool  # by a Backward that is likely to follow


@dataclass(slots=True)
class Saved:
    """From the op's first `yield` on it has an `array`, if an earlier call has left one or there is memory to spare."""

    array: DeviceArray = None
    is_filled: bool = False
