"""Launches optimize.cu."""

from typing import NamedTuple

import numpy as np

from lossd.server.kernels.backend import DeviceArray, Update

from .compiler import Source
from .launching import REALS, WARP, Kernels, instance, members, pointer, run_length, run_lengths
from .sums import sum_rows

_MOST_WARPS = 2**15  # for a norm: several times what a device holds at once, so that the last to end cost little

SOURCE = Source(
    "optimize.cu",
    (
        *[instance(name, *each) for name in ("optimize", "sum_squares") for each in run_lengths(REALS)],
        *[instance("optimize_by_row", real) for real in REALS],
    ),
)


class _Chosen(NamedTuple):
    """As in optimize.cu. A whole matrix is one long row."""

    rows: int
    width: int
    elements: int


def _chosen(matrix: DeviceArray, rows: DeviceArray | None) -> _Chosen:
    if rows is None:
        return _Chosen(0, matrix.size, matrix.size)
    return _Chosen(pointer(rows), matrix.shape[1], len(rows) * matrix.shape[1])


def optimize(
    kernels: Kernels,
    update: Update,
    *,
    value: DeviceArray,
    grad: DeviceArray,
    first: DeviceArray | None = None,
    second: DeviceArray | None = None,
    highest: DeviceArray | None = None,
    rows: DeviceArray | None = None,
) -> None:
    arrays, chosen = (value, grad, first, second, highest), _chosen(value, rows)
    if second is not None and second.shape != value.shape:
        by_row = _Chosen(chosen.rows, value.shape[1], chosen.elements)
        name = instance("optimize_by_row", value.dtype)
        kernels.launch_teams(name, len(grad), WARP, (*by_row, *map(pointer, arrays)), update)
        return
    length = run_length(chosen.width, *arrays)
    integers = *chosen, *map(pointer, arrays)
    kernels.launch_threads(instance("optimize", value.dtype, length), chosen.elements // length, integers, update)


def squared_norm(kernels: Kernels, *, source: DeviceArray, out: DeviceArray) -> None:
    length = run_length(source.size, source)
    warps = members(source.size // length, 8 * WARP, _MOST_WARPS)
    partials = kernels.cupy.empty((1, warps), np.float64)
    integers = source.size, pointer(source), pointer(partials), warps
    kernels.launch_teams(instance("sum_squares", source.dtype, length), warps, WARP, integers)
    sum_rows(kernels, partials, out)
