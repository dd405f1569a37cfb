"""Checks of the ids by which a caller reads or writes a parameter's rows."""

import numpy as np

from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array
from lossd.server.ops.core.stages import sizes

from .parameter import Parameter


def row_shape(parameter: Parameter) -> tuple[int, ...]:
    if not parameter.whole_shape:
        raise InvalidArgument(f"{parameter.name} is a scalar, so it has no rows.")
    return sizes(parameter.spec)[1:]


def check_ids(name: str, ids: Array, parameter: Parameter) -> None:
    rows, flat = sizes(parameter.spec)[0], ids.reshape(-1)
    if len(wrong := np.flatnonzero((flat < 0) | (flat >= rows))):
        raise InvalidArgument(f"{_at(name, ids, wrong[0])} is {flat[wrong[0]]}, but {parameter.name} has {rows} rows.")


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
