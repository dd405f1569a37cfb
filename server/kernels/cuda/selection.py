"""Launches selection.cu."""

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import REALS, WARP, Kernels, instance, members, pointer, run_length, run_lengths

_LARGEST_TEAM = 512  # as in the kernel's launch bounds
_ENOUGH_THREADS = 2**17  # to keep a device's memory busy. Beyond them, larger teams only add barriers

SOURCE = Source("selection.cu", tuple(instance("keep_largest", *each) for each in run_lengths(REALS)))


def keep_largest(
    kernels: Kernels,
    first: int,
    k: int,
    *,
    logits: DeviceArray,
    scores: DeviceArray,
    classes: DeviceArray,
    counts: DeviceArray,
    floors: DeviceArray,
    ids: DeviceArray | None = None,
    excluded: DeviceArray | None = None,
    ends: DeviceArray | None = None,
    is_last: bool = False,
) -> None:
    (rows, width), capacity = logits.shape, scores.shape[1]
    most = members(_ENOUGH_THREADS, rows, _LARGEST_TEAM)
    size = max(WARP, members(max(width, 4 * capacity), 64, most))
    arrays = logits, scores, floors, classes, counts, ids, excluded, ends
    integers = *map(pointer, arrays), first, k, rows, width, capacity, is_last, size
    kernels.launch_teams(instance("keep_largest", logits.dtype, run_length(width, logits)), rows, size, integers)
