"""Lookups as the op embedding_bags takes them: many features' ids in one array."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.bags import MODES, Spans
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import FLOATS, Array

from ._arrays import as_array
from ._handles import Handle, distinct
from ._headers import call_request
from ._segments import SumSegments, sum_segments
from ._transports.base import Request

OP = "embedding_bags"

type Table = Handle | Array

_SIGNIFICANT_BITS = 5  # of a padded length


class Feature(NamedTuple):
    """The bags that are looked up in one table."""

    table: Table
    ids: Array  # (bags, length), or a vector
    offsets: Array | None = None  # where each bag starts in that vector
    weights: Array | None = None
    mode: str = "sum"
    padding: int = -1  # for none


def padded(length: int) -> int:
    """Lengths that vary a little become a few, so that their calls repeat their headers and reuse their plans."""
    return length + -length % (1 << max(0, length.bit_length() - _SIGNIFICANT_BITS))


def _frozen(array: Array) -> Array:
    """An engine in process then needs no copy of its own."""
    array.setflags(write=False)
    return array


def _joined(parts: Sequence[Array], length: int, dtype: np.dtype[Any]) -> Array:
    joined = np.empty(padded(length), dtype)
    joined[length:] = 0
    np.concatenate(parts, axis=None, out=joined[:length], casting="unsafe")
    return _frozen(joined)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _same_or_each(values: Sequence[Any]) -> tuple[Any, ...]:
    return (values[0],) if values.count(values[0]) == len(values) else tuple(values)


@functools.lru_cache(maxsize=1024)
def _spans(*counts: tuple[int, ...]) -> tuple[Spans, Array]:
    return Spans(*counts), _frozen(np.array(counts[:2], np.int64).T.copy())


@functools.cache
def table_name(number: int) -> str:
    return f"weight_{number}"


class Bags:
    """A copy of some features. Their pooled rows lie side by side or, if `is_flat`, one feature after another."""

    sum_segments: SumSegments = staticmethod(
        sum_segments
    )  # for sums that the client makes. The adapter has a faster one

    def __init__(self, features: Sequence[Feature], *, is_flat: bool = False) -> None:
        self.tables, ids, offsets, weights, self.modes, self.paddings = zip(*features, strict=True)
        self.is_flat, self.dtype = is_flat, _native(self.tables[0].dtype)
        self.heights, self.widths = zip(*[table.shape for table in self.tables], strict=True)
        bags = tuple([len(each if starts is None else starts) for each, starts in zip(ids, offsets, strict=True)])
        has_offsets = tuple([each is not None for each in offsets])
        self.spans, self._sizes = _spans(bags, tuple([each.size for each in ids]), has_offsets, self.heights)
        self.ids = _joined(ids, self.spans.all_ids, np.dtype(np.int64))
        self.offsets = self.weights = None
        if any(has_offsets):
            given = [each for each in offsets if each is not None]
            self.offsets = _joined(given, self.spans.all_offsets, np.dtype(np.int64))
        self.is_weighted = [each is not None for each in weights]
        if any(self.is_weighted):
            factors = [np.ones(own.size) if each is None else each for own, each in zip(ids, weights, strict=True)]
            self.weights = _joined(factors, self.spans.all_ids, np.dtype("f8" if self.dtype == "f8" else "f4"))
        self.shape: tuple[int, ...] = (bags[0], sum(self.widths))
        if is_flat:
            self.shape = (padded(sum(map(operator.mul, bags, self.widths))),)

    @functools.cached_property
    def is_valid(self) -> bool:
        """Whether the server will take its ids and offsets."""
        return self.spans.admit(self.ids, self.ids[:0] if self.offsets is None else self.offsets)

    def check_values(self) -> None:
        """Raises what the server would."""
        if not self.is_valid:
            self.spans.explain(self.ids, self.ids[:0] if self.offsets is None else self.offsets, f"{OP}: ")

    def feature(self, number: int) -> Feature:
        spans, ids = self.spans, self.spans.ids_in(number, self.ids)
        offsets = (
            self.offsets[spans.offsets_of(number)] if self.offsets is not None and spans.has_offsets[number] else None
        )
        weights = self.weights[spans.ids_of(number)] if self.weights is not None and self.is_weighted[number] else None
        return Feature(self.tables[number], ids, offsets, weights, self.modes[number], self.paddings[number])

    def rows_in(self, pooled: Array) -> Iterator[Array]:
        """Each feature's (bags, width) part of an array of `shape`."""
        start = 0
        for bags, width in zip(self.spans.bags, self.widths, strict=True):
            yield (
                pooled[start : start + bags * width].reshape(bags, width)
                if self.is_flat
                else pooled[:, start : start + width]
            )
            start += bags * width if self.is_flat else width

    @functools.cached_property
    def _arguments(self) -> tuple[dict[str, Table], dict[str, Any]]:
        """The op's tables by name, and its attributes."""
        numbers: dict[int, int] = {}
        chosen = tuple([numbers.setdefault(id(table), len(numbers)) for table in self.tables])
        attributes = {
            "tables": None if len(numbers) == len(chosen) else chosen,
            "mode": ",".join(_same_or_each(self.modes)),
            "padding_idx": _same_or_each(self.paddings),
            "has_offsets": tuple(map(int, _same_or_each(self.spans.has_offsets))),
            "flat_size" if self.is_flat else "batch_size": self.shape[0],
        }
        return dict(zip(map(table_name, chosen), self.tables, strict=True)), attributes

    def trainable(self) -> list[Handle]:
        return distinct(each for each in self.tables if type(each) is Handle and each.trainable)

    def named_tables(self) -> dict[str, Table]:
        return self._arguments[0]

    def arguments(self) -> dict[str, Any]:
        """The op's inputs and attributes."""
        return self._inputs() | self._arguments[1]

    def request(self, upstream: Array | None = None, wanted: tuple[str, ...] = (), *, narrow: bool = False) -> Request:
        """Forward, or with `upstream` Backward. With `narrow`, integers that fit 32 bits are sent so."""
        inputs = self._inputs()
        if upstream is not None:
            inputs["grad_output"] = upstream
        if narrow and self.is_valid and max(len(self.ids), *self.heights) < 2**31:
            inputs |= {name: inputs[name].astype(np.int32) for name in ("input", "offsets") if name in inputs}
        method = pb.METHOD_FORWARD if upstream is None else pb.METHOD_BACKWARD
        return call_request(method, OP, inputs, self._arguments[1], wanted)

    def _inputs(self) -> dict[str, Any]:
        optional = {"offsets": self.offsets, "per_sample_weights": self.weights}
        given = {name: array for name, array in optional.items() if array is not None}
        return {"input": self.ids, "sizes": self._sizes, **self._arguments[0], **given}


def bags_of(inputs: Any, tables: Any, mode: Any = "sum", padding_idx: Any = None) -> Bags:
    """From the arguments of `Client.embedding_bags`."""
    if type(inputs) is Bags:
        return inputs
    try:
        if not isinstance(inputs, list | tuple) or not inputs:
            raise InvalidArgument(f"inputs must be a list with an item for each feature; got {quoted(inputs)}.")
        count = len(inputs)
        if not isinstance(tables, list | tuple) or len(tables) != count:
            raise InvalidArgument(
                f"tables must be a list with a table for each of the {count} inputs; got {quoted(tables)}."
            )
        each = inputs, tables, _for_each("mode", mode, count), _for_each("padding_idx", padding_idx, count)
        bags = Bags(list(map(_numbered_feature, range(count), *each)))
        sizes = bags.spans.bags
        if sizes.count(sizes[0]) < count:
            other = next(number for number, size in enumerate(sizes) if size != sizes[0])
            raise InvalidArgument(
                f"feature {other} has {sizes[other]} bags, but feature 0 has {sizes[0]}. All need one batch size."
            )
    except InvalidArgument as error:
        raise InvalidArgument(f"{OP}: {error}") from None
    return bags


def _for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise InvalidArgument(f"{name} has {len(values)} values, but needs one, or one for each of the {count} inputs.")
    return values


def _numbered_feature(number: int, given: Any, table: Any, mode: Any, padding_idx: Any) -> Feature:
    try:
        if isinstance(given, tuple):
            if len(given) not in (2, 3):
                raise InvalidArgument(
                    f"a tuple must be (ids, offsets) or (ids, offsets, per_sample_weights); got {quoted(given)}."
                )
            return _feature(table, mode, padding_idx, *given)
        return _feature(table, mode, padding_idx, given)
    except InvalidArgument as error:
        raise InvalidArgument(f"in feature {number}, {error}") from None


def _feature(table: Any, mode: Any, padding_idx: Any, ids: Any, offsets: Any = None, weights: Any = None) -> Feature:
    if type(table) is not Handle:
        table = as_array("table", table, "float")
    if len(table.shape) != 2:
        raise InvalidArgument(f"the table has shape {table.shape}, but needs the 2 axes (rows, width).")
    if mode not in MODES and (mode := str(mode).lower()) not in MODES:
        raise InvalidArgument(f"mode is {quoted(mode)}, but must be one of {', '.join(map(repr, MODES))}.")
    ids = _integers("ids", ids)
    if offsets is None and ids.ndim != 2:
        raise InvalidArgument(f"ids has shape {ids.shape}, but needs the 2 axes (bags, length), or else offsets.")
    if offsets is not None and (ids.ndim, (offsets := _integers("offsets", offsets)).ndim) != (1, 1):
        raise InvalidArgument(f"ids has shape {ids.shape} and offsets {offsets.shape}, but each needs 1 axis.")
    if weights is not None:
        weights = as_array("per_sample_weights", weights, "float")
        if mode != "sum":
            raise InvalidArgument(f"per_sample_weights need the mode 'sum', but it is {mode!r}.")
        if weights.shape != ids.shape or _native(weights.dtype) not in FLOATS:
            raise InvalidArgument(
                f"per_sample_weights is {weights.dtype} of shape {weights.shape}, but must be float of {ids.shape}."
            )
    return Feature(table, ids, offsets, weights, mode, -1 if padding_idx is None else _row(padding_idx, table.shape[0]))


def _integers(name: str, given: Any) -> Array:
    array = given if type(given) is np.ndarray else as_array(name, given, "integer")
    if array.dtype.kind not in "iu":
        raise InvalidArgument(f"{name} is {array.dtype}, but must be integer.")
    return array


def _row(padding_idx: Any, rows: int) -> int:
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__") or not -rows <= padding_idx < rows:
        raise InvalidArgument(
            f"padding_idx is {quoted(padding_idx)}, but must be an integer from {-rows} to {rows - 1}."
        )
    return operator.index(padding_idx) % rows


_NEUTRAL = {"max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False}


def single_lookup(op: str, arguments: Mapping[str, Any], *, is_backward: bool) -> tuple[Bags, tuple[int, ...]] | None:
    """A call of embedding or embedding_bag on a resident table as one feature, and the shape of its output.

    None for any other call, for options that only those ops have, and for bad input, which they then explain.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    table, ids, padding_idx = given.pop("weight", None), given.pop("input", None), given.pop("padding_idx", None)
    if op not in ("embedding", "embedding_bag") or type(table) is not Handle:
        return None
    if 0 in table.shape or table.dtype not in FLOATS:
        return None
    if (
        type(given.get("sparse")) is bool and str(given.get("mode")).lower() != "max"
    ):  # a resident gradient has one form
        del given["sparse"]
    try:
        ids = _integers("input", ids)
        if op == "embedding":
            feature, positions = _feature(table, "sum", padding_idx, ids.reshape(-1, 1)), ids.shape
            feature = feature if is_backward else feature._replace(padding=-1)  # the padding row is read as it is
        else:
            offsets, weights = given.pop("offsets", None), given.pop("per_sample_weights", None)
            feature = _feature(table, given.pop("mode", "mean"), padding_idx, ids, offsets, weights)
            if given.get("include_last_offset") is True and feature.offsets is not None:
                if (
                    not len(feature.offsets)
                    or feature.offsets[-1] != len(ids)
                    or (len(feature.offsets) == 1 and len(ids))
                ):
                    return None
                feature = feature._replace(offsets=feature.offsets[:-1])
            if type(given.get("include_last_offset")) is bool:
                del given["include_last_offset"]
            positions = (len(ids if feature.offsets is None else feature.offsets),)
    except InvalidArgument:
        return None
    if any(type(value) not in (bool, int, float) or _NEUTRAL.get(name) != value for name, value in given.items()):
        return None
    bags = Bags([feature])
    return (bags, (*positions, table.shape[1])) if bags.is_valid else None
