"""Cuts a pass over a head into slices: blocks of rows, by spans of classes."""

import math
from collections.abc import Callable

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, Launch, Shared, arithmetic_type
from lossd.server.ops.core.declaration import Arrays, Specs
from lossd.server.ops.core.stages import in_waves, sizes, wave_length
from lossd.server.scheduling.task import BatchGroup, Stage, Stages

from .tiles import FEW_ROWS, aligned, cuts, factor_type, tile_classes

_FLOPS_A_BYTE = 32  # of a matrix product, in the time that other kernels take for a byte
_FEWEST_FLOPS = 2**27  # in a slice that is worth a thread of its own


def head_of(inputs: Arrays) -> dict[str, Shared]:
    names = {"linear_weight": "matrix", "linear_bias": "bias"}
    return {alias: Shared(inputs[name]) for name, alias in names.items() if name in inputs}


class Spans:
    """Runs of classes that are about equal, and enough of them for every thread to end with the others.

    They are not listed, since they are counted before admission, for a head that may have any size.
    """

    def __init__(self, backend: Backend, classes: int, class_flops: int) -> None:
        flops = classes * class_flops
        pieces = min(math.ceil(flops / backend.slice_flops / backend.units) * backend.units, flops // _FEWEST_FLOPS)
        self._starts = range(0, classes, aligned(math.ceil(classes / max(1, pieces))))
        self.longest = min(classes, self._starts.step)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> range:
        start = self._starts[index]
        return range(start, min(start + self._starts.step, self._starts.stop))


def slice_cost(rows: int, classes: int, width: int) -> int:
    """Two products, or the reading of their weights, as a stage's `slice_bytes`."""
    return classes * max(4 * rows * (width + 16) // _FLOPS_A_BYTE, 4 * width)


def _block_rows(backend: Backend, rows: int) -> int:
    return math.ceil(rows / math.ceil(rows / backend.tile_rows)) if rows else 1


def walk(
    backend: Backend,
    rows: int,
    matrix: Array,
    launch: Callable[[slice, range], Launch],
    merge: Callable[[slice, Arrays], None],
) -> Stages:
    """Launch each block of rows on each span, and `merge` what they write in the order of the classes.

    The spans depend on the head alone, so that the few rows of several requests can share its products.
    """
    classes, width = matrix.shape
    block = _block_rows(backend, rows)
    blocks = list(cuts(range(rows), block))
    parts = Spans(backend, classes, 4 * backend.tile_rows * width)

    def launch_slice(index: int) -> Launch:
        return launch(blocks[index % len(blocks)], parts[index // len(blocks)])

    work = slice_cost(block, parts.longest, width)
    batch_group = BatchGroup(id(matrix), block / backend.tile_rows) if len(blocks) == 1 else None
    stage = Stage(len(blocks) * len(parts), work, launch_slice, batch_group=batch_group)
    yield from in_waves(backend, stage, lambda index, done: merge(blocks[index % len(blocks)], done.writes))


def walk_bytes(backend: Backend, inputs: Specs, row_bytes: int, tiles: int) -> int:
    """A bound on the scratch of a pass that has `row_bytes` of state for each row, and so many tiles at a time."""
    hidden, matrix = inputs["input"], inputs["linear_weight"]
    (*positions, width), (classes, _) = sizes(hidden), sizes(matrix)
    rows = math.prod(positions)
    block, parts = min(rows, backend.tile_rows), len(Spans(backend, classes, 4 * backend.tile_rows * width))
    slices = min(wave_length(backend), math.ceil(rows / backend.tile_rows) * parts)
    weights = backend.tile_rows  # classes of the head's gradient, or of the head in another type
    if factor_type(backend, hidden.dtype, matrix.dtype) != matrix.dtype:
        weights = max(weights, *[tile_classes(backend, each, width) for each in (1, FEW_ROWS)])
    elements = tiles * min(backend.tile_elements, rows * classes) + 3 * min(classes, weights) * width
    running = arithmetic_type(hidden.dtype).itemsize * elements * min(slices, backend.workers)
    return running + (rows + slices * block) * row_bytes
