"""Launches softmax.cu, with a team of threads for each position."""

import functools
from typing import NamedTuple

from lossd.server.kernels.backend import DeviceArray, SoftmaxOptions
from lossd.server.kernels.errors import DoesNotFit

from .compiler import Source
from .launching import FORMATS, MOST_THREADS, PACK_BYTES, WARP, Kernels, instance, members, operand, pointer

_FEWEST_PACKS = 8  # in a row, below which its two ends are most of it
_L1_BYTES = 32 * 1024  # of shared memory that is left to L1, whose size bounds the loads in flight
_MOST_CLASSES = 2**30  # so that a class and a stride past it fit 32 bits

_BOTH = False, True
SOURCE = Source(
    "softmax.cu",
    tuple(
        instance("row_softmax", stored, packed, capped) for stored in FORMATS for packed in _BOTH for capped in _BOTH
    ),
    main=tuple(instance("row_softmax", stored, True, False) for stored in FORMATS if stored != "float64"),
)


class Layout(NamedTuple):
    """See `Team` in team.cuh."""

    packed: bool
    team_size: int
    spacing: int
    kept_packs: int  # of a row, in shared memory


@functools.lru_cache(maxsize=1024)
def layout(classes: int, inner: int, itemsize: int, contiguous: bool, shared_bytes: int) -> Layout:
    """A layout fixes how sums round, so it depends on nothing that batching changes.

    - Narrow rows: a warp or a part of one takes a row, and reads it again from L1.
    - Wide rows: a block takes a row, and keeps it in its part of the multiprocessor's `shared_bytes`.
    - A class axis in the middle: neighbouring threads take neighbouring positions, so that loads coalesce.
    """
    packs = classes * itemsize // PACK_BYTES
    packed = contiguous and inner == 1 and packs >= _FEWEST_PACKS
    spacing = members(inner, 1, WARP)
    if packed:
        size = max(members(packs, 4, WARP), members(packs, 16, MOST_THREADS))
    else:
        size = members(classes, 8, MOST_THREADS // spacing)
    threads = size * spacing
    if threads <= WARP:
        return Layout(packed, size, spacing, 0)
    kept_each = (shared_bytes - _L1_BYTES) // (MOST_THREADS * PACK_BYTES)
    kept = min(packs, kept_each * threads) if packed else 0
    return Layout(packed, size, spacing, kept)


def row_softmax(
    kernels: Kernels,
    options: SoftmaxOptions,
    *,
    logits: DeviceArray,
    scale: DeviceArray,
    labels: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    loss: DeviceArray | None = None,
    grad: DeviceArray | None = None,
    grad_probabilities: DeviceArray | None = None,
    lse: DeviceArray | None = None,
    entropy: DeviceArray | None = None,
    argmax: DeviceArray | None = None,
) -> None:
    outer, classes, inner = logits.shape
    if classes > _MOST_CLASSES:
        raise DoesNotFit(f"a row has {classes} classes, but the GPU's kernel takes {_MOST_CLASSES} at most.")
    contiguous = logits.strides[1] == logits.itemsize
    chosen = layout(classes, inner, logits.itemsize, contiguous, kernels.gpu.shared_bytes)
    positions = outer * inner
    kernels.launch_teams(
        instance("row_softmax", logits.dtype, chosen.packed, options.softcap != 0),
        teams=positions,
        size=chosen.team_size,
        spacing=chosen.spacing,
        integers=[
            *[field for each in (logits, probabilities, grad, grad_probabilities) for field in operand(each)],
            *map(pointer, (labels, weight, scale, loss, lse, entropy, argmax)),
            *(positions, classes, inner, chosen.team_size, chosen.spacing, chosen.kept_packs, options.ignore_index),
        ],
        reals=[options.smoothing, options.z_loss, options.softcap, options.logit_scale],
        shared_bytes=chosen.kept_packs * PACK_BYTES,
    )
