"""A parameter that lives on the server."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
import torch.distributed as distributed
from torch import Tensor

from lossd.client._checks import checked_flag
from lossd.client._client import Client
from lossd.client._handles import Drawn, Handle
from lossd.protos.errors import InvalidArgument, LossdError, NotFound, quoted

from ._clients import default_client
from ._tensors import tensor_of, to_tensor


class Parameter:
    """A tensor that the server holds and, unless `requires_grad` is false, trains. This module's ops accept it.

    `initial` is a tensor, a `Normal` or `Uniform` for the server to draw, or None to attach to a parameter that
    exists. `exists` is as for `Client.put`. Where `torch.distributed` is initialised, every rank of
    `process_group` makes the call: rank 0 creates the parameter, and the others attach to it.

    It is no `torch.nn.Parameter`, so DDP and a module's `state_dict` leave it alone.
    """

    def __init__(
        self,
        name: str,
        initial: Tensor | Drawn | Any = None,
        *,
        requires_grad: bool | None = None,
        exists: str = "error",
        client: Client | None = None,
        process_group: distributed.ProcessGroup | None = None,
    ) -> None:
        self.name, self.client = name, client or default_client()
        if requires_grad is not None:
            requires_grad = checked_flag("requires_grad", requires_grad)
        self._rank, self._world_size = 0, 1
        if distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank(process_group)
            self._world_size = distributed.get_world_size(process_group)
        if initial is not None:
            self._create(initial, requires_grad is not False, exists, process_group)
        elif str(exists).lower() not in ("error", "attach"):
            raise InvalidArgument(f"exists={quoted(exists)} needs an initial value for the parameter {name!r}.")
        try:
            self.handle = self._find()
        except NotFound as error:
            if initial is None or not self._rank:
                raise
            raise NotFound(f"{error} Rank 0 has just put it: do all ranks connect to one address and run?") from None
        self.has_gradient = False  # from this rank, in this round
        self.reopen: Callable[[], None] | None = None  # which must come before more is added to a measured gradient
        self.settle: Callable[[], bool] | None = None  # its optimizer's, after a step that raised
        self.requires_grad = self.handle.trainable if requires_grad is None else requires_grad
        if self.requires_grad and not self.handle.trainable:
            raise InvalidArgument(f"the parameter {name!r} is frozen on the server, so it needs requires_grad=False.")

    def _create(self, initial: Any, trainable: bool, exists: str, group: distributed.ProcessGroup | None) -> None:
        failures: list[LossdError | None] = [None]
        if self._rank == 0:
            try:
                self.client.put(self.name, initial, trainable=trainable, exists=exists)
            except LossdError as error:
                failures[0] = error
        if self._world_size > 1:
            distributed.broadcast_object_list(failures, group=group, group_src=0)
        if failures[0]:
            raise failures[0]

    def attach(self) -> None:
        """Follow the parameter that now has this name, as after `Client.load`."""
        if not (found := self._find()).is_in_step_with(self.handle):
            self.handle, self.has_gradient, self.reopen, self.settle = found, False, None, None

    def _find(self) -> Handle:
        return self.client.attach(self.name, rank=self._rank, world_size=self._world_size)

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._requires_grad = checked_flag("requires_grad", requires_grad)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.handle.shape)

    def get(self) -> Tensor:
        """A copy of its value."""
        return to_tensor(self.client.get(self.handle), torch.device("cpu"))

    def delete(self) -> None:
        """Free it on the server, with its gradient and optimizer state. Under DDP, one rank does so for all."""
        self.client.delete(self.handle)

    def __deepcopy__(self, memo: object) -> Self:
        if self.handle.trainable:
            raise TypeError(f"the parameter {self.name!r} trains on the server, so a copy needs a name of its own.")
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the parameter {self.name!r} lives on a server, so it cannot be pickled. "
            "Save the module's state_dict(), and the parameter with Client.save."
        )

    def __repr__(self) -> str:
        return f"Parameter({self.handle!r})"


def input_of(name: str, value: Any, elements: str) -> Tensor | Parameter:
    return value if isinstance(value, Parameter) else tensor_of(name, value, elements)
