"""Rules that spare the backward pass its call. An op's own function tells them what is particular to the op."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lossd.client._client import Client

from ._autograd import Rule, Tensors
from ._internals import graph_is_retained
from ._tensors import Like, to_tensor

type Pullback = Callable[[Tensor, Tensors, Like], Tensor]  # of the upstream gradient, what was saved, an input


@dataclass(eq=False, kw_only=True)
class LocalGradient(Rule):
    """For a gradient that takes less time to compute here than to fetch."""

    pullback: Callable[[Tensors], Pullback]  # given the op's results

    def forward(self, inputs: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        results = self.call_forward(inputs)
        self._gradient = self.pullback(results)
        return results, saved

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        return {name: self._gradient(upstream, saved, like) for name, like in self.wanted.items()}


@dataclass(eq=False, kw_only=True)
class ValueAndGradient(Rule):
    """For an op that declares value-and-gradient: gradients come with the value, before the upstream one is known."""

    fused: Sequence[str]  # the inputs whose gradients come that way; the first is the one that the op declares

    def call_fused(
        self, inputs: Tensors, names: Collection[str], further: Sequence[str] = (), upstream: Tensor | None = None
    ) -> tuple[Tensors, dict[str, Tensor]]:
        """The results, and the gradients of `names`, to save."""
        outputs, device = (*self.outputs, *further), inputs[self.fused[0]].device
        keys = {name: "grad" if name == self.fused[0] else f"grad_{name}" for name in names}
        asked = [*outputs, *[key for key in keys.values() if key != "grad"]]
        arrays = self.client.value_and_gradient(
            self.op, outputs=asked, timeout=self.timeout, grad_output=upstream, **inputs, **self.attributes
        )
        results = {name: to_tensor(arrays[name], device) for name in outputs}
        results["output"] = to_tensor(arrays["loss"], device)
        return results, {f"grad_{name}": to_tensor(arrays[key], self.wanted[name].device) for name, key in keys.items()}


@dataclass(eq=False, kw_only=True)
class ScaledGradient(ValueAndGradient):
    """Takes the gradients for an upstream gradient of 1, and scales them in the backward pass.

    float16 travels as float32, or small gradients would be 0 before loss scaling could save them.
    Gradients that are not `fused` take a Backward, for which all inputs are saved.
    """

    factor: Pullback  # the upstream gradient, shaped to multiply an input's
    summed: Sequence[str] = ()  # fused inputs whose gradients sum over the positions, and so need no `factor`
    residuals: Sequence[str] = ()  # outputs that Backward takes as inputs

    def forward(self, inputs: Tensors, saved: Tensors, upstream: Tensor | None = None) -> tuple[Tensors, Tensors]:
        self._taken = fused = [name for name in self.fused if name in self.wanted]
        needs_backward = self.trained or len(fused) < len(self.wanted)
        residuals = self.residuals if needs_backward else ()
        if fused:
            widened = {name: inputs[name].float() for name in fused if self.wanted[name].dtype == torch.float16}
            results, gradients = self.call_fused({**inputs, **widened}, fused, residuals, upstream)
        else:
            results, gradients = self.call_forward(inputs, residuals), {}
        if needs_backward:
            saved = {**inputs, **{name: results[name] for name in residuals}}
        return results, {**saved, **gradients}

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        gradients = {}
        for name in self._taken:
            gradient, like = _take(saved, name), self.wanted[name]
            if not _is_all(upstream, 1):
                factor = upstream if name in self.summed else self.factor(upstream, saved, like)
                # As a number, one factor spares a 16-bit gradient its conversion to the type of a tensor.
                gradient.mul_(factor.item() if factor.numel() == 1 else factor.to(like.device))
            gradients[name] = gradient if gradient.dtype == like.dtype else gradient.to(like.dtype)
        if others := self.wanted.keys() - gradients.keys():
            gradients |= self.call_backward(upstream, saved, sorted(others))
        return gradients


@dataclass(slots=True)
class _Guesses:
    """At the upstream gradient of a client's next large loss."""

    last: float = 1.0  # of float16 logits
    candidate: float = 1.0  # the last one of other logits
    steady: float = 1.0  # that, if it came twice in a row


_guesses: WeakKeyDictionary[Client, _Guesses] = WeakKeyDictionary()  # each client has its own, which end with it
_FURTHEST_GUESS = 2.0**32  # from 1, as a factor: beyond it a gradient could overflow or vanish before it is corrected


@dataclass(eq=False, kw_only=True)
class PrescaledGradient(ScaledGradient):
    """Takes all gradients for an upstream gradient that has stayed the same, as under gradient accumulation.

    That spares a pass over them. After a wrong guess they are scaled by the ratio. Only powers of two are guessed,
    with which both ways round alike, so that a resumed run does not differ from one that went on.
    """

    output_shape: Sequence[int]

    def forward(self, inputs: Tensors, saved: Tensors, upstream: Tensor | None = None) -> tuple[Tensors, Tensors]:
        guess = _guesses.setdefault(self.client, _Guesses()).steady
        upstream, of_guess = _as_upstream(guess, self.output_shape)
        results, saved = super().forward(inputs, saved, upstream)
        return results, {**saved, **of_guess}

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        guesses, value = _guesses[self.client], upstream.reshape(-1)[0].item()
        is_usable = math.frexp(value)[0] == 0.5 and 1 / _FURTHEST_GUESS <= value <= _FURTHEST_GUESS
        is_usable = is_usable and _is_all(upstream, value)
        guesses.steady, guesses.candidate = value if is_usable and value == guesses.candidate else 1.0, value
        guess = saved["grad_output"].item()
        if guess != 1:
            wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
            upstream = wide / wide.new_tensor(guess)
        return super().backward(upstream, saved)


@dataclass(eq=False, kw_only=True)
class GuessedUpstream(ValueAndGradient):
    """Takes the gradients for the upstream gradient that this client's last such call got, and never scales them.

    A loss scale holds for thousands of steps. A wrong guess costs a Backward, so it never decides the result.
    """

    output_shape: Sequence[int]

    def forward(self, inputs: Tensors, saved: Tensors) -> tuple[Tensors, Tensors]:
        if not self.wanted:
            return super().forward(inputs, saved)
        upstream, of_guess = _as_upstream(_guesses.setdefault(self.client, _Guesses()).last, self.output_shape)
        results, gradients = self.call_fused(inputs, self.wanted, upstream=upstream)
        return results, {**saved, **gradients, **of_guess}

    def backward(self, upstream: Tensor, saved: Tensors) -> dict[str, Tensor]:
        _guesses[self.client].last = upstream.reshape(-1)[0].item()
        if _is_all(upstream, saved["grad_output"].item()):
            return {name: _take(saved, name) for name in self.wanted}
        return super().backward(upstream, saved)


def _as_upstream(guess: float, shape: Sequence[int]) -> tuple[Tensor | None, Tensors]:
    """For the call, and to be saved: under activation checkpointing the guess may change with the gradients."""
    number = torch.tensor(guess, dtype=torch.float64, device="cpu")
    return None if guess == 1 else number.expand(shape), {"grad_output": number}


def _take(saved: Tensors, name: str) -> Tensor:
    """An input's saved gradient, for autograd and the caller to change. It is copied only if it is needed again."""
    gradient = saved[f"grad_{name}"]
    return gradient.clone() if graph_is_retained() else gradient.detach()


def _is_all(tensor: Tensor, value: float) -> bool:
    return bool((tensor == value).all() if tensor.ndim else tensor.item() == value)
