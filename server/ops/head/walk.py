"""Cuts a pass over a head into slices, blocks of rows by spans of classes, and merges their states on the device."""

import abc
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from lossd.server.kernels import Backend, DeviceArray, Launch, Shared, arithmetic_type
from lossd.server.ops.core.declaration import Arrays, Specs
from lossd.server.ops.core.stages import cut, on_device, rows_at_once, sizes, wave_length, waves
from lossd.server.scheduling.task import BatchGroup, Stage, Stages

from .tiles import FEW_ROWS, DeviceArrays, SavedProducts, Span, aligned, cuts, factor_type, tile_classes
from .transform import LogitTransform

_FLOPS_A_BYTE = 32  # of a matrix product, in the time that other kernels take for a byte
_FEWEST_FLOPS = 2**27  # in a slice that is worth a thread of its own
_STATE = "state."  # before the names of a state's arrays, among a kernel's


class Fold(Hashable, Protocol):
    """What a pass does on the device. A state is some arrays with a row for each position, and `arrays` are a launch's.

    Calls whose folds are equal can share each tile's matrix products.
    """

    def new_state(self, xp: Any, rows: int, /) -> DeviceArrays:
        """Its elements may be anything."""

    def fold(self, backend: Backend, span: Span, state: DeviceArrays, arrays: DeviceArrays, /) -> None:
        """Make `state` that of a span."""

    def merge(self, backend: Backend, state: DeviceArrays, later: DeviceArrays, /) -> None:
        """Take in the state of later classes."""

    def finish(self, backend: Backend, state: DeviceArrays, arrays: DeviceArrays, /) -> None:
        """Write the results, given the state of all classes."""


def head_of(inputs: Arrays) -> dict[str, Shared]:
    names = {"linear_weight": "matrix", "linear_bias": "bias"}
    return {alias: Shared(inputs[name]) for name, alias in names.items() if name in inputs}


class Spans:
    """Runs of classes that are about equal, and enough of them for every thread to end with the others.

    They are not listed, since they are counted before admission, for a head that may have any size.
    """

    def __init__(
        self, backend: Backend, classes: int, class_flops: int, blocks: int = 1, saved: SavedProducts | None = None
    ) -> None:
        flops, units = classes * class_flops, backend.units // math.gcd(backend.units, blocks)
        pieces = min(math.ceil(flops / backend.slice_flops / units) * units, flops // _FEWEST_FLOPS)
        length = aligned(math.ceil(classes / max(1, pieces)))
        self._starts = range(0, classes, length + -length % (saved.panel if saved else 1))
        self.longest = min(classes, self._starts.step)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> range:
        start = self._starts[index]
        return range(start, min(start + self._starts.step, self._starts.stop))


def slice_cost(rows: int, classes: int, width: int) -> int:
    """Two products, or the reading of their weights, as a stage's `slice_bytes`."""
    return classes * max(4 * rows * (width + 16) // _FLOPS_A_BYTE, 4 * width)


class Cuts(NamedTuple):
    blocks: list[slice]
    spans: Spans
    slice_bytes: int
    batch_group: BatchGroup | None = None

    @classmethod
    def of_products(
        cls,
        backend: Backend,
        rows: int,
        classes: int,
        width: int,
        saved: SavedProducts | None,
        head: object,
        products: int = 2,
    ) -> Self:
        """For so many `products` of each tile. Calls of one block that name the same `head` can share those.

        Their spans therefore depend on the head alone.
        """
        block = math.ceil(rows / math.ceil(rows / backend.tile_rows)) if rows else 1
        blocks = list(cuts(range(rows), block))
        may_share = len(blocks) == 1 and head is not None and not saved
        class_flops = 2 * products * (backend.tile_rows if may_share else block) * width
        spans = Spans(backend, classes, class_flops, len(blocks), saved)
        batch_group = BatchGroup(id(head), block / backend.tile_rows) if may_share else None
        return cls(blocks, spans, slice_cost(block, spans.longest, width), batch_group)


class Walk(abc.ABC):
    """A pass over a head. With one span, a block of rows goes from its inputs to its results in one launch."""

    _backend: Backend
    _shared: dict[str, Shared]
    _saved: SavedProducts | None = None

    @abc.abstractmethod
    def _reads(self, rows: slice, classes: range) -> dict[str, DeviceArray]: ...

    @abc.abstractmethod
    def _writes(self, rows: slice) -> dict[str, DeviceArray]: ...

    def _collect(self, rows: slice, written: Arrays) -> None:
        """Called on a slice's thread, once it has written its results."""

    def _walk(self, fold: Fold, plan: Cuts, state_bytes: int) -> Stages:
        """`state_bytes` is the measure of a row's merge."""
        backend, blocks, spans = self._backend, plan.blocks, plan.spans
        if len(spans) <= 1 or not blocks:
            yield self._finishing(fold, plan, spans[0] if spans else range(0), None)
            return
        xp, slices, rows = backend.xp, len(blocks) * len(spans), blocks[-1].stop

        def allocate() -> tuple[DeviceArrays, list[DeviceArrays]]:
            count = min(wave_length(backend), slices - len(blocks))
            return fold.new_state(xp, rows), [fold.new_state(xp, blocks[0].stop) for _ in range(count)]

        state, spare = yield from on_device(backend, allocate)

        def state_of(index: int) -> DeviceArrays:
            block = blocks[index % len(blocks)]
            if index < len(blocks):
                return cut(state, block)
            return cut(spare[index % len(spare)], slice(block.stop - block.start))

        def launch(index: int) -> Launch:
            block, classes = blocks[index % len(blocks)], spans[index // len(blocks)]
            options, reads = (fold, self._span(block, classes)), self._reads(block, classes)
            writes = _prefixed(state_of(index))
            return Launch(_fold, options, reads, writes, self._shared, block.stop - block.start, joins=xp is np)

        def merge(wave: range) -> None:
            for index in range(max(wave.start, len(blocks)), wave.stop):
                fold.merge(backend, state_of(index % len(blocks)), state_of(index))

        for wave, stage in waves(backend, Stage(slices, plan.slice_bytes, launch, batch_group=plan.batch_group)):
            yield stage
            yield from on_device(backend, functools.partial(merge, wave))
        step = rows_at_once(backend, rows, state_bytes)
        yield self._finishing(fold, Cuts(list(cuts(range(rows), step)), spans, step * state_bytes), range(0), state)

    def _finishing(self, fold: Fold, plan: Cuts, classes: range, state: DeviceArrays | None) -> Stage:
        """From the merged `state`, or else from that of these classes."""

        def launch(index: int) -> Launch:
            rows = plan.blocks[index]
            reads = self._reads(rows, classes) | _prefixed(cut(state or {}, rows))
            options, count = (fold, self._span(rows, classes)), rows.stop - rows.start
            return Launch(_finish, options, reads, self._writes(rows), self._shared, count, joins=not state)

        def collect(index: int, done: Launch) -> None:
            self._collect(plan.blocks[index], done.writes)

        return Stage(len(plan.blocks), plan.slice_bytes, launch, collect, plan.batch_group)

    def _span(self, rows: slice, classes: range) -> Span:
        return Span(classes, self._saved and self._saved.from_row(rows.start))


def _prefixed(state: DeviceArrays) -> dict[str, DeviceArray]:
    return {_STATE + name: array for name, array in state.items()}


def _state_among(arrays: DeviceArrays) -> DeviceArrays:
    return {name.removeprefix(_STATE): array for name, array in arrays.items() if name.startswith(_STATE)}


def _fold(backend: Backend, options: tuple[Fold, Span], **arrays: DeviceArray) -> None:
    fold, span = options
    fold.fold(backend, span, _state_among(arrays), arrays)


def _finish(backend: Backend, options: tuple[Fold, Span], **arrays: DeviceArray) -> None:
    (fold, span), state = options, _state_among(arrays)
    if not state:
        fold.fold(backend, span, state := fold.new_state(backend.xp, len(arrays["hidden"])), arrays)
    fold.finish(backend, state, arrays)


def walk_bytes(
    backend: Backend, inputs: Specs, transform: LogitTransform, classes: int, row_bytes: int, tiles: int
) -> int:
    """A bound on the scratch of a pass that has `row_bytes` of state for each row, and so many tiles at a time."""
    hidden, matrix = inputs["input"], inputs["linear_weight"]
    *positions, width = sizes(hidden)
    rows = math.prod(positions)
    block, parts = min(rows, backend.tile_rows), len(Spans(backend, classes, 4 * backend.tile_rows * width))
    slices = min(wave_length(backend), math.ceil(rows / backend.tile_rows) * max(1, parts))
    weights = tile_classes(
        backend, backend.tile_rows, width
    )  # classes of the head's gradient, or of a copy of the head
    is_copied = transform.cosine or "negatives" in inputs
    if is_copied or factor_type(backend, transform, hidden.dtype, matrix.dtype) != matrix.dtype:
        weights = max(weights, *[tile_classes(backend, each, width) for each in (1, FEW_ROWS)])
    elements = tiles * min(backend.tile_elements, rows * classes)
    elements += (8 if transform.cosine else 3) * min(classes, weights) * width
    running = arithmetic_type(hidden.dtype).itemsize * elements * min(max(slices, parts), backend.workers)
    return running + (rows + slices * block) * row_bytes
