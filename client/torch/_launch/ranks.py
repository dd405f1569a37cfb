"""What the ranks of a job tell each other while they start its shards."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch.distributed as distributed

from lossd.client._environment import variable
from lossd.protos.errors import InvalidArgument, LossdError

_PATIENCE = datetime.timedelta(minutes=30)  # a first start compiles kernels, and `--load` may read much


class Ranks:
    """All of the job's, or just this process outside of one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.count = (distributed.get_rank(), distributed.get_world_size()) if group else (0, 1)

    @classmethod
    @contextlib.contextmanager
    def meeting(cls) -> Iterator[Self]:
        """Over gloo, which needs no GPU to be chosen."""
        if not (distributed.is_available() and distributed.is_initialized()):
            if variable("WORLD_SIZE") not in (None, "1"):
                raise InvalidArgument("start_shards is a collective: call torch.distributed.init_process_group first.")
            yield cls()
            return
        group: Any = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        try:
            yield cls(group)
        finally:
            if not distributed.get_rank():
                _forget_addresses(group.get_group_store())
            distributed.destroy_process_group(group)

    def gather[Result](self, work: Callable[[], Result]) -> list[Result]:
        """What `work` gives on each rank. If it fails on one, it fails on all."""
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            own: tuple[type[LossdError] | None, object] = None, work()
        except LossdError as error:
            own = type(error), str(error)
        distributed.all_gather_object(outcomes, own, self._group)
        for rank, (failure, message) in enumerate(outcomes):
            if failure:
                raise failure(f"on rank {rank}, {message}")
        return [result for _, result in outcomes]


def _forget_addresses(store: Any) -> None:
    """torchrun keeps its store over restarts, where the next attempt's ranks would take them for their peers'."""
    with contextlib.suppress(RuntimeError):  # not every kind of store lists its keys
        for key in store.list_keys():
            store.delete_key(key)
