"""Arrays that calls have left for later ones, and that are dropped as soon as anything else needs their memory."""

from collections.abc import Hashable
from typing import Any


class SpareArrays:
    """For use on the event loop only."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, Any] = {}  # the oldest first
        self.nbytes = 0
        self.in_use = 0  # the bytes of such arrays that running calls have, which cannot be dropped

    def put(self, key: Hashable, array: Any) -> None:
        self.take(key)
        self._arrays[key] = array
        self.nbytes += array.nbytes

    def take(self, key: Hashable) -> Any:
        """None if there is no such array."""
        array = self._arrays.pop(key, None)
        self.nbytes -= 0 if array is None else array.nbytes
        return array

    def shrink_to(self, nbytes: int) -> None:
        while self._arrays and self.nbytes > nbytes:
            self.take(next(iter(self._arrays)))
