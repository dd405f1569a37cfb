"""An array with a class axis, seen as (outer, classes, inner) and cut into slices of whole positions."""

import math

import numpy as np

from lossd.protos.tensors import Array, Shape, Spec
from lossd.server.kernels import Backend
from lossd.server.ops.core.declaration import axis_from_front
from lossd.server.ops.core.stages import sizes

_POSITION_BYTES = 32  # beside its classes: a position's label, scale, loss and their temporaries
_SHORTEST_RUN = 64  # on the inner axis, so that slices seldom share a cache line


def class_axis(shape: Shape, axis: int, problems: list[str]) -> int | None:
    """The axis counted from the front, or None if the input has no such axis."""
    if not shape:
        problems.append("input is a scalar, but needs at least one axis, for the classes.")
        return None
    return axis_from_front(shape, axis, problems)


class Rows:
    """The cuts depend on the request alone, so its sums round the same way whatever else the server does."""

    def __init__(self, spec: Spec, axis: int, backend: Backend) -> None:
        shape = sizes(spec)
        axis %= len(shape)
        outer, classes, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.classes, self.positions, self._itemsize = classes, outer * inner, spec.dtype.itemsize
        self.by_class, self.by_position = (outer, classes, inner), (outer, 1, inner)

        position_bytes = classes * spec.dtype.itemsize + _POSITION_BYTES
        most = max(1, backend.slice_bytes // position_bytes)
        inner_step = inner if inner <= most else max(1, most // _SHORTEST_RUN) * _SHORTEST_RUN
        self._outer = range(0, outer, max(1, most // max(1, inner)))
        self._inner = range(0, inner, max(1, inner_step))
        self.slices = len(self._outer) * len(self._inner) if classes else 0
        self.slice_bytes = min(outer, self._outer.step) * min(inner, self._inner.step) * position_bytes
        # Each running slice may be held a few times over, in a type twice as wide.
        self.scratch_bytes = 4 * self.slice_bytes * min(self.slices, backend.workers)

    def corner(self, index: int) -> tuple[int, int]:
        """A slice's first position, on the outer and the inner axis."""
        down, right = divmod(index, len(self._inner))
        return self._outer[down], self._inner[right]

    def prefix_bytes(self, index: int) -> int:
        """Where a slice's last element ends in the array."""
        (outers, classes, inners), (outer, inner) = self.by_class, self.corner(index)
        last_row = min(outers, outer + self._outer.step) * classes - 1
        return (last_row * inners + min(inners, inner + self._inner.step)) * self._itemsize

    def cut(self, arrays: dict[str, Array], index: int) -> dict[str, Array]:
        """One slice of arrays that are shaped `by_class` or `by_position`."""
        if self.slices == 1:
            return arrays.copy()
        outer, inner = self.corner(index)
        window = np.s_[outer : outer + self._outer.step, :, inner : inner + self._inner.step]
        return {name: array[window] for name, array in arrays.items()}
