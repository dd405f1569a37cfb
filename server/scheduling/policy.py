"""Which work runs next. Plain bookkeeping: no threads, no clock and no arrays."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence

from .task import BatchGroup


class WorkQueue[Item: Hashable]:
    """Small requests leave in batches, in order of arrival. Large ones leave a slice at a time, in rotation.

    The two kinds take turns, so a small request waits for one slice at most, and a large one never starves.
    Nothing is held back to fill a batch: a batch is what queued while the device was busy.
    A slice takes along the same slice of others in its BatchGroup.
    """

    def __init__(self, batch_cost: int) -> None:
        self._batch_cost = batch_cost
        self._small: OrderedDict[Item, int] = OrderedDict()  # with the cost of each
        self._large: OrderedDict[Item, Sequence[int]] = OrderedDict()  # with the slices that each has left
        self._groups: dict[Item, BatchGroup] = {}
        self._small_went_last = False
        self.small_cost = 0

    def __bool__(self) -> bool:
        return bool(self._small or self._large)

    def __contains__(self, item: Item) -> bool:
        return item in self._small or item in self._large

    def only_item(self) -> Item | None:
        """If there is just one."""
        return next(iter(self._small or self._large)) if len(self._small) + len(self._large) == 1 else None

    def add(self, item: Item, slices: int, slice_cost: int, batch_group: BatchGroup | None = None) -> None:
        if slices == 1 and slice_cost <= self._batch_cost:
            self._small[item] = slice_cost
            self.small_cost += slice_cost
        else:
            self._large[item] = range(slices)
            if batch_group:
                self._groups[item] = batch_group

    def extend(self, item: Item, slices: range) -> None:
        """Add some slices of a large request, whether or not its earlier ones have left."""
        self._large[item] = [*self._large.get(item, ()), *slices]

    def remove(self, item: Item) -> None:
        self.small_cost -= self._small.pop(item, 0)
        self._large.pop(item, None)
        self._groups.pop(item, None)

    def take(self) -> list[tuple[Item, int]]:
        """The next batch, as requests with a slice of each."""
        self._small_went_last = bool(self._small) and not (self._large and self._small_went_last)
        if self._small_went_last or not self._large:
            return self.take_small()
        first, slices = next(iter(self._large.items()))
        batch = [(item, slices[0]) for item in (first, *self._companions(first, slices[0]))]
        for item, index in batch:
            left = self._large.pop(item)
            if len(left) == 1:
                self._groups.pop(item, None)
            else:
                self._large[item] = left[1:] if left[0] == index else [each for each in left if each != index]
        return batch

    def _companions(self, first: Item, index: int) -> Iterator[Item]:
        if batch_group := self._groups.get(first):
            free = 1 - batch_group.share
            for item, (key, share) in self._groups.items():
                if item != first and key == batch_group.key and share <= free and index in self._large[item]:
                    free -= share
                    yield item

    def take_small(self) -> list[tuple[Item, int]]:
        batch, total = [], 0
        while self._small and total + next(iter(self._small.values())) <= self._batch_cost:
            item, cost = self._small.popitem(False)
            batch.append((item, 0))
            total += cost
        self.small_cost -= total
        return batch
