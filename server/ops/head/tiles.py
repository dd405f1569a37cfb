"""A head's logits, a tile at a time."""

import abc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lossd.server.kernels import Backend, DeviceArray, arithmetic_type
from lossd.server.ops.core.conversions import converted

from .transform import LogitTransform, normalized

FEW_ROWS = 64  # below which reading the weights takes longer than multiplying by them

type DeviceArrays = Mapping[str, DeviceArray]


def cuts(whole: range, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, whole.stop)) for start in whole[::step])


def aligned(length: int) -> int:
    """Rounded up to a multiple of 64, at which matrix products are fastest."""
    return max(1, -(-length // 64)) * 64


def tile_classes(backend: Backend, rows: int, width: int) -> int:
    """For few rows, a tile's weights must still be in cache for their second product."""
    return aligned(backend.tile_elements // max(1, rows if rows >= FEW_ROWS else max(rows, width)) - 63)


def factor_type(backend: Backend, transform: LogitTransform, hidden: np.dtype, matrix: np.dtype) -> np.dtype:
    """A narrow type serves only factors that are exact in it."""
    return backend.factor_type(hidden) if hidden == matrix and not transform.cosine else arithmetic_type(hidden)


def as_factor(backend: Backend, transform: LogitTransform, rows: DeviceArray, dtype: np.dtype) -> DeviceArray:
    """Hidden states or rows of the head, ready to be multiplied."""
    rows = converted(backend, rows, dtype)
    return normalized(backend.xp, rows) if transform.cosine else rows


@dataclass(frozen=True, eq=False)
class SavedProducts:
    """hidden·matrixᵀ, as a first pass leaves it for the second: in panels of classes, so tiles are contiguous."""

    elements: DeviceArray
    is_filled: bool
    rows: int
    panel: int  # classes
    first_row: int = 0

    @staticmethod
    def panel_for(backend: Backend, classes: int) -> int:
        """About equal ones, which threads can share out evenly."""
        count, multiple = math.ceil(classes * backend.tile_rows / backend.tile_elements), 2 * backend.units
        return aligned(math.ceil(classes / multiple / max(1, math.ceil(count / multiple))))

    def from_row(self, row: int) -> Self:
        return replace(self, first_row=row)

    def tile(self, rows: int, classes: slice) -> DeviceArray:
        width = classes.stop - classes.start
        start = classes.start * self.rows + self.first_row * width
        return self.elements[start : start + rows * width].reshape(rows, width)


class Span(NamedTuple):
    """The classes that a slice works on."""

    classes: range
    saved: SavedProducts | None = None

    def within(self, classes: slice) -> slice:
        return slice(classes.start - self.classes.start, classes.stop - self.classes.start)


class Labels:
    """Where in a tile each row's label lies, if it does. Nothing here waits for the device."""

    def __init__(self, xp: Any, labels: DeviceArray, classes: slice) -> None:
        self._xp, self.are_here = xp, (labels >= classes.start) & (labels < classes.stop)
        self._places = xp.arange(len(labels)), xp.where(self.are_here, labels - classes.start, 0)

    def read(self, tile: DeviceArray) -> DeviceArray:
        return tile[self._places]

    def write(self, tile: DeviceArray, values: DeviceArray) -> None:
        tile[self._places] = self._xp.where(self.are_here, values, tile[self._places])


class Tile(abc.ABC):
    """The `logits` z of some rows by some `classes`, in whose numbering `labels` are. Its maker then calls `transform`.

    `log_q` is subtracted last. The logits are `is_saved` while they are the saved products themselves.
    """

    label_slope: DeviceArray = None  # (rows): the margins' slope, or 0 if the label is elsewhere

    def __init__(
        self,
        backend: Backend,
        classes: slice,
        labels: DeviceArray,
        rows: int,
        real: np.dtype,
        saved: SavedProducts | None,
    ) -> None:
        self._backend, self.classes, self.labels, self.is_saved = backend, classes, labels, bool(saved)
        self.logits = (
            saved.tile(rows, classes) if saved else backend.xp.empty((rows, classes.stop - classes.start), real)
        )
        self.factor_type = real

    def transform(self, transform: LogitTransform, bias: DeviceArray | None, log_q: DeviceArray | None) -> None:
        xp, self._transform = self._backend.xp, transform
        if self.is_saved and (bias is not None or log_q is not None or transform._replace(cosine=False) != _IDENTITY):
            self.logits, self.is_saved = self.logits.copy(), False
        if bias is not None:
            self.logits += bias.astype(self.logits.dtype)
        if transform.margin or transform.angular_margin:
            self._labels = Labels(xp, self.labels, self.classes)
            cosines, slopes = transform.with_margins(xp, self._labels.read(self.logits))
            self._labels.write(self.logits, cosines)
            self.label_slope = xp.where(self._labels.are_here, slopes, 0)
        self.logits = transform.apply(xp, self.logits)
        if log_q is not None:
            self.logits -= log_q.astype(self.logits.dtype, copy=False)

    def cap_slope(self) -> DeviceArray | None:
        """Take it before the logits are written over."""
        return self._transform.slope(self._backend.xp, self.logits)

    def times_slope(self, terms: DeviceArray, cap_slope: DeviceArray | None) -> DeviceArray:
        """terms·z′, which may be written over `terms`. Those may be one row that stands for all."""
        if cap_slope is not None:
            terms = terms.astype(cap_slope.dtype, copy=False) * cap_slope
        if self.label_slope is not None:
            if len(terms) < len(self.logits):
                terms = terms + self._backend.xp.zeros(self.logits.shape, terms.dtype)
            self._labels.write(terms, self._labels.read(terms) * self.label_slope)
        return terms

    def room_for_factor(self, *, over: bool, dtype: np.dtype | None = None) -> DeviceArray:
        """For an array that is made from the logits: over them, if that is allowed and they have its type."""
        dtype = self.factor_type if dtype is None else dtype
        fits = over and not self.is_saved and self.logits.dtype == dtype
        return self.logits if fits else self._backend.xp.empty(self.logits.shape, dtype)

    @abc.abstractmethod
    def add_rows(self, weights: DeviceArray, out: DeviceArray) -> None:
        """Add the head's rows, by weights in the shape of the logits, to a real (rows, width) array."""


_IDENTITY = LogitTransform()


class Head:
    """The classes that all positions share, from a kernel's `matrix` (classes, width) and `bias` (classes).

    With `negatives`, which are distinct, it has only those rows, less their `negative_log_q`.
    """

    def __init__(self, backend: Backend, transform: LogitTransform, arrays: DeviceArrays) -> None:
        self.backend, self.transform, self.real = backend, transform, arithmetic_type(arrays["hidden"].dtype)
        self._matrix, self._bias = arrays["matrix"], arrays.get("bias")
        self._negatives, self._log_q = arrays.get("negatives"), arrays.get("negative_log_q")
        self.factor_type = factor_type(backend, transform, arrays["hidden"].dtype, self._matrix.dtype)
        self._hidden = arrays["hidden"]
        self._labels = arrays.get("labels" if self._negatives is None else "hits")

    def tiles(self, span: Span) -> Iterator[Tile]:
        """For a few hundred rows at most."""
        step = span.saved.panel if span.saved else tile_classes(self.backend, *self._hidden.shape)
        hidden = self.hidden(rows := slice(None))
        for classes in cuts(span.classes, step):
            yield self.tile(rows, hidden, classes, self.rows(classes), span.saved)

    def hidden(self, rows: slice) -> DeviceArray:
        return as_factor(self.backend, self.transform, self._hidden[rows], self.factor_type)

    def rows(self, classes: slice) -> DeviceArray:
        return as_factor(self.backend, self.transform, self._of_classes(self._matrix, classes), self.factor_type)

    def tile(
        self, rows: slice, hidden: DeviceArray, classes: slice, matrix: DeviceArray, saved: SavedProducts | None
    ) -> Tile:
        """Of those rows and classes, whose factors are `hidden` and `matrix`."""
        xp, labels = self.backend.xp, None if self._labels is None else self._labels[rows]
        own = labels if self._negatives is None else xp.full(len(hidden), -1, np.int64)
        tile = _ProductTile(self.backend, classes, own, len(hidden), self.real, saved)
        tile.matrix, tile.factor_type = matrix, self.factor_type
        if not (saved and saved.is_filled):
            self.backend.matmul(hidden, matrix.T, tile.logits)
        bias = None if self._bias is None else self._of_classes(self._bias, classes)
        if self._negatives is None:
            tile.transform(self.transform, bias, None)
        else:
            log_q = None if self._log_q is None else self._log_q[classes]
            tile.transform(self.transform._replace(margin=0.0, angular_margin=0.0), bias, log_q)
            Labels(xp, labels, classes).write(tile.logits, -np.inf)  # a position's own target is no negative of it
        return tile

    def _of_classes(self, array: DeviceArray, classes: slice) -> DeviceArray:
        return array[classes] if self._negatives is None else array.take(self._negatives[classes], axis=0)


class _ProductTile(Tile):
    matrix: DeviceArray

    def add_rows(self, weights: DeviceArray, out: DeviceArray) -> None:
        self._backend.matmul(converted(self._backend, weights, self.factor_type), self.matrix, out, add=True)
