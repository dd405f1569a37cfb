"""The work of embedding and embedding_bag. A plain embedding is a bag for each index."""

import functools
import math
from collections.abc import Collection, Generator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.indices import check_below
from lossd.protos.tensors import Array, Spec
from lossd.server.kernels import Backend, DeviceArray, Feature, Shared, arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays
from lossd.server.ops.core.stages import by_rows, byte_count, count, in_one_piece, running_bytes, sized
from lossd.server.ops.core.sums import RowSums
from lossd.server.scheduling.task import Stage, Stages

from . import fused
from .checks import SPARSE_INDICES, SPARSE_VALUES, bounds_of
from .segments import Segments, by_segments, gather_reduce, sort_by, starts_of_runs

_LEAST_FUSED_COST = 128 * 1024  # smaller lookups gain more by sharing a launch with other callers'
_INDEX_BYTES = 96  # of the arrays that hold something for each index or bag, and their temporaries


def lookup_bytes(
    backend: Backend, indices: int, bags: int, width: int, upstream: Spec | None, has_winners: bool
) -> tuple[int, int]:
    """A `Program`'s scratch and shared bytes for one feature."""
    # The mode "max" holds each bag's winners, and a row that is in every bag has a term for each.
    winner_bytes = 8 * count(upstream) * has_winners if upstream else 0
    scratch_bytes = _INDEX_BYTES * (indices + bags) + 4 * running_bytes(backend, indices, 8 * width)
    return scratch_bytes + 5 * winner_bytes, (byte_count(upstream) if upstream else 0) + winner_bytes


class _Cap(NamedTuple):
    max_norm: float
    norm_type: float


def _norm_factors(backend: Backend, cap: _Cap, source: DeviceArray, rows: DeviceArray, factors: DeviceArray) -> None:
    xp = backend.xp
    sizes = abs(source[rows].astype(np.float64))
    norms = sizes.max(axis=1)
    if cap.norm_type != math.inf:  # dividing by the largest keeps the powers from overflowing
        units = xp.where((norms > 0) & (norms < math.inf), norms, 1)
        norms = units * ((sizes / units[:, None]) ** cap.norm_type).sum(axis=1) ** (1 / cap.norm_type)
    factors[...] = xp.where(norms > cap.max_norm, cap.max_norm / (norms + 1e-7), 1)  # PyTorch's margin


def _dot_rows(
    backend: Backend,
    options: None,
    source: DeviceArray,
    upstream: DeviceArray,
    rows: DeviceArray,
    bags: DeviceArray,
    dots: DeviceArray,
) -> None:
    dots[...] = (source[rows].astype(dots.dtype) * upstream[bags].astype(dots.dtype)).sum(axis=1)


def _take_maxima(backend: Backend, options: None, **arrays: DeviceArray) -> None:
    backend.gather_reduce(maximum=True, **arrays)


def _sum_winners(
    backend: Backend,
    options: None,
    source: DeviceArray,
    winners: DeviceArray,
    rows: DeviceArray,
    targets: DeviceArray,
    **arrays: DeviceArray,
) -> None:
    """A bag's gradient goes to a row of the table only in the columns where that row was its maximum."""
    terms = source[rows].astype(arithmetic_type(source.dtype))
    terms = backend.xp.where(winners[rows] == targets[:, None], terms, 0)
    backend.gather_reduce(source=terms, rows=backend.xp.arange(len(rows)), **arrays)


class Lookups:
    """A request's checked indices in their bags. Its methods are the stages of its two directions."""

    def __init__(self, backend: Backend, attributes: Attributes, inputs: Arrays) -> None:
        table, indices = inputs["weight"], inputs["input"]
        self._backend, self._attributes = backend, attributes
        self._table, (self._height, self._width), self._dtype = Shared(table), table.shape, table.dtype
        self._mode = attributes.get("mode")
        check_below("input", indices, self._height, f"weight has {self._height} rows")

        if self._mode is None:
            self._bounds = np.arange(indices.size + 1)
        elif indices.ndim == 2:
            self._bounds = np.arange(len(indices) + 1) * indices.shape[1]
        else:
            self._bounds = bounds_of(inputs["offsets"], len(indices), attributes["include_last_offset"])
        self._rows = np.asarray(indices.reshape(-1)[: self._bounds[-1]], np.int64)
        self._kept: slice | Array = slice(len(self._rows))  # the indices that count, among all

        # A plain embedding gives the padding row as it is stored, and only keeps the gradient from it.
        if attributes["padding_idx"] is not None and (self._mode or GRAD_OUTPUT in inputs):
            self._kept = np.flatnonzero(self._rows != attributes["padding_idx"] % self._height)
            self._rows, self._bounds = self._rows[self._kept], np.searchsorted(self._kept, self._bounds)
        self._weights = None
        if "per_sample_weights" in inputs:
            self._weights = inputs["per_sample_weights"].reshape(-1)[self._kept].astype(np.float64)

    def forward(self, results: Arrays) -> Stages:
        out, cost = results["output"].reshape(len(self._bounds) - 1, self._width), self._cost()
        loops = fused.loops_for(self._backend, self._dtype) if cost >= _LEAST_FUSED_COST else None
        if loops and self._mode != "max" and self._attributes["max_norm"] is None and out.size:
            pieces = fused.in_slices(self._backend, [(fused.Piece(0, 0, 0, len(out)), cost)])
            yield fused.pooling(loops, self._as_bags(out), [self._table.on_device(np.asarray)], *pieces)
        else:
            yield from self._reduce(out=out)

    def backward(self, upstream: Array, wanted: Collection[str], results: Mapping[str, Any]) -> Stages:
        out, cost = results.get("grad_weight"), self._cost()
        loops = fused.loops_for(self._backend, self._dtype) if upstream.dtype == self._dtype else None
        is_plain = self._mode != "max" and not self._attributes["scale_grad_by_freq"]
        if loops and isinstance(out, RowSums) and is_plain and "grad_per_sample_weights" not in wanted:
            yield fused.adding(loops, self._as_bags(upstream), [[(out, [0])]], cost)
            return
        lengths = np.diff(self._bounds)
        bags, source = np.repeat(np.arange(len(lengths)), lengths), Shared(upstream.reshape(len(lengths), self._width))
        sort = functools.partial(sort_by, self._rows, self._height)
        # A result's size must be known before the first stage.
        targets, order = sort() if SPARSE_INDICES in wanted else (yield from in_one_piece(sort, 64 * len(self._rows)))
        if self._mode == "max":  # a row wins once, however often it is in the bag
            once = starts_of_runs(targets, bags[order])
            targets, order = targets[once], order[once]
        starts = np.flatnonzero(starts_of_runs(targets))
        if SPARSE_INDICES in wanted:
            values = Spec((len(starts), self._width), self._dtype)
            yield sized({SPARSE_INDICES: Spec(starts.shape, "int64"), SPARSE_VALUES: values})

        # The table's own gradient comes last, since it may lie over the table.
        if "grad_per_sample_weights" in wanted:
            yield from self._grad_of_weights(source, bags, results["grad_per_sample_weights"].reshape(-1))
        bounds, by_segment = np.append(starts, len(targets)), {}
        if SPARSE_INDICES in wanted:
            results[SPARSE_INDICES][...], out = targets[starts], results[SPARSE_VALUES]
        elif isinstance(out, RowSums):
            assign = functools.partial(out.assign, self._backend, targets[starts])
            by_segment["places"], out = (yield from in_one_piece(assign, cost)), out.values
        elif out is not None:
            bounds = np.bincount(targets + 1, minlength=self._height + 1).cumsum()
        else:
            return

        segments, shared = Segments(bounds, {"rows": bags[order]}, by_segment), {"source": source}
        if self._attributes["scale_grad_by_freq"]:
            segments.by_segment["divisors"] = np.maximum(np.diff(bounds), 1.0)
        if self._weights is not None:
            segments.by_term["factors"] = self._weights[order]
        elif self._mode == "mean":
            segments.by_term["factors"] = 1 / lengths[segments.by_term["rows"]]
        elif self._mode == "max":
            winners = np.empty((len(lengths), self._width), np.int64)
            yield from self._reduce(out=np.empty(winners.shape, self._dtype), winners=winners)
            segments.by_term["targets"], shared["winners"] = targets, Shared(winners)
        kernel = _sum_winners if self._mode == "max" else gather_reduce
        yield by_segments(self._backend, segments, shared, {"out": out}, kernel)

    def _cost(self) -> int:
        return max(len(self._rows), len(self._bounds)) * fused.cost_of_id(self._width, self._dtype)

    def _as_bags(self, pooled: Array) -> fused.Bags:
        feature = Feature(0, len(self._rows), 0, len(self._bounds) - 1, 0, self._width, self._mode == "mean", -1)
        weights = np.asarray(() if self._weights is None else self._weights, self._dtype)
        return fused.Bags(np.array([feature], np.int64), self._rows, self._bounds, weights, pooled.reshape(-1))

    def _reduce(self, **writes: Array) -> Stages:
        segments = Segments(self._bounds, {"rows": self._rows})
        caps = yield from self._caps()
        if factors := [each for each in (caps, self._weights) if each is not None]:
            segments.by_term["factors"] = np.prod(factors, axis=0)
        if self._mode == "mean":
            segments.by_segment["divisors"] = np.maximum(np.diff(self._bounds), 1.0)
        kernel = _take_maxima if self._mode == "max" else gather_reduce
        yield by_segments(self._backend, segments, {"source": self._table}, writes, kernel)

    def _caps(self) -> Generator[Stage, None, Array | None]:
        """What `max_norm` multiplies each row by."""
        if self._attributes["max_norm"] is None or not self._width:
            return None
        cap, factors = _Cap(self._attributes["max_norm"], self._attributes["norm_type"]), np.empty(len(self._rows))
        reads, shared = {"rows": self._rows}, {"source": self._table}
        yield by_rows(self._backend, _norm_factors, cap, reads, {"factors": factors}, shared, 8 * self._width)
        return factors

    def _grad_of_weights(self, upstream: Shared, bags: Array, out: Array) -> Stages:
        caps = yield from self._caps()
        dots = np.empty(len(bags), arithmetic_type(self._dtype))
        reads, shared = {"rows": self._rows, "bags": bags}, {"source": self._table, "upstream": upstream}
        yield by_rows(self._backend, _dot_rows, None, reads, {"dots": dots}, shared, 8 * self._width)
        out[...] = 0
        out[self._kept] = dots if caps is None else dots * caps
