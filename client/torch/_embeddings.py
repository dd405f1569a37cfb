"""embedding, embedding_bag and one_hot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lossd.client._arrays import as_array
from lossd.client._bags import OP, Bags, single_lookup
from lossd.client._client import Client

from ._autograd import Rule, Tensors
from ._bags import pool
from ._compile import eager
from ._internals import renorm_rows
from ._resident.proxy import implements
from ._resident.view import View
from ._tensors import tensor_of, to_tensor


@implements(torch.nn.functional.embedding)
@eager
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    client: Client | None = None,
    timeout: float | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding` on the service. `max_norm` rescales the rows of `weight` in place."""
    attributes = {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    inputs = {"input": tensor_of("input", input, "integer"), "weight": tensor_of("weight", weight, "float")}
    return _look_up(
        _LookupRule("embedding", attributes, client, timeout), inputs, max_norm, norm_type, reads_table=False
    )


@implements(torch.nn.functional.embedding_bag)
@eager
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    client: Client | None = None,
    timeout: float | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag` on the service. `max_norm` rescales the rows of `weight` in place."""
    input = tensor_of("input", input, "integer")
    if input.is_nested:
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        if per_sample_weights is not None and per_sample_weights.is_nested:
            per_sample_weights = per_sample_weights.values()
    attributes: dict[str, Any] = {"mode": mode, "include_last_offset": include_last_offset}
    attributes |= {"padding_idx": padding_idx, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    inputs = {"input": input, "weight": tensor_of("weight", weight, "float")}
    for name, value, elements in ("offsets", offsets, "integer"), ("per_sample_weights", per_sample_weights, "float"):
        if value is not None:
            inputs[name] = tensor_of(name, value, elements)
    reads_table = str(mode).lower() == "max" or getattr(per_sample_weights, "requires_grad", False)
    return _look_up(_LookupRule("embedding_bag", attributes, client, timeout), inputs, max_norm, norm_type, reads_table)


@eager
def one_hot(
    tensor: Tensor, num_classes: int = -1, *, client: Client | None = None, timeout: float | None = None
) -> Tensor:
    """`torch.nn.functional.one_hot` on the service."""
    rule = Rule("one_hot", {"num_classes": num_classes}, client, timeout)
    output: Tensor = rule.apply({"input": tensor_of("input", tensor, "integer")})
    return output


class _LookupRule(Rule):
    """A lookup in a resident table is one feature of embedding_bags if it can be, and is then read and checked once."""

    _bags: Bags | None = None

    def forward(self, inputs: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        if not (single := single_lookup(self.op, {**inputs, **self.attributes}, is_backward=False)):
            return super().forward(inputs, saved)
        bags, shape = single
        if self.op == "embedding_bag" or self.attributes["padding_idx"] is None:  # whose row only Backward leaves out
            self._bags = bags
        device = inputs.get("per_sample_weights", inputs["input"]).device
        return {"output": to_tensor(pool(self, bags).reshape(shape), device)}, saved

    def call_accumulate(self, upstream: Tensor, saved: Tensors, names: Sequence[str]) -> None:
        if (bags := self._bags) is None or bags.heights[0] != bags.tables[0].shape[0]:
            return super().call_accumulate(upstream, saved, names)
        rows = as_array("grad_output", upstream, "float").reshape(bags.shape)
        return self.client.accumulate(OP, rows, inputs=bags, defer=True, timeout=self.timeout)


def _look_up(rule: Rule, inputs: dict[str, Any], max_norm: float | None, norm_type: float, reads_table: bool) -> Tensor:
    """As in PyTorch, a local table may change before the backward pass, unless that pass `reads_table`."""
    table = inputs["weight"]
    if isinstance(table, View):
        rule.attributes |= {"max_norm": max_norm, "norm_type": norm_type}
        rule.reads_resident = reads_table
        return placed(rule.apply(inputs), table)
    rescaled = _rescale(table, inputs["input"], max_norm, norm_type)
    rule.attributes |= {"max_norm": None if rescaled else max_norm, "norm_type": norm_type}
    if not reads_table:
        table = torch.zeros((), dtype=table.dtype, device="cpu").expand(table.shape)
    elif rescaled and torch.is_grad_enabled() and any(each.requires_grad for each in inputs.values()):
        table = table.detach().clone()  # the next lookup rescales it again
    output: Tensor = rule.apply(inputs, inputs | {"weight": table})
    return output


def placed(rows: Tensor, table: View) -> Tensor:
    """In the type of a resident table and on its device. While that is the CPU, they stay on the indices' device."""
    device = table.device
    return rows.to(rows.device if device.type == "cpu" else device, table.dtype)


def _rescale(table: Tensor, indices: Tensor, max_norm: float | None, norm_type: float) -> bool:
    """Tells whether it did. Bad arguments are the server's to refuse: PyTorch would rescale a negative index's row."""
    if max_norm is None or table.ndim != 2 or not table.is_floating_point() or indices.is_floating_point():
        return False
    rows = indices.to(table.device, torch.int64)
    if is_valid := max_norm > 0 and norm_type > 0 and bool(((rows >= 0) & (rows < len(table))).all()):
        renorm_rows(table, rows, max_norm, norm_type)
    return is_valid
