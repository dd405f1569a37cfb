"""Ranks with unequal numbers of batches."""

from typing import Any

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from lossd.client._client import Client
from lossd.protos.errors import Conflict, InvalidArgument

from .parameter import Parameter
from .steps import OTHER_RANKS


def joinable(model: torch.nn.parallel.DistributedDataParallel, *others: Parameter) -> Joinable:
    """For `Join([ddp, joinable(ddp)])`: the steps of the model's resident parameters, and of `others` that lie outside
    it, go on without a rank that has run out of batches."""
    if not isinstance(model, Joinable):
        raise InvalidArgument(f"joinable takes a DistributedDataParallel; got a {type(model).__name__}.")
    return _Joinable(model, others)


class _Joinable(Joinable):
    def __init__(self, model: torch.nn.parallel.DistributedDataParallel, others: tuple[Parameter, ...]) -> None:
        super().__init__()
        self._model, self._others = model, others

    def join_hook(self, **options: Any) -> JoinHook:
        by_client: dict[Client, list[Parameter]] = {}
        for each in dict.fromkeys([*self._model.parameters(), *self._others]):
            if isinstance(each, Parameter) and each.link.trainable:
                by_client.setdefault(each.client, []).append(each)
        return _Hook(by_client, options.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return self._model.join_device  # type: ignore[no-any-return]

    @property
    def join_process_group(self) -> Any:
        return self._model.join_process_group


class _Hook(JoinHook):
    def __init__(self, by_client: dict[Client, list[Parameter]], divide_by_initial_world_size: bool) -> None:
        self._by_client, self._divide, self._has_joined = by_client, divide_by_initial_world_size, False

    def main_hook(self) -> None:
        """Called for each batch that the others still have. The server needs to hear of it once."""
        if self._has_joined:
            return
        for client, parameters in self._by_client.items():
            for each in parameters:
                if (gradient := each.grad) is not None and gradient.is_on_server:
                    raise Conflict(
                        f"this rank has run out of batches while {gradient.label} has terms from it, which DDP would "
                        "leave out and the server cannot. End each rank's batches with a step."
                    )
            client.join([each.handle for each in parameters], divide_by_initial_world_size=self._divide)
        self._has_joined = True

    def post_hook(self, is_last_joiner: bool) -> None:
        for client, parameters in self._by_client.items():
            steps = [each.handle.steps for each in parameters]
            client.rejoin([each.handle for each in parameters])
            for each, before in zip(parameters, steps, strict=True):
                if each.handle.steps != before:
                    each.stepping.stepped_by = OTHER_RANKS
                    each.link.revision += 1
        self._has_joined = False
