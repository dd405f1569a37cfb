"""embedding, embedding_bag and one_hot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lossd.client._client import Client

from ._autograd import Tensors, eager
from ._ops import Plain
from ._parameters import Parameter, input_of
from ._tensors import tensor_of


class _Lookup(Plain):
    """As in PyTorch, the table may change before the backward pass, unless a gradient depends on its values."""

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        if "weight" not in inputs:  # it is remote
            return super().forward(inputs, wanted)
        table, is_max = inputs["weight"], str(self.options.get("mode")).lower() == "max"
        rescales = self.options["max_norm"] is not None and _can_rescale(table, inputs["input"], **self.options)
        if rescales:
            indices = inputs["input"].to(table.device, torch.int64)
            torch.embedding_renorm_(table.detach(), indices, self.options["max_norm"], self.options["norm_type"])
            self.options = {**self.options, "max_norm": None}
        results, _ = super().forward(inputs, wanted)
        if not is_max and "per_sample_weights" not in wanted:
            table = torch.zeros((), dtype=table.dtype, device="cpu").expand(table.shape)
        elif rescales and wanted:
            table = table.clone()  # the next lookup rescales it again
        return results, {**inputs, "weight": table}


def _can_rescale(table: Tensor, indices: Tensor, max_norm: float, norm_type: float, **others: Any) -> bool:
    """If not, the server refuses the call and says why. PyTorch would rescale a row for a negative index."""
    if table.ndim != 2 or not table.is_floating_point() or indices.is_floating_point():
        return False
    rows = indices.long()
    return max_norm > 0 and norm_type > 0 and bool(((rows >= 0) & (rows < len(table))).all())


@eager
def embedding(
    input: Tensor,
    weight: Tensor | Parameter,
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
    options = {
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": norm_type,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
    }
    inputs = {"input": tensor_of("input", input, "integer"), "weight": input_of("weight", weight, "float")}
    output: Tensor = _Lookup("embedding", options, client, timeout).apply(inputs)
    return output


@eager
def embedding_bag(
    input: Tensor,
    weight: Tensor | Parameter,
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
    options = {
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": norm_type,
        "scale_grad_by_freq": scale_grad_by_freq,
        "sparse": sparse,
        "mode": mode,
        "include_last_offset": include_last_offset,
    }
    inputs = {"input": input, "weight": input_of("weight", weight, "float")}
    for name, value, elements in ("offsets", offsets, "integer"), ("per_sample_weights", per_sample_weights, "float"):
        if value is not None:
            inputs[name] = tensor_of(name, value, elements)
    output: Tensor = _Lookup("embedding_bag", options, client, timeout).apply(inputs)
    return output


@eager
def one_hot(
    tensor: Tensor, num_classes: int = -1, *, client: Client | None = None, timeout: float | None = None
) -> Tensor:
    """`torch.nn.functional.one_hot` on the service."""
    rule = Plain("one_hot", {"num_classes": num_classes}, client, timeout)
    output: Tensor = rule.apply({"input": tensor_of("input", tensor, "integer")})
    return output
