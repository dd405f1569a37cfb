"""A loss and its gradient for one round trip, which comes before the upstream gradient is known."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ._autograd import Rule, Tensors, graph_is_retained
from ._ops import Plain
from ._tensors import to_tensor, to_tensors


def class_axis(input: Tensor, axis: int | None) -> int:
    return min(1, input.ndim - 1) if axis is None else axis


def _by_position(values: Tensor, shape: torch.Size, axis: int) -> Tensor:
    """A value for each position, or one for all, shaped to broadcast over the classes of an input of `shape`."""
    return values.unsqueeze(axis) if values.ndim == len(shape) - 1 else values.reshape([1] * len(shape))


def _counted(labels: Tensor, rule: Rule) -> Tensor:
    """The server has checked that a negative label is the ignored one, whether that was given or is the default."""
    ignore_index = rule.options["ignore_index"]
    return labels >= 0 if ignore_index is None else labels != ignore_index


def _fused_call(
    rule: Rule, inputs: Tensors, wanted: Sequence[str], upstream: np.ndarray | None, further: Sequence[str] = ()
) -> tuple[Tensors, Tensors]:
    """The results of the CrossEntropy RPC, and the wanted gradients under names such as "grad_input"."""
    others: dict[str, Any] = {name: tensor for name, tensor in inputs.items() if name != "input"}
    outputs = [*rule.outputs, *further, *[f"grad_{name}" for name in wanted if name != "input"]]
    call = getattr(rule.client, rule.op)
    arrays = dict(
        call(inputs["input"], grad_output=upstream, outputs=outputs, timeout=rule.timeout, **others, **rule.options)
    )
    arrays["output"], arrays["grad_input"] = arrays["loss"], arrays["grad"]
    gradients = {f"grad_{name}": to_tensor(arrays[f"grad_{name}"], inputs[name].device) for name in wanted}
    return to_tensors(
        {name: arrays[name] for name in ("output", *rule.outputs, *further)}, inputs["input"].device
    ), gradients


def _handed_over(gradient: Tensor) -> Tensor:
    """A saved gradient that autograd and the caller may change. Where nothing needs it again, that costs no copy."""
    return gradient.clone() if graph_is_retained() else gradient.detach()


class CrossEntropy(Plain):
    """Takes the gradients for an upstream gradient of 1 along with the loss, and scales them in the backward pass.

    float16 travels as float32, or small gradients would be 0 before loss scaling could save them.
    """

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        if not wanted:
            return super().forward(inputs, wanted)
        self._dtypes = {name: inputs[name].dtype for name in wanted}
        widened = {name: inputs[name].float() for name in wanted if inputs[name].dtype == torch.float16}
        results, gradients = _fused_call(self, {**inputs, **widened}, wanted, None)
        self._axis = class_axis(inputs["input"], self.options["axis"])
        return results, {**gradients, **{name: tensor for name, tensor in inputs.items() if name != "input"}}

    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        gradients = {name: _handed_over(saved[f"grad_{name}"]) for name in wanted}
        if not (upstream == 1).all():
            shape, target = gradients[wanted[0]].shape, saved["target"]
            scale = _by_position(upstream, shape, self._axis)
            if not target.is_floating_point() and not upstream.isfinite().all():  # ignored rows stay 0
                labels = _by_position(target.to(scale.device, torch.int64), shape, self._axis)
                scale = scale.where(_counted(labels, self), 0)
            for gradient in gradients.values():
                # As a number, one scale spares a 16-bit gradient its conversion to the type of a tensor.
                gradient.mul_(scale.item() if scale.numel() == 1 else scale.to(gradient.device))
        return {name: gradient.to(self._dtypes[name]) for name, gradient in gradients.items()}


class LinearCrossEntropy(CrossEntropy):
    """The hidden states' gradient comes with the loss. The head's sums over positions, so it waits for Backward."""

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        self.note_places(inputs)
        hidden, further = inputs["input"], ["normalizer"] * bool(self.trained or set(wanted) - {"input"})
        if "input" in wanted:
            self._dtypes, self._axis = {"input": hidden.dtype}, -1
            widened = hidden.float() if hidden.dtype == torch.float16 else hidden
            results, gradients = _fused_call(self, {**inputs, "input": widened}, ["input"], None, further)
        else:
            arrays = self.client.forward(
                self.op, outputs=[*self.outputs, *further], timeout=self.timeout, **inputs, **self.options
            )
            results, gradients = to_tensors(arrays, hidden.device), {}
        kept = {**inputs, "normalizer": results["normalizer"]} if further else {"target": inputs["target"]}
        return results, {**kept, **gradients}

    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        gradients = dict(super().backward(upstream, saved, ["input"])) if "input" in wanted else {}
        if others := [name for name in wanted if name != "input"]:
            gradients |= Plain.backward(
                self, upstream, {name: saved[name] for name in (*self.shapes, "normalizer")}, others
            )
        return gradients


class GuessingCrossEntropy(Plain):
    """For large float16 logits, which take longer to widen than to send twice.

    It sends the upstream gradient that the last such loss got, for every position: a loss scale holds for thousands
    of steps. If that proves wrong it calls Backward, so the guess decides the time and never the result.
    """

    LEAST_BYTES = 16 * 1024**2
    _last_upstream: ClassVar[float] = 1.0

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        if not wanted:
            return super().forward(inputs, wanted)
        self.note_places(inputs)
        guess = GuessingCrossEntropy._last_upstream
        logits, is_reduced = inputs["input"], str(self.options["reduction"]).lower() != "none"
        axis = class_axis(logits, self.options["axis"])
        positions = [size for n, size in enumerate(logits.shape) if axis not in (n, n - logits.ndim)]
        upstream = None if guess == 1 else np.full(() if is_reduced else positions, guess, np.float32)
        results, gradients = _fused_call(self, inputs, wanted, upstream)
        return results, {**inputs, **gradients, "guess": torch.tensor(guess, dtype=torch.float64, device="cpu")}

    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        GuessingCrossEntropy._last_upstream = upstream.reshape(-1)[0].item()
        if (upstream == saved["guess"].item()).all():
            return {name: _handed_over(saved[f"grad_{name}"]) for name in wanted}
        return super().backward(upstream, {name: saved[name] for name in self.shapes}, wanted)


class NegativeLogLikelihood(Plain):
    """Its gradient is one number for each position, whatever the input holds, so it is filled in here."""

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        results, _ = super().forward(inputs, wanted)
        self._dtype, self._axis = inputs["input"].dtype, class_axis(inputs["input"], self.options["axis"])
        self._divisor = 1.0
        if (self.options["reduction"] or "mean").lower() == "mean":
            denominator = self.options["denominator"]
            self._divisor = float(results["total_weight"] if denominator is None else denominator)
        return results, {name: tensor for name, tensor in inputs.items() if name != "input"}

    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        shape, device = self.shapes["input"], self.devices["input"]
        labels = _by_position(saved["target"].to(device, torch.int64), shape, self._axis)
        counted = _counted(labels, self)
        labels = labels.where(counted, 0)
        values = _by_position(upstream, shape, self._axis) * (-1 / self._divisor if self._divisor else 0)
        if "weight" in saved:
            values = values * saved["weight"].to(values)[labels]
        if "sample_weight" in saved:
            values = values * _by_position(saved["sample_weight"].to(values), shape, self._axis)
        gradient = _zeros(shape, self._dtype, device)
        return {"input": gradient.scatter_(self._axis, labels, values.where(counted, 0).to(self._dtype))}


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)  # which the system clears, and faster
