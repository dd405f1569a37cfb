"""A resident parameter's gradient so far, as it stands among the results of a call that adds to it."""

import abc
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray

_NO_ROWS = np.empty(0, np.int64)


class DenseSum(abc.ABC):
    @abc.abstractmethod
    def open(self) -> DeviceArray:
        """The array, for an op that has checked its values and is about to add to it."""


class RowSums:
    """The gradient of a table from one rank's lookups: values[k] is the sum for rows[k], for each k below `count`.

    Before its first `yield` an op says how many rows to `expect`. There is room for them from its first stage on.
    """

    __slots__ = "count", "dtype", "expected", "height", "index", "is_indexed", "needed", "rows", "values", "width"

    def __init__(self, height: int, width: int, dtype: np.dtype[Any]) -> None:
        self.height, self.width, self.dtype = height, width, dtype
        self.rows = self.index = _NO_ROWS  # as in `Backend.assign_slots`
        self.values: DeviceArray = None
        self.count = self.expected = 0
        self.needed = 0  # the most rows that it has needed room for since it was cleared
        self.is_indexed = False

    def expect(self, rows: int) -> None:
        self.expected += rows

    def assign(self, backend: Backend, distinct: Array) -> Array:
        """The slots of these rows, of which new ones hold zeros. For a kernel."""
        slots, before = np.empty(len(distinct), np.int64), self.count
        self.count = backend.assign_slots(self.rows, self.index, before, self.is_indexed, distinct, slots)
        self.is_indexed = before > 0
        self.values[before : self.count] = 0
        return slots

    def release(self) -> None:
        """Its arrays, while it has no rows."""
        self.rows, self.index, self.values = _NO_ROWS, _NO_ROWS, None

    def clear(self) -> None:
        self.count, self.needed, self.is_indexed = 0, 0, False
