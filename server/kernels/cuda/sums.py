"""Launches sums.cu."""

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import MOST_THREADS, REALS, Kernels, instance, members, pointer

SOURCE = Source("sums.cu", tuple(instance("sum_rows", real) for real in REALS))


def sum_rows(kernels: Kernels, partials: DeviceArray, out: DeviceArray) -> None:
    """Each row of a float64 matrix, to an element of `out`."""
    rows, width = partials.shape
    size = members(width, 8, MOST_THREADS)
    kernels.launch_teams(
        instance("sum_rows", out.dtype), rows, size, [pointer(partials), pointer(out), rows, width, size]
    )
