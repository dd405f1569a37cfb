"""embedding_bags."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.client._bags import OP, Bags, bags_of
from lossd.client._client import Client
from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array

from ._autograd import Rule, Tensors
from ._compile import eager
from ._resident.view import View
from ._segments import sum_segments
from ._tensors import to_tensor

_CPU = torch.device("cpu")


@eager
def embedding_bags(
    inputs: Sequence[Any],
    tables: Sequence[Tensor],
    mode: str | Sequence[str] = "sum",
    padding_idx: int | Sequence[int | None] | None = None,
    *,
    client: Client | None = None,
    timeout: float | None = None,
) -> Tensor:
    """An `embedding_bag` of each input in its table, side by side: (batch size, sum of the tables' widths).

    An input is a (batch size, length) tensor of ids, `(ids, offsets)` or `(ids, offsets, per_sample_weights)`. `mode`
    and `padding_idx` are for all inputs, or lists. Resident tables of one stored type share a call, and PyTorch looks
    local ones up.
    """
    tables = list(tables) if isinstance(tables, torch.nn.ParameterList) else tables
    calls: dict[object, list[int]] = {}  # the features that can share one
    for number, table in enumerate(tables) if isinstance(tables, list | tuple) else ():
        if isinstance(table, View):
            link = table.parameter.link
            calls.setdefault((link.client, link.dtype), []).append(number)
    if len(calls) == 1 and len(*calls.values()) == len(tables):
        return _look_up(inputs, tables, mode, padding_idx, client, timeout)

    bags = bags_of(inputs, _stand_ins(tables), mode, padding_idx)  # for its checks
    bags.check_values()
    parts: dict[int, Tensor] = {}
    for numbers in calls.values():
        chosen = ([each[number] for number in numbers] for each in (inputs, tables, bags.modes, bags.paddings))
        own_inputs, own_tables, modes, paddings = chosen
        pooled = _look_up(own_inputs, own_tables, modes, [None if n < 0 else n for n in paddings], client, timeout)
        parts.update(zip(numbers, torch.split(pooled, [bags.widths[number] for number in numbers], 1), strict=True))
    return torch.cat(
        [parts[n] if n in parts else _locally(bags, n, inputs[n], tables[n]) for n in range(len(tables))], 1
    )


def _stand_ins(tables: Any) -> Any:
    """Arrays of their shapes that take no memory."""
    if not isinstance(tables, list | tuple):
        return tables
    if not all(isinstance(table, Tensor) for table in tables):
        raise InvalidArgument(f"{OP}: tables must be tensors, resident or local.")
    return [np.broadcast_to(np.float32(0), table.shape) for table in tables]


def _weights_of(given: Any) -> Any:
    return given[2] if isinstance(given, tuple) and len(given) == 3 else None


def _locally(bags: Bags, number: int, given: Any, table: Tensor) -> Tensor:
    _, ids, offsets, _, mode, padding = bags.feature(number)
    if offsets is None:  # PyTorch refuses a matrix of empty bags
        offsets = np.arange(len(ids)) * ids.shape[1]
    if (weights := _weights_of(given)) is not None:
        weights = torch.as_tensor(weights, dtype=table.dtype, device=table.device).reshape(-1)
    return torch.nn.functional.embedding_bag(
        to_tensor(ids.flatten(), table.device),
        table,
        to_tensor(offsets.copy(), table.device),
        mode=mode,
        per_sample_weights=weights,
        padding_idx=None if padding < 0 else padding,
    )


def _look_up(
    inputs: Any, tables: Sequence[Tensor], mode: Any, padding_idx: Any, client: Client | None, timeout: float | None
) -> Tensor:
    named, device = dict(zip(_table_names(len(tables)), tables, strict=True)), _CPU
    if isinstance(inputs, list | tuple):
        for number, given in enumerate(inputs):
            if isinstance(given, tuple) and isinstance(weights := _weights_of(given), Tensor):
                named[_weights_name(number)] = weights
        first = inputs and inputs[0]
        device = getattr(first[0] if isinstance(first, tuple) and first else first, "device", _CPU)
    rule = _BagsRule(OP, {}, client, timeout)
    rule.arguments = inputs, mode, padding_idx
    pooled: Tensor = rule.apply(named, {})
    dtypes, own_device = {table.dtype for table in tables}, tables[0].device
    # As in `placed`: while the tables are on the CPU, their rows go where the ids are.
    device = own_device if own_device.type != "cpu" or not isinstance(device, torch.device) else device
    return pooled.to(device, functools.reduce(torch.promote_types, dtypes))


@functools.cache
def _table_names(count: int) -> list[str]:
    return [f"table {number}" for number in range(count)]


def _weights_name(number: int) -> str:
    return f"per_sample_weights_{number}"


def pool(rule: Rule, bags: Bags) -> Array:
    bags.sum_segments = sum_segments
    return rule.client.embedding_bags(bags, bags.tables, timeout=rule.timeout)  # type: ignore[arg-type]


class _BagsRule(Rule):
    """The backward pass uses the forward pass's copy of the ids, so they may change in between."""

    arguments: tuple[Any, Any, Any]

    def forward(self, inputs: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        (given, mode, padding_idx), handles = self.arguments, list(self.attributes.values())
        del self.arguments
        self._bags = bags_of(given, handles, mode, padding_idx)
        return {"output": to_tensor(pool(self, self._bags), _CPU)}, saved

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        bags = self._bags
        arrays = self.client.backward(
            OP, upstream, gradients="per_sample_weights", timeout=self.timeout, **bags.arguments()
        )
        flat, numbers = (
            to_tensor(arrays.per_sample_weights, _CPU),
            {_weights_name(n): n for n in range(len(bags.tables))},
        )
        return {
            name: flat[bags.spans.ids_of(numbers[name])].to(like.device, like.dtype).view(like.shape)
            for name, like in self.wanted.items()
        }

    def call_accumulate(self, upstream: Tensor, saved: Tensors, names: Sequence[str]) -> None:
        chosen = list(map(self.attributes.__getitem__, names))
        self.client.accumulate(OP, upstream, inputs=self._bags, gradients=chosen, defer=True, timeout=self.timeout)
