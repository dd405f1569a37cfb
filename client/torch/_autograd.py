"""The one autograd function. A `Rule` tells it what to ask of the service in each direction."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from lossd.client._client import Client
from lossd.protos.errors import Conflict, InvalidArgument, quoted

from ._clients import default_client
from ._parameters import Parameter

Tensors: TypeAlias = Mapping[str, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compile` breaks its graph here, and does not trace into the SDK."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def graph_is_retained() -> bool:
    """Whether the backward pass that is running leaves saved tensors for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Rule(abc.ABC):
    """One call of an op. `wanted` names the local inputs that need a gradient, and is empty under `no_grad`.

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
        self._given_client = client
        self.trained: dict[str, Parameter] = {}  # the remote inputs that need a gradient
        self._due: tuple[Tensor, Tensors] | None = None  # to them, for a moment of the backward pass

    @abc.abstractmethod
    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        """The op's results, and the tensors to save."""

    @abc.abstractmethod
    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        """The wanted gradients."""

    def apply(self, inputs: Mapping[str, Tensor | Parameter | None], dtype: torch.dtype | None = None) -> Any:
        """The output, as `dtype` if that is given. With further `outputs`, a tuple of it and those."""
        given = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        remote = {name: each for name, each in inputs.items() if isinstance(each, Parameter)}
        self.client = self._given_client or next((each.client for each in remote.values()), None) or default_client()
        self.options = {**self.options, **{name: each.handle for name, each in remote.items()}}
        self._steps = [(each, each.handle.steps) for each in remote.values()]
        wanted = [name for name, tensor in given.items() if tensor.requires_grad] if torch.is_grad_enabled() else []
        self.trained = {name: each for name, each in remote.items() if each.requires_grad and torch.is_grad_enabled()}
        _, output, *further = _Remote.apply(self, list(given), wanted, self._token(), *given.values())  # type: ignore[no-untyped-call]
        output = output.to(dtype or output.dtype)
        return (output, *further) if further else output

    def begin_backward(self, upstream: Tensor, saved: Tensors) -> Tensor | None:
        """Returns the token's gradient."""
        for parameter, steps in self._steps:
            if parameter.handle.steps != steps:
                raise Conflict(f"{self.op}: the parameter {parameter.name!r} was stepped between forward and backward.")
        self._due = (upstream, saved) if self.trained else None
        return torch.empty(0, device="cpu") if self.trained else None

    def _token(self) -> Tensor | None:
        """A leaf that stands for the remote inputs. They get a gradient when it does, so not from `autograd.grad`."""
        if not self.trained:
            return None
        token = torch.empty(0, device="cpu", requires_grad=True)
        token.register_hook(self._accumulate)  # type: ignore[no-untyped-call]
        return token

    @eager
    def _accumulate(self, of_token: Tensor) -> None:
        assert self._due
        (upstream, saved), self._due = self._due, None
        inputs: dict[str, Any] = {name: tensor for name, tensor in saved.items() if not name.startswith("grad_")}
        for parameter in self.trained.values():
            if parameter.reopen:
                parameter.reopen()
            parameter.has_gradient = True
        self.client.accumulate(
            self.op, upstream, gradients=self.trained, timeout=self.timeout, **inputs, **self.options
        )


class _Remote(torch.autograd.Function):
    """Its first result is an empty anchor, by which `backward` finds its place in the graph without an input."""

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, names: list[str], wanted: list[str], token: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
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
        named = dict(zip(ctx.saved_names, saved))
        of_token = ctx.rule.begin_backward(upstream, named)
        with torch.no_grad():
            gradients = ctx.rule.backward(upstream, named, ctx.wanted) if ctx.wanted else {}
        if torch.is_grad_enabled():  # create_graph=True
            gradients = {
                name: _Final.apply(ctx.rule.op, gradient, anchor, upstream)  # type: ignore[no-untyped-call]
                for name, gradient in gradients.items()
            }
        return None, None, None, of_token, *map(gradients.get, ctx.names)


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
