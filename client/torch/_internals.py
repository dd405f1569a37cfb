"""All that the adapter uses of PyTorch's private names. Check this file against each new release of PyTorch."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import torch
from torch import Tensor


def graph_is_retained() -> bool:
    """Whether the backward pass that is running leaves saved tensors for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def version(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def renorm_rows(table: Tensor, rows: Tensor, max_norm: float, norm_type: float) -> None:
    torch.embedding_renorm_(table.detach(), rows, max_norm, norm_type)


def implicit_softmax_dim(function: str, ndim: int, stacklevel: int) -> int:
    """PyTorch's choice for `dim=None`, with its warning."""
    return int(torch.nn.functional._get_softmax_dim(function, ndim, stacklevel + 1))  # type: ignore[attr-defined]


class TensorSubclass(Tensor):
    """Functions of it return plain tensors, as those of a `torch.nn.Parameter` do."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return Tensor._make_subclass(cls, tensor)


class UnscalingOptimizer(torch.optim.Optimizer):
    """GradScaler leaves the unscaling to `step`, and calls it after an overflow too."""

    _step_supports_amp_scaling = True


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keeps its schedulers from warning that they were stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def hooks(
    optimizer: torch.optim.Optimizer, method: Literal["state_dict", "load_state_dict"], when: Literal["pre", "post"]
) -> Iterable[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{method}_{when}_hooks").values())
