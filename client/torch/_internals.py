"""All that the adapter uses of PyTorch's private names. Check this file against each new release of PyTorch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import torch
import torch._dynamo
from torch import Tensor

FOREACH: dict[Any, Any] = {  # each function of lists, and what it does to one tensor
    torch._foreach_clamp_max_: Tensor.clamp_max_,
    torch._foreach_clamp_min_: Tensor.clamp_min_,
    torch._foreach_div_: Tensor.div_,
    torch._foreach_mul_: Tensor.mul_,
    torch._foreach_norm: torch.linalg.vector_norm,
    torch._foreach_zero_: Tensor.zero_,
}
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_  # GradScaler's
can_set_data = torch._has_compatible_shallow_copy_type  # which `Module.to` asks, or else it makes a new parameter
BOOKKEEPING = (  # of any tensor
    *("_version", "_is_view", "_base", "_has_grad_dtype_override"),
    *("_backward_hooks", "_post_accumulate_grad_hooks"),
)

# What DDP's broadcast of a module's parameters does with them in C++.
BROADCAST_OPERATORS = {"aten::cat", "aten::copy_", "aten::flatten_dense_tensors", "aten::view"}

as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # a block in which subclasses intercept no function
without_dispatch = torch._C._DisableTorchDispatch  # and one in which they intercept no operator
_PLAIN: Any = torch._C.TensorBase


def graph_is_retained() -> bool:
    """Whether the backward pass that is running leaves saved tensors for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gets_gradient(node: torch.autograd.graph.Node) -> bool:
    """Whether the backward pass that is running will reach a leaf's node. One with `inputs=` may not."""
    return bool(torch._C._will_engine_execute_node(node))


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def active_ddp() -> torch.nn.parallel.DistributedDataParallel | None:
    """The one whose forward pass is running."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def is_tracing() -> bool:
    """By `make_fx`, or by `torch.jit.trace` in the releases that have it."""
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def version(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def renorm_rows(table: Tensor, rows: Tensor, max_norm: float, norm_type: float) -> None:
    torch.embedding_renorm_(table.detach(), rows, max_norm, norm_type)


def implicit_softmax_dim(function: str, ndim: int, stacklevel: int) -> int:
    """PyTorch's choice for `dim=None`, with its warning."""
    return int(torch.nn.functional._get_softmax_dim(function, ndim, stacklevel + 1))  # type: ignore[attr-defined]


class TensorSubclass(Tensor):
    """`torch.compile` does not trace it, and `own` and `set_own` reach the properties that it overrides."""

    def __init_subclass__(cls) -> None:
        torch._dynamo.config.nontraceable_tensor_subclasses.add(cls)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return Tensor._make_subclass(cls, tensor)

    def own(self, name: str) -> Any:
        with as_plain_tensors():
            return getattr(_PLAIN, name).__get__(self)

    def set_own(self, name: str, value: Any) -> None:
        with as_plain_tensors():
            getattr(_PLAIN, name).__set__(self, value)


def swap_storage(first: Tensor, second: Tensor) -> None:
    """With their type, device and place in autograd. Unlike `torch.utils.swap_tensors`, it allows weak references."""
    torch._C._swap_tensor_impl(first, second)


class UnscalingOptimizer(torch.optim.Optimizer):
    """GradScaler leaves the unscaling to `step`, and calls it after an overflow too."""

    _step_supports_amp_scaling = True


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keeps its schedulers from warning that they were stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    inspect.unwrap(type(optimizer).step, stop=lambda step: not hasattr(step, "hooked"))(optimizer)


def hooks(
    optimizer: torch.optim.Optimizer, method: Literal["state_dict", "load_state_dict"], when: Literal["pre", "post"]
) -> Iterable[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{method}_{when}_hooks").values())
