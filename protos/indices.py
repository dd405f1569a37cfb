"""Checks of the integers that kernels index memory with."""

import numpy as np

from .errors import InvalidArgument
from .tensors import Array


def are_below(indices: Array, limit: int) -> bool:
    """Whether every one is from 0 to `limit` − 1."""
    # argmin and argmax take a fraction of the time of min and max on a short array.
    return not indices.size or bool(indices.item(indices.argmin()) >= 0 and indices.item(indices.argmax()) < limit)


def element(name: str, array: Array, flat_index: int) -> str:
    """Such as "target[2, 5] is 7"."""
    position = [int(n) for n in np.unravel_index(flat_index, array.shape)]
    return f"{name}{position or ''} is {array.item(flat_index)}"


def check_below(name: str, indices: Array, limit: int, reason: str) -> None:
    if not are_below(indices, limit):
        wrong = element(name, indices, int(np.argmax((indices < 0) | (indices >= limit))))
        raise InvalidArgument(f"{wrong}, but must be from 0 to {limit - 1}, since {reason}.")


def check_offsets(offsets: Array, length: int, name: str = "offsets", of: str = "input") -> None:
    """Of bags among so many indices."""
    if len(offsets) and offsets[0] != 0:
        raise InvalidArgument(f"{element(name, offsets, 0)}, but the first bag must start at 0.")
    if (drops := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        later, earlier = element(name, offsets, drops[0] + 1), element(name, offsets, drops[0])
        raise InvalidArgument(f"{later} and {earlier}, but offsets must not decrease.")
    if len(offsets) and offsets.item(-1) > length:
        raise InvalidArgument(f"{element(name, offsets, len(offsets) - 1)}, but {of} has only {length} indices.")
