"""Lookups in which each distinct row travels once, for a network. The client then pools rows and sums gradients."""

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array

from ._bags import Bags, Feature
from ._segments import Segments, sum_segments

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


class _Width:
    """The features of one width. The `chosen` ones travel as their distinct rows, and the others follow as they are.

    Bags are counted through those features in that order, and `places` has each one's row among the pooled rows.
    """

    def __init__(self, bags: Bags, numbers: Sequence[int]) -> None:
        spans, self.numbers, self.width = bags.spans, numbers, bags.widths[numbers[0]]
        chosen = [number for number in numbers if _has_fewer_rows(bags, number)]
        others = sorted(set(numbers).difference(chosen))
        order, counts = chosen + others, [spans.bags[number] for number in numbers]
        if len(numbers) == len(bags.widths) and not bags.is_flat:
            self._places = (np.array(order)[:, None] + np.arange(counts[0]) * len(numbers)).reshape(-1)
        else:
            first = dict(zip(numbers, itertools.accumulate(counts, initial=0), strict=False))
            self._places = np.concatenate([np.arange(first[each], first[each] + spans.bags[each]) for each in order])
        self.features: list[Feature] = []
        self._lengths = self._owners = self._order = self._firsts = np.empty(0, np.int64)
        self._factors: Array | None = None
        if chosen:
            self._group(bags, chosen)
        self._other_bags = len(self._places) - len(self._lengths)
        self.features += map(bags.feature, others)
        self.pooled_rows, self.rows = len(self._places), len(self._firsts) + self._other_bags

    def _group(self, bags: Bags, chosen: Sequence[int]) -> None:
        spans = bags.spans
        counts, sizes = [spans.bags[each] for each in chosen], [spans.ids[each] for each in chosen]
        lengths = np.repeat([size // count for size, count in zip(sizes, counts, strict=True)], counts)
        for number, first in zip(chosen, itertools.accumulate(counts, initial=0), strict=False):
            if spans.has_offsets[number] and bags.offsets is not None:
                starts = bags.offsets[spans.offsets_of(number)]
                lengths[first : first + len(starts)] = np.diff(starts, append=spans.ids[number])
        parts = [spans.ids_of(each) for each in chosen]
        ids, owners = np.concatenate([bags.ids[part] for part in parts]), np.repeat(np.arange(len(lengths)), lengths)
        factors = None
        if bags.weights is not None and any(bags.is_weighted[each] for each in chosen):
            factors = np.concatenate([bags.weights[part] for part in parts])

        # Ids of all these tables in one range, so that one sort groups them.
        bases = np.array(list(itertools.accumulate([bags.heights[each] for each in chosen], initial=0)))
        keys = ids + np.repeat(bases[:-1], sizes)
        if max(bags.paddings) >= 0:
            kept = ids != np.repeat([bags.paddings[each] for each in chosen], sizes)
            keys, owners, factors = keys[kept], owners[kept], None if factors is None else factors[kept]
            lengths = np.bincount(owners, minlength=len(lengths))
        if "mean" in bags.modes and lengths.max() > 1:
            divisors = np.where(np.repeat([bags.modes[each] == "mean" for each in chosen], counts), lengths, 1)
            factors = ((1 if factors is None else factors) / divisors[owners]).astype(bags.dtype)
        shift = len(keys).bit_length()
        keys <<= shift
        keys |= np.arange(len(keys))
        keys.sort()
        self._order = keys & ((1 << shift) - 1)
        keys >>= shift
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        self._firsts, self._lengths, self._owners, self._factors = np.flatnonzero(is_first), lengths, owners, factors

        distinct = keys[self._firsts]
        cuts = np.searchsorted(distinct, bases)
        rows = (distinct - np.repeat(bases[:-1], np.diff(cuts)))[:, None]
        for number, (low, high) in zip(chosen, itertools.pairwise(cuts.tolist()), strict=True):
            self.features.append(Feature(bags.tables[number], rows[low:high]))

    def pool(self, rows: Array, out: Array) -> None:
        terms, distinct = len(self._order), len(self._firsts)
        picks = np.empty(terms + self._other_bags, np.int64)
        picks[self._order] = np.repeat(np.arange(distinct), np.diff(self._firsts, append=terms))
        picks[terms:] = np.arange(distinct, self.rows)
        own = np.concatenate([self._lengths, np.ones(self._other_bags, np.int64)])
        starts, lengths = np.empty_like(own), np.empty_like(own)
        starts[self._places], lengths[self._places] = np.cumsum(own) - own, own
        sum_segments(rows, Segments(picks, self._with_ones(self._factors), starts, lengths), out)

    def sum_by_row(self, upstream: Array, out: Array) -> None:
        terms = len(self._order)
        picks = np.concatenate([self._places[self._owners[self._order]], self._places[len(self._lengths) :]])
        bounds = np.concatenate([self._firsts, np.arange(terms, len(picks) + 1)])
        factors = self._with_ones(None if self._factors is None else self._factors[self._order])
        sum_segments(upstream, Segments(picks, factors, bounds[:-1], np.diff(bounds)), out)

    def _with_ones(self, factors: Array | None) -> Array | None:
        return None if factors is None else np.concatenate([factors, np.ones(self._other_bags, factors.dtype)])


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
        keys = sum(bags.heights) << len(bags.ids).bit_length()
        is_alike = all(table.dtype == bags.dtype and table.shape[1] for table in bags.tables)
        if elements * bags.dtype.itemsize < LARGE_BYTES or keys >= 2**63 or not is_alike or not bags.is_valid:
            return None
        by_width: dict[int, list[int]] = {}
        for number, width in enumerate(bags.widths):
            by_width.setdefault(width, []).append(number)
        repeats = cls(bags, [_Width(bags, numbers) for numbers in by_width.values()])
        return repeats if repeats.bags.shape[0] < elements else None

    def pool(self, flat: Array, out: Array) -> None:
        """Fill the original's output from that of `bags`."""
        for each, rows in zip(self._widths, self._rows_in(flat), strict=True):
            if len(self._widths) == 1:
                each.pool(rows, out.reshape(-1)[: each.pooled_rows * each.width].reshape(-1, each.width))
                continue
            each.pool(rows, pooled := np.empty((each.pooled_rows, each.width), out.dtype))
            for part in self._parts_of(each, out):
                part[...], pooled = pooled[: len(part)], pooled[len(part) :]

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
