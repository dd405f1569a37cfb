"""Any call of embedding, embedding_bag or embedding_bags in one form: features, whose ids lie in one array."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from lossd.protos.bags import Spans, check_sizes
from lossd.protos.errors import InvalidArgument
from lossd.protos.indices import check_below, check_offsets
from lossd.protos.tensors import Array

from .calls import Call

_NO_IDS = np.empty(0, np.int64)


class Layout(NamedTuple):
    """All but the values. Each of the first seven has an item for each feature."""

    tables: tuple[str, ...]  # the inputs' names
    widths: tuple[int, ...]
    modes: tuple[str, ...]
    paddings: tuple[int, ...]  # or −1
    bags: tuple[int, ...]
    ids: tuple[int, ...]  # how many it has
    has_offsets: tuple[int, ...]
    is_flat: bool = True  # or else the features' pooled rows lie side by side

    @property
    def pooled_size(self) -> int:
        return sum(map(operator.mul, self.bags, self.widths))


@dataclass(eq=False)
class Features:
    """With checked values. Those with equal contents are equal."""

    layout: Layout
    ids: Array  # int64
    offsets: Array = field(default_factory=lambda: _NO_IDS)
    weights: Array | None = None
    end: int | None = None  # of the last bag, if ids follow that

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        arrays = self.ids, self.offsets, *([] if self.weights is None else [self.weights])
        digests = [(each.dtype, xxh3_128(np.ascontiguousarray(each).view(np.uint8).data).digest()) for each in arrays]
        return self.layout, self.end, *digests

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Features) and self._key == other._key

    def by_feature(self, values: Array) -> list[Array]:
        """Views of an array with an element for each id."""
        return np.split(values, np.cumsum(self.layout.ids[:-1], dtype=np.int64))

    def owners(self) -> tuple[Array, Array | None]:
        """Each id's bag, counted through all features, and which ids count, unless all do."""
        layout = self.layout
        if any(layout.has_offsets):
            owners, counts = _owners(layout, self.offsets), None
            if self.end is not None or not all(layout.bags):
                counts = np.repeat(np.array(layout.bags) > 0, layout.ids)
                counts[len(counts) if self.end is None else self.end :] = False
        else:
            owners, counts = _fixed_owners(layout), None
        if max(layout.paddings) >= 0:
            differs = self.ids != np.repeat(layout.paddings, layout.ids)
            counts = differs if counts is None else counts & differs
        return owners, counts


def _owners(layout: Layout, offsets: Array) -> Array:
    starts, first_id, first_offset = [], 0, 0
    for bags, ids, has_offsets in zip(layout.bags, layout.ids, layout.has_offsets, strict=True):
        own = offsets[first_offset : first_offset + bags] if has_offsets else np.arange(bags) * (ids // max(1, bags))
        starts.append(own + first_id)
        first_id, first_offset = first_id + ids, first_offset + bags * bool(has_offsets)
    lengths = np.diff(np.concatenate([[0], *starts, [first_id]]))  # the first is of the ids before any bag
    return np.repeat(np.arange(-1, len(lengths) - 1, dtype=np.int32 if len(lengths) < 2**31 else np.int64), lengths)


@functools.lru_cache(maxsize=4)
def _fixed_owners(layout: Layout) -> Array:
    return _owners(layout, _NO_IDS)


def single_rows(tables: Mapping[str, tuple[int, Array]]) -> Features:
    """A bag for each of some ids, given each table's width and ids."""
    (widths, ids), count = zip(*tables.values(), strict=True), len(tables)
    sizes = tuple(map(len, ids))
    layout = Layout(tuple(tables), widths, ("sum",) * count, (-1,) * count, sizes, sizes, (0,) * count)
    return Features(layout, np.concatenate(ids))


def features_of(call: Call) -> Features:
    try:
        return _of_many(call) if "sizes" in call.arrays else _of_one(call)
    except InvalidArgument as error:
        raise InvalidArgument(f"{call.op}: {error}") from None


def _shape(call: Call, table: str) -> tuple[int, int]:
    return call.specs[table].shape  # type: ignore[return-value]


def _of_one(call: Call) -> Features:
    ids, offsets, weights = (call.arrays.get(name) for name in ("input", "offsets", "per_sample_weights"))
    (height, width), padding, end = _shape(call, "weight"), call.attributes.get("padding_idx"), None
    assert ids is not None
    check_below("input", ids, height, f"weight has {height} rows")
    if call.op == "embedding":  # which reads the padding row as it is
        mode, bags, padding = "sum", ids.size, padding if "grad_output" in call.arrays else None
    else:
        mode, bags = call.attributes.get("mode", "mean").lower(), len(ids)
    if offsets is not None:
        check_offsets(offsets, len(ids))
        if call.attributes.get("include_last_offset"):
            offsets, end = offsets[:-1], int(offsets[-1])
        bags = len(offsets)
    paddings = (-1 if padding is None else padding % height,)
    layout = Layout(("weight",), (width,), (mode,), paddings, (bags,), (ids.size,), (offsets is not None,))
    starts = _NO_IDS if offsets is None else offsets.astype(np.int64)
    return Features(layout, _flat_ids(ids), starts, None if weights is None else weights.reshape(-1), end)


def _flat_ids(ids: Array) -> Array:
    return np.ascontiguousarray(ids, np.int64).reshape(-1)


def _of_many(call: Call) -> Features:
    arrays, attributes = call.arrays, call.attributes
    bags, lengths = map(tuple, arrays["sizes"].T.tolist())
    tables = tuple(f"weight_{number}" for number in _listed(attributes.get("tables", range(len(bags))), len(bags)))
    heights, widths = zip(*[_shape(call, table) for table in tables], strict=True)
    modes = attributes.get("mode", "sum").lower().replace(" ", "").split(",")
    each = modes, attributes.get("padding_idx", -1), attributes.get("has_offsets", 0)
    modes, paddings, has_offsets = (_listed(values, len(bags)) for values in each)
    layout = Layout(tables, widths, modes, paddings, bags, lengths, has_offsets, "flat_size" in attributes)
    ids, offsets = _flat_ids(arrays["input"]), _flat_ids(arrays.get("offsets", _NO_IDS))
    spans = _checked_spans(
        layout, heights, len(ids), len(offsets), attributes.get("flat_size"), attributes.get("batch_size")
    )
    if not spans.admit(ids, offsets):
        spans.explain(arrays["input"], arrays.get("offsets", offsets))
    weights = arrays["per_sample_weights"][: spans.all_ids] if "per_sample_weights" in arrays else None
    return Features(layout, ids[: spans.all_ids], offsets[: spans.all_offsets], weights)


def _listed(values: Any, count: int) -> tuple[Any, ...]:
    """An attribute that has one value, or one for each feature."""
    given: Sequence[Any] = [values] if isinstance(values, int) else values
    return tuple(given) * (count // len(given))


@functools.lru_cache(maxsize=64)
def _checked_spans(
    layout: Layout, heights: tuple[int, ...], ids: int, offsets: int, flat_size: int | None, batch_size: int | None
) -> Spans:
    check_sizes(layout.bags, layout.ids, layout.has_offsets, batch_size)
    spans = Spans(layout.bags, layout.ids, layout.has_offsets, heights)
    spans.check_lengths(ids, offsets, flat_size, layout.pooled_size)
    return spans
