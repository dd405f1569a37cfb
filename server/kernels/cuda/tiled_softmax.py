"""Launches tiled_softmax.cu."""

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import REALS, Kernels, flat, instance, members, pointer, run_length, run_lengths

_LARGEST_TEAM = 512  # as in the kernel's launch bounds: with more threads, float64 would spill registers

SOURCE = Source(
    "tiled_softmax.cu",
    tuple(instance(name, *each) for name in ("softmax_terms", "softmax_gradient") for each in run_lengths(REALS)),
)


def _tile(first: int, logits: DeviceArray, labels: DeviceArray, out: DeviceArray) -> tuple[int, ...]:
    """The fields of a `Tile`."""
    # Narrower rows would lie over the logits of other rows, whose threads may not have read them yet.
    if pointer(out) == pointer(logits) and out.dtype != logits.dtype:
        raise ValueError(f"out is {out.dtype}, so it cannot lie over logits that are {logits.dtype}")
    return pointer(logits), *flat(out), pointer(labels), first, *logits.shape


def softmax_terms(
    kernels: Kernels,
    first: int,
    *,
    logits: DeviceArray,
    labels: DeviceArray,
    max: DeviceArray,
    sum_exp: DeviceArray,
    target_logit: DeviceArray,
    out: DeviceArray,
    sum_exp_row: DeviceArray | None = None,
) -> None:
    rows, classes = logits.shape
    length, width = run_length(classes, logits, out), 0 if sum_exp_row is None else sum_exp_row.shape[1]
    size = members(classes // length, 8, _LARGEST_TEAM)
    integers = *_tile(first, logits, labels, out), *map(pointer, (max, target_logit, sum_exp_row, sum_exp)), width, size
    kernels.launch_teams(instance("softmax_terms", logits.dtype, length), rows, size, integers)


def softmax_gradient(
    kernels: Kernels,
    first: int,
    *,
    logits: DeviceArray,
    labels: DeviceArray,
    shift: DeviceArray,
    factor: DeviceArray,
    target_weight: DeviceArray,
    out: DeviceArray,
) -> None:
    length = run_length(logits.shape[1], logits, out)
    integers = *_tile(first, logits, labels, out), *map(pointer, (shift, factor, target_weight))
    kernels.launch_threads(instance("softmax_gradient", logits.dtype, length), logits.size // length, integers)
