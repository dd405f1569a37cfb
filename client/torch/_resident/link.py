"""A process's link to one parameter on the server: making it once for all ranks, and writing to it."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from lossd.client._client import Client
from lossd.client._handles import Drawn, Handle
from lossd.client.torch._internals import active_ddp
from lossd.client.torch._tensors import to_dtype, to_tensor
from lossd.protos.errors import AlreadyExists, Conflict, InvalidArgument, LossdError, NotFound, quoted

_RANK_VARIABLES = "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"

_links: weakref.WeakKeyDictionary[Client, weakref.WeakValueDictionary[str, "Link"]] = weakref.WeakKeyDictionary()


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _was_launched_as_a_later_rank() -> bool:
    return any(os.environ.get(name, "").strip().lstrip("0") for name in _RANK_VARIABLES)


class Link:
    """Rank 0 puts the parameter and the others attach to it.

    It may be made before `init_process_group`, and then takes its rank when it is next used. Until then a process that
    its launcher has numbered above 0 only lists its writes: if a group appears, rank 0's count, as under DDP.
    """

    def __init__(
        self,
        name: str,
        initial: Tensor | Drawn | None,
        *,
        trainable: bool,
        exists: str,
        client: Client,
        group: distributed.ProcessGroup | None,
    ) -> None:
        self.name, self.client, self._group = name, client, group
        self.has_group = False
        self._place, self._has_rank = {"rank": 0, "world_size": 1}, False
        self._handle: Handle | None = None
        self._postponed: list[Callable[[], object]] = []
        self._is_replaced = self._is_catching_up = False
        self.is_deleted = False
        self.revision = 0  # counts the changes to its values that this process knows of
        self.is_new = False  # whether this process gives it its first values
        exists = str(exists).lower()
        self._take_rank()
        if initial is None:
            if exists not in ("error", "attach"):
                raise InvalidArgument(f"exists={quoted(exists)} needs an initial value for the parameter {name!r}.")
            self._handle = client.attach(name, **self._place)
        elif not self._has_rank and _was_launched_as_a_later_rank():
            self.is_new = True
            self._postponed.append(lambda: self._put(initial, trainable, exists))
        else:
            self._create(initial, trainable, exists)

        if self._handle:
            self.shape, self.dtype = torch.Size(self._handle.shape), to_dtype(self._handle.dtype)
            self.trainable = self._handle.trainable
        else:
            assert initial is not None
            like = initial.spec if isinstance(initial, Drawn) else initial
            dtype = like.dtype if isinstance(like.dtype, torch.dtype) else to_dtype(like.dtype)
            self.shape, self.trainable = torch.Size(like.shape), trainable  # type: ignore[arg-type]
            self.dtype = torch.promote_types(dtype, torch.float32) if trainable else dtype
        links = _links.setdefault(client, weakref.WeakValueDictionary())
        if exists == "replace" and name in links:
            links[name].mark_replaced()
        links[name] = self

    @property
    def handle(self) -> Handle:
        if self._is_replaced:
            raise Conflict(
                f"a newer parameter has replaced {self.name!r}. Use that, or give each a name or run of its own."
            )
        if not self._has_rank and self._take_rank():
            self._postponed.clear()
            self._handle = self._attach_to_rank_0s()
        if self._postponed and not self._is_catching_up:
            self._do_without_ranks()
        assert self._handle
        return self._handle

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def of_same_client(self) -> list["Link"]:
        """This process's links through the same client, this one included."""
        return list(_links[self.client].values())

    def keep_rank(self) -> None:
        """Once it trains, a process group that starts later is for something else."""
        self._has_rank = True

    def check_ranks(self) -> None:
        """The server's mean is over the parameter's ranks, whichever DDP's is over."""
        if (ddp := active_ddp()) and (size := ddp.process_group.size()) != self.handle.world_size:
            raise InvalidArgument(
                f"the parameter {self.name!r} is shared by {self.handle.world_size} ranks, but DDP's group has {size}. "
                "Give offload or Parameter the same process_group."
            )

    def mark_replaced(self) -> None:
        self._is_replaced = True

    def attach_again(self) -> bool:
        """Follow the parameter that now has the name, as after `Client.load`. Tells whether that is another one."""
        self._is_replaced = False
        before, found = self.handle, self.client.attach(self.name, **self._place)
        if is_another := not found.is_in_step_with(before):
            self._handle = found
        return is_another

    def read(self, rows: Any = None) -> Tensor:
        return to_tensor(self.client.get(self.handle, rows=rows), torch.device("cpu"))

    def write(self, change: Callable[[], object]) -> None:
        if self._postponed and not self._is_catching_up and not _has_process_group():
            self._postponed.append(change)
        else:
            change()

    def delete(self) -> None:
        self.client.delete(self.handle)
        self.is_deleted = True
        _links[self.client].pop(self.name, None)

    def _do_without_ranks(self) -> None:
        """It is needed, and there is still no process group."""
        self._is_catching_up = True
        try:
            while self._postponed:
                self._postponed[0]()
                del self._postponed[0]
        except AlreadyExists as error:
            raise AlreadyExists(
                f"{error} If this is a rank of the job that made it, call init_process_group before you read it."
            ) from None
        finally:
            self._is_catching_up = False

    def _take_rank(self) -> bool:
        if _has_process_group():
            self._has_rank = self.has_group = True
            self._place = {
                "rank": distributed.get_rank(self._group),
                "world_size": distributed.get_world_size(self._group),
            }
        return self._has_rank

    def _create(self, initial: Tensor | Drawn, trainable: bool, exists: str) -> None:
        failures: list[LossdError | None] = [None]
        if self._place["rank"] == 0:
            try:
                self._put(initial, trainable, exists)
            except LossdError as error:
                failures[0] = error
        if self._place["world_size"] > 1:
            distributed.broadcast_object_list(failures, group=self._group, group_src=0)
        if failures[0]:
            raise failures[0]
        self._handle = self._handle or self._attach_to_rank_0s()

    def _put(self, initial: Tensor | Drawn, trainable: bool, exists: str) -> None:
        self.is_new = exists not in ("attach", "take_over") or self.name not in self.client.list_parameters()
        world_size = self._place["world_size"]
        self._handle = self.client.put(self.name, initial, trainable=trainable, exists=exists, world_size=world_size)

    def _attach_to_rank_0s(self) -> Handle:
        try:
            return self.client.attach(self.name, **self._place)
        except NotFound as error:
            if not self._place["rank"]:
                raise
            raise NotFound(
                f"{error} Rank 0 has put it: do all ranks connect to one address and run? Without LOSSD_ADDRESS or "
                "LOSSD_SHARDS each starts a server of its own."
            ) from None
