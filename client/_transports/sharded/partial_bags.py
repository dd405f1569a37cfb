"""Sums and means over bags whose ids lie on several shards. Each shard pools its own ids of each bag that has any."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.client._bags import padded
from lossd.protos.tensors import Array

from .features import Features, Layout

type Empty = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_BYTES_AT_ONCE = 256 * 1024  # of rows that are added up, which then stay in the cache


class _Run(NamedTuple):
    """Neighbouring features of one width, whose pooled rows are one matrix."""

    features: slice
    width: int
    first_bag: int
    elements: slice


class _Rows(NamedTuple):
    """A shard's partial bags of one run."""

    run: _Run
    elements: slice  # of the shard's flat output
    places: Array  # each one's row in the run's matrix
    shares: Array | None  # of its bag's ids for a mean, and otherwise 1


class Part(NamedTuple):
    """One shard's call of embedding_bags."""

    inputs: dict[str, Array]
    flat_size: int
    rows: list[_Rows]


def _padded(array: Array, dtype: Any) -> Array:
    result = np.empty(padded(len(array)), dtype)
    result[: len(array)], result[len(array) :] = array, 0
    return result


def _runs(layout: Layout) -> Iterator[_Run]:
    feature = bag = element = 0
    for width, alike in itertools.groupby(layout.widths):
        features = slice(feature, feature := feature + len(list(alike)))
        bags = sum(layout.bags[features])
        yield _Run(features, width, bag, slice(element, element := element + bags * width))
        bag += bags


class PartialBags:
    def __init__(self, features: Features, count: int) -> None:
        self._layout = layout = features.layout
        self._runs, self._first_bags = list(_runs(layout)), np.cumsum([0, *layout.bags])
        # Bags of one id are never cut, and stay so.
        self.has_offsets = tuple(
            [int(has or ids > bags) for has, ids, bags in zip(layout.has_offsets, layout.ids, layout.bags, strict=True)]
        )
        (owners, counts), ids, weights = features.owners(), features.ids, features.weights
        if counts is not None:
            owners, ids, weights = owners[counts], ids[counts], None if weights is None else weights[counts]
        self._is_dense = not any(self.has_offsets) and len(ids) == self._first_bags[-1]  # each bag is one shard's row
        self._lengths = None
        if any(mode == "mean" and has for mode, has in zip(layout.modes, self.has_offsets, strict=True)):
            self._lengths = np.diff(np.searchsorted(owners, np.arange(self._first_bags[-1] + 1, dtype=owners.dtype)))
        if max(len(ids), ids.max(initial=0)) < 2**31:
            ids = ids.astype(np.int32)
        local = ids // count
        shards = (ids - local * count).astype(np.uint16)
        self.parts = []
        for index in range(count):
            own = np.flatnonzero(shards == index)
            self.parts.append(self._part(local.take(own), owners.take(own), None if weights is None else weights[own]))

    def _part(self, ids: Array, owners: Array, weights: Array | None) -> Part:
        layout, is_first = self._layout, np.ones(len(ids) + 1, bool)
        np.not_equal(owners[1:], owners[:-1], out=is_first[1:-1])
        bounds = np.flatnonzero(is_first)
        bags = owners.take(bounds[:-1])
        cuts = np.searchsorted(bags, self._first_bags.astype(bags.dtype))  # between the features
        counts, first_ids = np.diff(cuts), bounds[cuts]
        inputs = {"input": _padded(ids, ids.dtype), "sizes": np.stack([counts, np.diff(first_ids)], axis=1)}
        if any(self.has_offsets):
            offsets = bounds[:-1] - np.repeat(first_ids[:-1], counts)
            inputs["offsets"] = _padded(offsets[np.repeat(np.array(self.has_offsets, bool), counts)], ids.dtype)
        if weights is not None:
            inputs["per_sample_weights"] = _padded(weights, weights.dtype)
        shares = None
        if self._lengths is not None:
            is_mean = np.repeat([mode == "mean" for mode in layout.modes], counts)
            shares = np.where(is_mean, np.diff(bounds) / self._lengths[bags], 1)[:, None]
        rows, size = [], 0
        for run in self._runs:
            own = slice(cuts[run.features.start], cuts[run.features.stop])
            places = np.subtract(bags[own], run.first_bag, dtype=np.int64)
            if self._is_in_place and not layout.is_flat:  # from feature by feature to bag by bag
                numbers = np.repeat(np.arange(len(counts)), counts)
                places = (places - numbers * layout.bags[0]) * len(counts) + numbers
            elements = slice(size, size := size + len(places) * run.width)
            rows.append(_Rows(run, elements, places, None if shares is None else shares[own]))
        return Part(inputs, padded(size), rows)

    @property
    def _is_in_place(self) -> bool:
        """Whether each run's rows are one matrix in the caller's array."""
        return self._layout.is_flat or len(self._runs) == 1

    @np.errstate(all="ignore")  # NaN and inf are results
    def pool(self, outputs: Sequence[Array | None], out: Array, empty: Empty) -> None:
        """Fill `out` from the shards' outputs. Those without ids need have none."""
        real = out.dtype if self._is_dense or out.itemsize >= 4 else np.dtype(np.float32)
        is_direct = self._is_in_place and real == out.dtype
        flat = out.reshape(-1) if is_direct else empty((out.size,), real)
        flat[self._layout.pooled_size if self._is_dense else 0 :] = 0
        adds = False
        for part, output in zip(self.parts, outputs, strict=True):
            for run, elements, places, shares in part.rows if output is not None else ():
                assert output is not None
                rows, matrix = output[elements].reshape(-1, run.width), flat[run.elements].reshape(-1, run.width)
                _scatter(rows if shares is None else rows * shares.astype(real), places, matrix, adds=adds)
            adds = any(self.has_offsets)
        if not self._is_in_place:
            for own, in_out in self._by_feature(flat, out):
                in_out[...] = own
        elif not is_direct:
            out.reshape(-1)[...] = flat

    @np.errstate(all="ignore")
    def upstreams(self, upstream: Array, dtype: np.dtype[Any], empties: Sequence[Empty]) -> Iterator[Array]:
        """Each shard's upstream gradient, for tables of this type."""
        if self._is_in_place:
            flat = np.ascontiguousarray(upstream, dtype).reshape(-1)
        else:
            for own, given in self._by_feature(flat := np.empty(upstream.size, dtype), upstream):
                own[...] = given
        for part, empty in zip(self.parts, empties, strict=True):
            result = empty((part.flat_size,), dtype)
            for run, elements, places, shares in part.rows:
                rows = result[elements].reshape(-1, run.width)
                flat[run.elements].reshape(-1, run.width).take(places, axis=0, out=rows, mode="clip")
                if shares is not None:
                    rows *= shares.astype(dtype)
            result[part.rows[-1].elements.stop :] = 0
            yield result

    def _by_feature(self, flat: Array, side_by_side: Array) -> Iterator[tuple[Array, Array]]:
        start, bags = 0, len(side_by_side)
        for width in self._layout.widths:
            end = start + width
            yield flat[bags * start : bags * end].reshape(bags, width), side_by_side[:, start:end]
            start = end


def _scatter(rows: Array, places: Array, matrix: Array, *, adds: bool) -> None:
    if not adds:
        matrix[places] = rows
        return
    at_once = max(1, _BYTES_AT_ONCE // (matrix.shape[1] * matrix.itemsize))
    for start in range(0, len(places), at_once):
        sums = matrix.take(some := places[start : start + at_once], axis=0, mode="clip")
        sums += rows[start : start + at_once]
        matrix[some] = sums


@functools.lru_cache(maxsize=2)
def partial_bags(features: Features, count: int) -> PartialBags:
    """A backward pass mostly gets its forward's."""
    return PartialBags(features, count)
