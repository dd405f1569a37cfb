"""Cuts a pass over a head into slices: blocks of rows, by spans of classes."""

import math
from collections.abc import Callable, Mapping

from ...protos.tensors import Array
from ..kernels import Backend, Launch, Shared
from ..task import Company
from .declaration import Arrays, Specs
from .head_tiles import cuts
from .stages import Stage, Stages, in_waves, sizes, wave_length

_FLOPS_A_BYTE = 32  # of a matrix product, in the time that other kernels take for a byte
_FEWEST_FLOPS = 2**27  # in a slice that is worth a thread of its own


def head_of(inputs: Arrays) -> dict[str, Shared]:
    names = {"linear_weight": "matrix", "linear_bias": "bias"}
    return {alias: Shared(inputs[name]) for name, alias in names.items() if name in inputs}


def even_cuts(length: int, pieces: int) -> list[slice]:
    return list(cuts(range(length), max(1, math.ceil(length / max(1, pieces)))))


def spans(backend: Backend, classes: int, class_flops: int) -> list[range]:
    """About equal, and enough of them for every thread to end with the others."""
    flops = classes * class_flops
    pieces = math.ceil(flops / backend.slice_flops / backend.workers) * backend.workers
    return [range(part.start, part.stop) for part in even_cuts(classes, min(pieces, flops // _FEWEST_FLOPS))]


def cost(rows: int, classes: int, width: int) -> int:
    """Two products, or the reading of their weights, as a Task's `slice_bytes`."""
    return classes * max(4 * rows * (width + 16) // _FLOPS_A_BYTE, 4 * width)


def walk(
    backend: Backend,
    rows: int,
    matrix: Array,
    launch: Callable[[slice, range], Launch],
    merge: Callable[[slice, Mapping[str, Array]], None],
) -> Stages:
    """Launch each block of rows on each span, and `merge` what they write in the order of the classes.

    The spans depend on the head alone, so that the few rows of several requests can share its products.
    """
    classes, width = matrix.shape
    blocks = even_cuts(rows, math.ceil(rows / backend.tile_rows))
    parts = spans(backend, classes, 4 * backend.tile_rows * width)
    block = blocks[0].stop if blocks else 0

    def launch_slice(index: int) -> Launch:
        return launch(blocks[index % len(blocks)], parts[index // len(blocks)])

    work = cost(block, len(parts[0]), width) if parts else 0
    company = Company(id(matrix), block / backend.tile_rows) if len(blocks) == 1 else None
    stage = Stage(len(blocks) * len(parts), work, launch_slice, company=company)
    yield from in_waves(backend, stage, lambda index, done: merge(blocks[index % len(blocks)], done.writes))


def walk_bytes(backend: Backend, inputs: Specs, row_bytes: int) -> int:
    """A bound on the scratch of a walk whose state takes `row_bytes` for each row."""
    (*positions, width), (classes, _) = sizes(inputs["input"]), sizes(inputs["linear_weight"])
    rows = math.prod(positions)
    tile = min(backend.tile_elements, max(rows, width) * classes)
    weights = min(classes, backend.tile_elements // max(1, min(rows, 64))) * width
    slices = min(
        wave_length(backend),
        math.ceil(rows / backend.tile_rows) * len(spans(backend, classes, 4 * backend.tile_rows * width)),
    )
    running = 8 * (8 * tile + 2 * weights) * min(slices, backend.workers)
    return running + (rows + slices * min(rows, backend.tile_rows)) * row_bytes
