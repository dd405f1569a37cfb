"""The one autograd function. A `Rule` tells it what to ask of the service in each direction."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from ...protos.errors import InvalidArgument, quoted
from .._client import Client
from ._clients import default_client

Tensors: TypeAlias = Mapping[str, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compile` breaks its graph here, and does not trace into the SDK."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def graph_is_retained() -> bool:
    """Whether the backward pass that is running leaves saved tensors for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Rule(abc.ABC):
    """One call of an op. `wanted` names the inputs that need a gradient, and is empty under `no_grad`.

    A rule keeps no tensor itself: what it gives autograd to save is checked for changes in place, freed after
    the backward pass, and dropped and made again under activation checkpointing.
    """

    def __init__(
        self,
        op: str,
        options: Mapping[str, Any],
        client: Client | None,
        timeout: float | None,
        outputs: Sequence[str] = (),
    ) -> None:
        if mistaken := [name for name in outputs if str(name) in ("output", "loss") or str(name).startswith("grad")]:
            raise InvalidArgument(f"{op}: outputs names further outputs, which {quoted(mistaken[0])} is not.")
        self.op, self.options, self.timeout, self.outputs = op, options, timeout, outputs
        self.client = client or default_client()

    @abc.abstractmethod
    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        """The op's results, and the tensors to save."""

    @abc.abstractmethod
    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        """The wanted gradients."""

    def apply(self, inputs: Mapping[str, Tensor | None], dtype: torch.dtype | None = None) -> Any:
        """The output, as `dtype` if that is given. With further `outputs`, a tuple of it and those."""
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        wanted = [name for name, tensor in given.items() if tensor.requires_grad] if torch.is_grad_enabled() else []
        _, output, *further = _Remote.apply(self, list(given), wanted, *given.values())  # type: ignore[no-untyped-call]
        output = output.to(dtype or output.dtype)
        return (output, *further) if further else output


class _Remote(torch.autograd.Function):
    """Its first result is an empty anchor, by which `backward` finds its place in the graph without an input."""

    @staticmethod
    def forward(ctx: Any, rule: Rule, names: list[str], wanted: list[str], *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = rule.forward(dict(zip(names, tensors)), wanted)
        output, *further = [results[name] for name in ("output", *rule.outputs)]
        anchor = output.new_empty(0)
        ctx.rule, ctx.names, ctx.wanted, ctx.saved_names = rule, names, wanted, list(saved)
        ctx.save_for_backward(anchor, *saved.values())
        ctx.mark_non_differentiable(*further)
        return anchor, output, *further

    @staticmethod
    @eager
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (anchor, *saved), upstream = ctx.saved_tensors, upstreams[1]
        with torch.no_grad():
            gradients = ctx.rule.backward(upstream, dict(zip(ctx.saved_names, saved)), ctx.wanted)
        if torch.is_grad_enabled():  # create_graph=True
            gradients = {
                name: _Final.apply(ctx.rule.op, gradient, anchor, upstream)  # type: ignore[no-untyped-call]
                for name, gradient in gradients.items()
            }
        return None, None, None, *map(gradients.get, ctx.names)


class _Final(torch.autograd.Function):
    """A gradient that refuses to be differentiated.

    PyTorch's `once_differentiable` would let it pass for a constant, and a gradient penalty do nothing.
    """

    @staticmethod
    def forward(ctx: Any, op: str, gradient: Tensor, *depends_on: Tensor) -> Tensor:
        ctx.op = op
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"{ctx.op}: lossd computes first derivatives only, so double backward does not work. "
            "Use PyTorch's own op where you differentiate twice."
        )
