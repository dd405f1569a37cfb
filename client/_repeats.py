"""Lookups in which each distinct row travels once, for a network. The client then pools rows and sums gradients."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array

from ._bags import Bags, Feature
from ._segments import Segments

_SAMPLE = 3  # ids for each bag, which mostly show already that long bags have more distinct rows than there are bags

_known: "weakref.WeakKeyDictionary[Bags, Repeats | None]" = weakref.WeakKeyDictionary()


def _count_distinct(ids: Array) -> int:
    ordered = np.sort(ids)
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + 1


def _has_fewer_rows(bags: Bags, number: int) -> bool:
    """Whether a feature's distinct rows are at most as many as its bags."""
    spans, count = bags.spans, bags.spans.bags[number]
    if bags.modes[number] == "max" or not count:
        return False
    if bags.dtype.itemsize < 4:  # such rows are only copied here, since the server sums them more exactly
        is_plain = not (spans.has_offsets[number] or bags.is_weighted[number]) and bags.paddings[number] < 0
        return is_plain and spans.ids[number] == count
    if min(spans.ids[number], bags.heights[number]) <= count:
        return True
    ids = bags.ids[spans.ids_of(number)]
    return _count_distinct(ids[: _SAMPLE * count]) <= count and _count_distinct(ids) <= count


class _Terms:
    """The terms of some features' pooled rows, in the order of those rows, whichever ids they hold.

    A feature that travels as its distinct rows has a term for each id. Any other has one for each bag, its pooled row.
    A term's key holds, from the highest bits down, its feature, its id or else its bag, and its own number.
    """

    def __init__(self, features: Sequence[tuple[int, Array, bool]], *, side_by_side: bool) -> None:
        """Each feature's first id among the call's, the bounds of its bags from there, and whether its rows travel."""
        counts = [len(bounds) - 1 for _, bounds, _ in features]
        starts = np.concatenate([first + bounds[:-1] for first, bounds, _ in features])
        lengths = np.concatenate([np.diff(bounds) for _, bounds, _ in features])
        numbers, bags = np.repeat(np.arange(len(counts)), counts), np.concatenate(list(map(np.arange, counts)))
        if side_by_side:
            starts, lengths, numbers, bags = (
                each.reshape(len(counts), -1).T.reshape(-1) for each in (starts, lengths, numbers, bags)
            )
        has_ids = np.array([is_chosen for *_, is_chosen in features])[numbers]
        lengths[~has_ids] = 1
        self.bounds = np.concatenate([[0], np.cumsum(lengths)])
        self.owners, own = np.repeat(np.arange(len(lengths)), lengths), np.arange(self.bounds[-1])
        self.features = numbers[self.owners]
        self.places = np.where(has_ids, starts - self.bounds[:-1], -self.bounds[:-1])[self.owners] + own  # of their ids
        self.id_shift, self.feature_shift = len(own).bit_length(), 63 - len(counts).bit_length()
        self._id_units = has_ids[self.owners].astype(np.int64) << self.id_shift
        self._rest = (numbers << self.feature_shift | np.where(has_ids, 0, bags) << self.id_shift)[self.owners] | own

    def keys(self, ids: Array) -> Array:
        """From the ids at its `places`."""
        keys: Array = ids * self._id_units
        keys += self._rest
        return keys


def _equal_bounds(bags: int, ids: int) -> Array:
    return np.arange(bags + 1) * (ids // max(1, bags))


@functools.lru_cache(maxsize=32)
def _terms_of_equal_bags(*features: tuple[int, int, int, bool], side_by_side: bool) -> _Terms:
    """Each feature's first id, its numbers of bags and of ids, and whether its rows travel. Steps repeat those."""
    bounded = [(first, _equal_bounds(bags, ids), is_chosen) for first, bags, ids, is_chosen in features]
    return _Terms(bounded, side_by_side=side_by_side)


def _terms_of(bags: Bags, numbers: Sequence[int], chosen: Sequence[bool]) -> _Terms:
    spans, side_by_side = bags.spans, len(numbers) == len(bags.widths) and not bags.is_flat
    features = [(spans.first_ids[n], spans.bags[n], spans.ids[n], own) for n, own in zip(numbers, chosen, strict=True)]
    if (offsets := bags.offsets) is None:
        return _terms_of_equal_bags(*features, side_by_side=side_by_side)
    bounded = [
        (
            first,
            np.append(offsets[spans.offsets_of(n)], ids) if spans.has_offsets[n] else _equal_bounds(count, ids),
            own,
        )
        for n, (first, count, ids, own) in zip(numbers, features, strict=True)
    ]
    return _Terms(bounded, side_by_side=side_by_side)


class _Width:
    """The features of one width, whose terms one sort groups by the row that travels."""

    def __init__(self, bags: Bags, numbers: Sequence[int]) -> None:
        self.numbers, self.width, self._sum = numbers, bags.widths[numbers[0]], bags.sum_segments
        chosen = [_has_fewer_rows(bags, number) for number in numbers]
        self._terms = terms = _terms_of(bags, numbers, chosen)

        def for_terms(values: Sequence[Any], others: Any) -> Array:
            """Their features' values, where those are chosen."""
            return np.array([values[n] if own else others for n, own in zip(numbers, chosen, strict=True)])[
                terms.features
            ]

        ids = bags.ids.take(terms.places)
        keys, self._bounds = terms.keys(ids), terms.bounds
        self._kept: Array | slice = slice(None)  # the terms that are no padding
        if max(bags.paddings) >= 0:
            self._kept = np.flatnonzero(ids != for_terms(bags.paddings, -1))
            keys, self._bounds = keys[self._kept], np.searchsorted(self._kept, terms.bounds)
        self._factors: Array | None = None
        if bags.weights is not None and any(itertools.compress(map(bags.is_weighted.__getitem__, numbers), chosen)):
            self._factors = np.where(for_terms(bags.is_weighted, False), bags.weights.take(terms.places), 1)
        if "mean" in bags.modes and (lengths := np.diff(self._bounds)).max(initial=0) > 1:
            is_mean = for_terms([mode == "mean" for mode in bags.modes], False)
            divisors = np.where(is_mean, np.maximum(lengths, 1)[terms.owners], 1)
            self._factors = ((1 if self._factors is None else self._factors) / divisors).astype(bags.dtype)

        keys.sort()
        self._order = keys & ((1 << terms.id_shift) - 1)
        keys >>= terms.id_shift
        is_bound = np.ones(len(keys) + 1, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_bound[1:-1])
        self._row_bounds = np.flatnonzero(is_bound)
        distinct, id_bits = keys[self._row_bounds[:-1]], terms.feature_shift - terms.id_shift
        cuts = np.searchsorted(distinct, np.arange(len(numbers) + 1) << id_bits).tolist()
        rows = (distinct & ((1 << id_bits) - 1))[:, None]
        self.features = [
            Feature(bags.tables[number], rows[low:high]) if is_chosen else bags.feature(number)
            for number, is_chosen, low, high in zip(numbers, chosen, cuts, cuts[1:], strict=False)
        ]
        self.pooled_rows, self.rows = len(self._bounds) - 1, len(distinct)

    def pool(self, rows: Array, out: Array) -> Array:
        picks = np.empty(len(self._terms.owners), np.int64)
        picks[self._order] = np.repeat(np.arange(self.rows), np.diff(self._row_bounds))
        return self._sum(rows, Segments(picks[self._kept], self._factors_of(self._kept), self._bounds), out)

    def sum_by_row(self, upstream: Array, out: Array) -> None:
        picks = self._terms.owners.take(self._order)
        if (
            sums := self._sum(upstream, Segments(picks, self._factors_of(self._order), self._row_bounds), out)
        ) is not out:
            out[...] = sums

    def _factors_of(self, terms: Array | slice) -> Array | None:
        return None if self._factors is None else self._factors[terms]


class Repeats:
    """`bags` is the flat call that takes the place of the `original`."""

    def __init__(self, original: Bags, widths: Sequence[_Width]) -> None:
        self._original, self._widths = weakref.proxy(original), widths
        self.bags = Bags([feature for each in widths for feature in each.features], is_flat=True)

    @classmethod
    def of(cls, bags: Bags) -> "Repeats | None":
        """None where that would save no bytes, or too few to be worth the work. A backward pass gets its forward's."""
        if bags not in _known:
            _known[bags] = cls._find(bags)
        return _known[bags]

    @classmethod
    def _find(cls, bags: Bags) -> "Repeats | None":
        elements = sum(count * width for count, width in zip(bags.spans.bags, bags.widths, strict=True))
        all_bags = sum(bags.spans.bags)
        key_bits = sum(
            n.bit_length() for n in (len(bags.widths), max(all_bags, *bags.heights), len(bags.ids) + all_bags)
        )
        is_alike = all(table.dtype == bags.dtype and table.shape[1] for table in bags.tables)
        is_large = elements * bags.dtype.itemsize >= LARGE_BYTES and len(bags.ids)
        if not (is_large and key_bits <= 63 and is_alike and bags.is_valid):
            return None
        by_width: dict[int, list[int]] = {}
        for number, width in enumerate(bags.widths):
            by_width.setdefault(width, []).append(number)
        repeats = cls(bags, [_Width(bags, numbers) for numbers in by_width.values()])
        return repeats if repeats.bags.shape[0] < elements else None

    def pool(self, flat: Array, out: Array) -> Array:
        """The original's output from that of `bags`, in `out` or in a new array like it."""
        for each, rows in zip(self._widths, self._rows_in(flat), strict=True):
            if len(self._widths) == 1 and not self._original.is_flat:
                return each.pool(rows, out.reshape(-1, each.width)).reshape(out.shape)
            pooled = each.pool(rows, np.empty((each.pooled_rows, each.width), out.dtype))
            for part in self._parts_of(each, out):
                part[...], pooled = pooled[: len(part)], pooled[len(part) :]
        return out

    def sum_by_row(self, upstream: Array, flat: Array) -> None:
        """Fill the upstream gradient of `bags` from the original's."""
        upstream = np.ascontiguousarray(upstream, flat.dtype)
        for each, rows in zip(self._widths, self._rows_in(flat), strict=True):
            source = upstream if len(self._widths) == 1 else np.concatenate(self._parts_of(each, upstream))
            each.sum_by_row(source.reshape(-1)[: each.pooled_rows * each.width].reshape(-1, each.width), rows)
        flat[sum(each.rows * each.width for each in self._widths) :] = 0

    def _rows_in(self, flat: Array) -> list[Array]:
        starts = itertools.accumulate([each.rows * each.width for each in self._widths], initial=0)
        return [
            flat[start : start + each.rows * each.width].reshape(each.rows, each.width)
            for each, start in zip(self._widths, starts, strict=False)
        ]

    def _parts_of(self, width: _Width, pooled: Array) -> list[Array]:
        parts = list(self._original.rows_in(pooled))
        return [parts[number] for number in width.numbers]
