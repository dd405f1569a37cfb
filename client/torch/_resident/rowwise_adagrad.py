"""Adagrad with one number of state for each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lossd.client._checks import checked_flag
from lossd.protos.errors import InvalidArgument


class RowWiseAdagrad(torch.optim.Optimizer):
    """FBGEMM's rule, for remote and local parameters. For each row w with a gradient g:

        sum += mean(g²)
        w = (1 − lr·weight_decay)·w − lr·g / (√sum + eps)

    Other rows stay as they are. A local gradient that is dense does not say which rows were looked up, so there the
    rows without a gradient are those where it is all zeros.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not value >= 0:
                raise InvalidArgument(f"RowWiseAdagrad: {name} is {value}, but must be 0 or more.")
        super().__init__(params, settings | {"maximize": checked_flag("maximize", maximize)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        table, state = torch.atleast_1d(parameter), self.state[parameter]  # type: ignore[no-untyped-call]
        real = torch.promote_types(table.dtype, torch.float32)
        if not state:
            state.update(step=torch.tensor(0.0, device="cpu"), sum=table.new_zeros(len(table), dtype=real))
        state["step"] += 1
        rows, grads = _rows_of(grad, len(table))
        grads, sums = grads.to(real), state["sum"]
        sums.index_add_(0, rows, grads.square().mean(1).to(sums.dtype))
        rates = (group["lr"] if group["maximize"] else -group["lr"]) / (sums[rows].sqrt() + group["eps"])
        shape = len(rows), *table.shape[1:]
        decayed = table[rows].to(real) * (1 - group["lr"] * group["weight_decay"])
        table[rows] = (decayed + (rates[:, None] * grads).view(shape)).to(table.dtype)


def _rows_of(grad: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """The distinct rows that have a gradient, and those gradients as a matrix."""
    width = grad.shape[1:].numel()
    if grad.is_sparse and grad.sparse_dim() == 1:
        grad = grad.coalesce()
        return grad.indices()[0], grad.values().reshape(grad.indices().shape[1], width)
    matrix = grad.to_dense().reshape(height, width)
    rows = matrix.any(1).nonzero()[:, 0]
    return rows, matrix[rows]
