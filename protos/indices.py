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


def check_rows(name: str, ids: Array, rows: int, owner: str) -> None:
    """Of the ids by which a caller reads or writes a parameter."""
    if not are_below(ids, rows):
        wrong = element(name, ids, int(np.argmax((ids < 0) | (ids >= rows))))
        raise InvalidArgument(f"{wrong}, but {owner} has {rows} rows.")


def check_distinct(name: str, ids: Array) -> None:
    flat = ids.reshape(-1)
    order = np.argsort(flat, kind="stable")
    ordered = flat[order]
    if len(repeats := order[1:][ordered[1:] == ordered[:-1]]):
        second = repeats.min()
        first = np.argmax(flat == flat[second])
        raise InvalidArgument(
            f"{_at(name, ids, first)} and {_at(name, ids, second)} are both {flat[second]}, but a call can write a row "
            "only once."
        )


def _at(name: str, ids: Array, position: np.integer) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(position, ids.shape)))}]" if ids.ndim else name
