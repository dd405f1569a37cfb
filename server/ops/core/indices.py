"""Checks of the integers that kernels index memory with."""

import numpy as np

from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array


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
