"""Launches rectify.cu: on whole packs, and again on the few elements that are left."""

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import FORMATS, PACK_BYTES, Kernels, flat, instance, pointer, run_length, run_lengths

SOURCE = Source("rectify.cu", tuple(instance("rectify", *each) for each in run_lengths(FORMATS)))


def rectify(
    kernels: Kernels,
    threshold: float,
    *,
    input: DeviceArray,
    slope: DeviceArray | None = None,
    grad_output: DeviceArray | None = None,
    out: DeviceArray | None = None,
    slope_terms: DeviceArray | None = None,
) -> None:
    arrays = pointer(input), *flat(grad_output), *flat(out), pointer(slope), pointer(slope_terms)
    split = input.size - input.size % (PACK_BYTES // input.itemsize)
    for begin, end, length in (
        (0, split, run_length(split, input, grad_output, out, slope_terms)),
        (split, input.size, 1),
    ):
        integers = *arrays, begin, end, *input.shape[1:]
        kernels.launch_threads(instance("rectify", input.dtype, length), (end - begin) // length, integers, [threshold])
