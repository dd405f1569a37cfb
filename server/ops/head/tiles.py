"""A head's logits, a tile at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lossd.server.kernels import Backend, DeviceArray, arithmetic_type
from lossd.server.ops.core.conversions import converted

FEW_ROWS = 64  # below which reading the weights takes longer than multiplying by them


class LogitTransform(NamedTuple):
    """From x = hidden·matrixᵀ + bias to the logits z that the softmax sees. dz/dx is `scale` times the `slope` z′."""

    scale: float = 1.0
    softcap: float = 0.0  # 0 is no cap

    def apply(self, xp: Any, x: DeviceArray) -> DeviceArray:
        """z, which may be written over x."""
        if self.scale != 1:
            x *= self.scale
        return xp.where(x == -np.inf, x, self.softcap * xp.tanh(x / self.softcap)) if self.softcap else x

    def slope(self, xp: Any, z: DeviceArray) -> DeviceArray | None:
        """None if it is 1 throughout."""
        return xp.maximum(1 - (z / self.softcap) ** 2, 0) if self.softcap else None


class Span(NamedTuple):
    """The classes that a slice works on."""

    classes: range
    transform: LogitTransform = LogitTransform()
    smoothing: float = 0.0
    adds: bool = False  # to the head's gradient, in place of writing it


class Tile(NamedTuple):
    classes: slice
    matrix: DeviceArray  # (classes, width): those rows of the head, as a factor
    logits: DeviceArray  # (rows, classes): z


def cuts(whole: range, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, whole.stop)) for start in whole[::step])


def factor_type(backend: Backend, hidden: np.dtype, matrix: np.dtype) -> np.dtype:
    return backend.factor_type(hidden) if hidden == matrix else arithmetic_type(hidden)


def aligned(length: int) -> int:
    """Rounded up to a multiple of 64, at which matrix products are fastest."""
    return max(1, -(-length // 64)) * 64


def tile_classes(backend: Backend, rows: int, width: int) -> int:
    """For few rows, a tile's weights must still be in cache for their second product."""
    return aligned(backend.tile_elements // max(1, rows if rows >= FEW_ROWS else max(rows, width)) - 63)


class Head:
    def __init__(
        self, backend: Backend, span: Span, matrix: DeviceArray, bias: DeviceArray | None, hidden: np.dtype
    ) -> None:
        self._backend, self._span, self._matrix, self._bias = backend, span, matrix, bias
        self.transform = span.transform
        self._real, self._factor_type = arithmetic_type(hidden), factor_type(backend, hidden, matrix.dtype)

    def as_factor(self, array: DeviceArray) -> DeviceArray:
        return converted(self._backend, array, self._factor_type)

    def factor_like(self, logits: DeviceArray, *, over: bool) -> DeviceArray:
        """Where to put a factor that is made from logits: over them, if that is allowed and they have its type."""
        fits = over and logits.dtype == self._factor_type
        return logits if fits else self._backend.xp.empty(logits.shape, self._factor_type)

    def tiles(self, hidden: DeviceArray) -> Iterator[Tile]:
        """The span, for a few hundred rows at most."""
        hidden, step = self.as_factor(hidden), tile_classes(self._backend, *hidden.shape)
        return (self.tile(hidden, classes) for classes in cuts(self._span.classes, step))

    def tile(self, hidden: DeviceArray, classes: slice) -> Tile:
        xp, matrix = self._backend.xp, self.as_factor(self._matrix[classes])
        logits = xp.empty((len(hidden), len(matrix)), self._real)
        self._backend.matmul(hidden, matrix.T, logits)
        if self._bias is not None:
            logits += self._bias[classes].astype(self._real)
        return Tile(classes, matrix, self.transform.apply(xp, logits))

    def soft_target(
        self, tile: Tile, weight: DeviceArray | None, probabilities: DeviceArray | None
    ) -> DeviceArray | None:
        """All but the label's term of the q in `Backend.row_softmax`, given the span's (rows, span) probabilities.

        It is (rows, classes), or (1, classes) if all rows have the same, or None if it is 0.
        """
        smoothing = self._span.smoothing
        if probabilities is None and not smoothing:
            return None
        part = self._backend.xp.full((1, len(tile.matrix)), smoothing / len(self._matrix), self._real)
        if probabilities is not None:
            part = part + (1 - smoothing) * probabilities[:, self.within(tile.classes)].astype(self._real)
        return part if weight is None else part * weight[tile.classes]

    def within(self, classes: slice) -> slice:
        return slice(classes.start - self._span.classes.start, classes.stop - self._span.classes.start)
