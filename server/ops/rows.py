"""An array with a class axis, seen as (outer, classes, inner) and cut into slices of whole positions."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protos.tensors import Array, Shape
from ..kernels import Backend

_POSITION_BYTES = 32  # beside its classes: a position's label, scale, loss and their temporaries
_SHORTEST_RUN = 64  # on the inner axis, so that slices seldom share a cache line

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def arithmetic_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT64 if dtype == _FLOAT64 else _FLOAT32


def class_axis(shape: Shape, axis: int, problems: list[str]) -> int | None:
    """The axis counted from the front, or None if the input has no such axis."""
    rank = len(shape)
    if rank == 0:
        problems.append("input is a scalar, but needs at least one axis, for the classes.")
    elif not -rank <= axis < rank:
        problems.append(f"axis is {axis}, but input {shape} needs one from {-rank} to {rank - 1}.")
    else:
        return axis % rank
    return None


@dataclass(frozen=True, slots=True)
class Rows:
    """The cuts depend on the request alone, so its sums round the same way whatever else the server does."""

    outer: int
    classes: int
    inner: int
    outer_step: int
    inner_step: int
    slices: int
    slice_bytes: int

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(shape: tuple[Any, ...], axis: int, itemsize: int, backend: Backend) -> "Rows":
        axis %= len(shape)
        outer, classes, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if not outer * classes * inner:
            return Rows(outer, classes, inner, 1, 1, 0, 0)
        position_bytes = classes * itemsize + _POSITION_BYTES
        positions = max(1, backend.slice_bytes // position_bytes)
        inner_step = min(inner, max(1, positions // _SHORTEST_RUN) * _SHORTEST_RUN)
        outer_step = min(outer, max(1, positions // inner))
        inner_step = inner if inner <= positions else inner_step
        slices = -(-outer // outer_step) * -(-inner // inner_step)
        return Rows(
            outer, classes, inner, outer_step, inner_step, slices, outer_step * inner_step * position_bytes
        )

    def by_class(self, array: Array) -> Array:
        return array.reshape(self.outer, self.classes, self.inner)

    def by_position(self, array: Array) -> Array:
        return array.reshape(self.outer, 1, self.inner)

    def cut(self, arrays: dict[str, Array], index: int) -> dict[str, Array]:
        """One slice of arrays that `by_class` or `by_position` shaped."""
        if self.slices == 1:
            return arrays.copy()
        down, right = divmod(index, -(-self.inner // self.inner_step))
        outer = slice(down * self.outer_step, (down + 1) * self.outer_step)
        inner = slice(right * self.inner_step, (right + 1) * self.inner_step)
        return {name: array[outer, :, inner] for name, array in arrays.items()}

    def scratch_bytes(self, backend: Backend) -> int:
        """Each running slice may be held a few times over, in a type twice as wide."""
        return 4 * self.slice_bytes * min(self.slices, backend.workers)
