"""Launches dots.cu."""

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import REALS, WARP, Kernels, flat, instance, members, pointer, run_length, run_lengths

SOURCE = Source("dots.cu", tuple(instance("gather_dot", *each) for each in run_lengths(REALS)))


def gather_dot(
    kernels: Kernels,
    *,
    source: DeviceArray,
    rows: DeviceArray,
    vectors: DeviceArray,
    out: DeviceArray,
    squares: DeviceArray | None = None,
) -> None:
    length = run_length(width := vectors.shape[1], vectors, source)
    size = members(width // length, 2, WARP)
    integers = *flat(source), *map(pointer, (rows, vectors, out, squares)), rows.size, rows.shape[1], width, size
    kernels.launch_teams(instance("gather_dot", out.dtype, length), rows.size, size, integers)
