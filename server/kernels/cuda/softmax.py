"""Launches softmax.cu, with a team of threads for each position."""

import functools
from typing import NamedTuple

from ..backend import DeviceArray, SoftmaxOptions
from ..errors import DoesNotFit
from .compiler import Source
from .launching import FORMATS, Kernels, operand, pointer

_WARP, _PACK_BYTES = 32, 16
_MOST_THREADS = 1024  # in a block, and at 64 registers each, in a multiprocessor
_THREADS_OF_SMALL_TEAMS = 128
_FEWEST_PACKS = 8  # in a row, below which its two ends are most of it
_L1_BYTES = 32 * 1024  # of shared memory that is left to L1, whose size bounds the loads in flight
_MOST_CLASSES = 2**30  # so that a class and a stride past it fit 32 bits


def kernel_name(stored: str, packed: bool, capped: bool) -> str:
    return f"row_softmax<{stored}, {str(packed).lower()}, {str(capped).lower()}>"


_BOTH = False, True
SOURCE = Source(
    "softmax.cu",
    tuple(kernel_name(stored, packed, capped) for stored in FORMATS.values() for packed in _BOTH for capped in _BOTH),
    main=tuple(kernel_name(stored, True, False) for stored in ("float32", "float16", "bfloat16")),
)


class Layout(NamedTuple):
    """See `Team` in team.cuh."""

    packed: bool
    team_size: int
    spacing: int
    threads: int  # in a block
    kept_packs: int  # of a row, in shared memory
    shared_bytes: int


def _members(work: int, each: int, most: int) -> int:
    """The power of two, up to `most`, that leaves a member at most `each` of the work."""
    return min(most, 1 << (max(1, -(-work // each)) - 1).bit_length())


@functools.lru_cache(maxsize=1024)
def layout(classes: int, inner: int, itemsize: int, contiguous: bool, shared_bytes: int) -> Layout:
    """A layout fixes how sums round, so it depends on nothing that batching changes.

    - Narrow rows: a warp or a part of one takes a row, and reads it again from L1.
    - Wide rows: a block takes a row, and keeps it in its part of the multiprocessor's `shared_bytes`.
    - A class axis in the middle: neighbouring threads take neighbouring positions, so that loads coalesce.
    """
    packs = classes * itemsize // _PACK_BYTES
    packed = contiguous and inner == 1 and packs >= _FEWEST_PACKS
    spacing = _members(inner, 1, _WARP)
    if packed:
        size = max(_members(packs, 4, _WARP), _members(packs, 16, _MOST_THREADS))
    else:
        size = _members(classes, 8, _MOST_THREADS // spacing)
    threads = size * spacing
    if threads <= _WARP:
        return Layout(packed, size, spacing, _THREADS_OF_SMALL_TEAMS, 0, 0)
    kept_each = (shared_bytes - _L1_BYTES) // (_MOST_THREADS * _PACK_BYTES)
    kept = min(packs, kept_each * threads) if packed else 0
    return Layout(packed, size, spacing, threads, kept, kept * _PACK_BYTES + 8 * spacing * (threads // _WARP))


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
    kernels.launch(
        kernel_name(FORMATS[logits.dtype], chosen.packed, options.softcap != 0),
        blocks=-(-positions // (chosen.threads // chosen.team_size)),
        threads=chosen.threads,
        integers=[
            *[field for each in (logits, probabilities, grad, grad_probabilities) for field in operand(each)],
            *map(pointer, (labels, weight, scale, loss, lse, entropy, argmax)),
            *(positions, classes, inner, chosen.team_size, chosen.spacing, chosen.kept_packs, options.ignore_index),
        ],
        reals=[options.smoothing, options.z_loss, options.softcap, options.logit_scale],
        shared_bytes=chosen.shared_bytes,
    )
