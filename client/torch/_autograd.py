"""The one autograd function, and the `Rule` that tells it what to ask of the service in each direction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from lossd.client._client import Client
from lossd.protos.errors import Conflict, InvalidArgument, quoted

from ._clients import default_client
from ._compile import eager
from ._internals import gets_gradient, is_tracing
from ._resident.parameter import Parameter
from ._resident.view import View
from ._tensors import Like, to_gradient, to_tensor

type Tensors = Mapping[str, Tensor]


@dataclass(eq=False)
class Rule:
    """One call of any op: a Forward, and then a Backward that sends the saved inputs again.

    A rule keeps no tensor itself: what it gives autograd to save is checked for changes in place, freed after
    the backward pass, and dropped and made again under activation checkpointing.
    """

    op: str
    attributes: dict[str, Any]
    given_client: Client | None
    timeout: float | None
    outputs: Sequence[str] = ()  # further ones, which get no gradient
    reads_resident: bool = field(default=True, kw_only=True)  # in the backward pass, so they must not be written to

    def apply(self, inputs: Mapping[str, Any], saved: Tensors | None = None, dtype: torch.dtype | None = None) -> Any:
        """The output, as `dtype` if that is given. With further `outputs`, a tuple of it and those.

        The backward pass gets `saved`, which by default are the inputs that are not resident.
        """
        for name in self.outputs:
            if str(name) in ("output", "loss") or str(name).startswith("grad"):
                raise InvalidArgument(f"{self.op}: outputs names further outputs, which {quoted(name)} is not.")
        self.wanted: dict[str, Like] = {}  # the local inputs that need a gradient
        self.trained: dict[str, Parameter] = {}  # the remote ones that do
        self._seen: list[tuple[Parameter, int, int]] = []  # each with its count of steps and its revision
        tensors, is_recorded = {}, torch.is_grad_enabled()
        for name, each in inputs.items():
            if isinstance(each, View):
                parameter = self._resident(each)
                handle = self.attributes[name] = parameter.handle
                self._seen.append((parameter, handle.steps, parameter.revision()))
                if is_recorded and parameter is each and parameter.requires_grad:
                    self.trained[name] = parameter
            else:
                tensors[name] = each
                if is_recorded and each.requires_grad:
                    self.wanted[name] = Like(each.shape, each.dtype, each.device)
        if self._seen and is_tracing():
            self._seen[0][0].refuse("tracing", "A trace would keep this call's result. Trace the rest of the model.")
        self.client = self.given_client or (self._seen[0][0].client if self._seen else default_client())
        saved = tensors if saved is None else saved
        _, output, *further = _Remote.apply(self, tensors, saved, *self.trained.values(), *tensors.values())
        if dtype and dtype != output.dtype:
            output = output.to(dtype)
        return (output, *further) if further else output

    def _resident(self, view: View) -> Parameter:
        parameter = view.parameter
        if view is not parameter and (view.rows is not None or view.requires_grad):
            view.refuse(self.op, "It takes the whole parameter, as it is or detached.")
        if parameter.catch_up():
            raise Conflict(
                f"{self.op}: the step that raised was taken on the server, and the local parameters have only now "
                "followed. Run this forward pass again."
            )
        return parameter

    def forward(self, inputs: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        """The op's results, and all that is to be saved. Saved gradients have names that begin with "grad_"."""
        return self.call_forward(inputs), saved

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        """The wanted gradients."""
        return self.call_backward(upstream, saved, self.wanted)

    def call_forward(self, inputs: Tensors, further: Sequence[str] = ()) -> Tensors:
        outputs, device = (*self.outputs, *further), _result_device(inputs)
        arrays = self.client.forward(self.op, outputs=outputs, timeout=self.timeout, **inputs, **self.attributes)
        return {name: to_tensor(array, device) for name, array in arrays.items()}

    def call_backward(self, upstream: Tensor, saved: Tensors, names: Collection[str]) -> dict[str, Tensor]:
        arrays = self.client.backward(self.op, upstream, gradients=names, **self._backward_arguments(saved))
        return {name: to_gradient(arrays[name], self.wanted[name]) for name in names}

    def call_accumulate(self, upstream: Tensor, saved: Tensors, names: Sequence[str]) -> None:
        """Lookups wait in the SDK, so that all of a model's share one call."""
        self.client.accumulate(self.op, upstream, gradients=names, defer=True, **self._backward_arguments(saved))

    def accumulate(self, upstream: Tensor, saved: Tensors, reached: Sequence[bool]) -> list[Tensor | None]:
        """Add to the gradients of those `trained` that this backward pass is for.

        Autograd gets a zero for each that DDP or a hook may wait for.
        """
        for parameter, steps, revision in self._seen:
            if parameter.handle.steps != steps or (self.reads_resident and parameter.revision() != revision):
                change = "stepped" if parameter.handle.steps != steps else "written to"
                raise Conflict(f"{self.op}: {parameter.label} was {change} between forward and backward.")
        trained = zip(self.trained.items(), reached, strict=True)
        due = {name: each for (name, each), is_reached in trained if is_reached and each.requires_grad}
        if names := [name for name, parameter in due.items() if parameter.open_gradient(upstream.device)]:
            self.call_accumulate(upstream, saved, names)
        is_sparse = bool(self.attributes.get("sparse"))  # as DDP then expects
        return [each.zero_for_autograd(is_sparse) if name in due else None for name, each in self.trained.items()]

    def _backward_arguments(self, saved: Tensors) -> dict[str, Any]:
        inputs = {name: tensor for name, tensor in saved.items() if not name.startswith("grad_")}
        return {"timeout": self.timeout, **inputs, **self.attributes}


def _result_device(inputs: Tensors) -> torch.device:
    """That of `input`, or of the table if `input` holds indices into one."""
    ranked = sorted(inputs.items(), key=lambda item: (not item[1].is_floating_point(), item[0] != "input"))
    return ranked[0][1].device if ranked else torch.device("cpu")


class _Remote(torch.autograd.Function):
    """Its first result is an empty anchor, by which `backward` finds its place in the graph without an input."""

    @staticmethod
    def forward(ctx: Any, rule: Rule, inputs: Tensors, saved: Tensors, *tracked: Tensor) -> tuple[Tensor, ...]:
        """`tracked` are the trained parameters and the inputs again, as autograd looks into no mapping."""
        results, saved = rule.forward(inputs, saved)
        output, further = results["output"], [results[name] for name in rule.outputs]
        anchor = output.new_empty(0)
        ctx.rule, ctx.input_names, ctx.saved_names = rule, tuple(inputs), tuple(saved)
        ctx.save_for_backward(anchor, *saved.values())
        ctx.mark_non_differentiable(*further)
        return anchor, output, *further

    @staticmethod
    @eager
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        rule, (anchor, *tensors), upstream = ctx.rule, ctx.saved_tensors, upstreams[1]
        saved = dict(zip(ctx.saved_names, tensors, strict=True))
        reached = [gets_gradient(node) for node, _ in ctx.next_functions[: len(rule.trained)]]
        zeros = rule.accumulate(upstream, saved, reached)
        if not rule.wanted:
            gradients = {}
        elif not torch.is_grad_enabled():
            gradients = rule.backward(upstream, saved)
        else:  # create_graph=True
            gradients = {
                name: _Final.apply(rule.op, gradient, anchor, upstream)
                for name, gradient in torch.no_grad()(rule.backward)(upstream, saved).items()
            }
        return None, None, None, *zeros, *map(gradients.get, ctx.input_names)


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
