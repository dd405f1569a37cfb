"""nll_loss and cross_entropy: a loss for each position, and what reduces those to one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...protos.tensors import FLOATS, Array
from ..kernels import Backend, DeviceArray, Launch, SoftmaxOptions
from ..task import Step, Task
from .declaration import (
    GRAD_OUTPUT,
    INTEGER,
    NOT_NEGATIVE,
    POSITIVE,
    Arguments,
    Attribute,
    Attributes,
    Elements,
    Input,
    Op,
    Output,
    Specs,
    number,
    one_of,
)
from .loss_checks import axis_of, loss_shapes, weigh_labels
from .rows import Rows, arithmetic_type
from .softmax import row_softmax

_KERNEL_GRADIENTS = {"grad_input": "grad", "grad_target": "grad_probabilities"}


def _rows(logits: Any, attributes: Attributes, backend: Backend) -> Rows:
    return Rows.of(logits.shape, axis_of(logits.shape, attributes), logits.dtype.itemsize, backend)


def _weighted(xp: Any, weight: DeviceArray, value: DeviceArray) -> DeviceArray:
    """weight·value, where 0·∞ is 0."""
    return xp.where((weight == 0) & ~xp.isnan(value), 0, weight * value)


class _Loss:
    """One request's way through a kernel that gives each position's loss, and its gradient times a scale.

    The scale carries the reduction, the upstream gradient and the sample weights, so requests that differ
    in those still share a batch.
    """

    def __init__(self, call: Arguments, kernel: Callable[..., None], options: SoftmaxOptions) -> None:
        attributes, inputs, results, backend = call
        logits, target = inputs["input"], inputs["target"]
        self._kernel, self._options, self._results = kernel, options, results
        self._rows = rows = _rows(logits, attributes, backend)
        self._real = arithmetic_type(logits.dtype)
        self._shared = {"weight": inputs["weight"].astype(self._real)} if "weight" in inputs else {}

        self._reads = reads = {"logits": rows.by_class(logits)}
        if target.dtype in FLOATS:
            reads["probabilities"] = rows.by_class(target)
            self._total_weight = float(rows.outer * rows.inner)
        else:
            reads["labels"] = rows.by_position(target)
            weight = self._shared.get("weight")
            self._total_weight = weigh_labels(target, rows.classes, options.ignore_index, weight)
        if "sample_weight" in inputs:
            reads["sample_weight"] = rows.by_position(inputs["sample_weight"])

        reduction, denominator = attributes["reduction"], attributes["denominator"]
        self._divisor = (
            1 if reduction != "mean" else self._total_weight if denominator is None else denominator
        )
        upstream = 1.0
        if GRAD_OUTPUT in inputs and reduction == "none":
            reads[GRAD_OUTPUT] = rows.by_position(inputs[GRAD_OUTPUT])
        elif GRAD_OUTPUT in inputs:
            upstream = float(inputs[GRAD_OUTPUT].item())
        self._scale = upstream / self._divisor if self._divisor else 0.0

        self._writes = writes = {}
        self._sums = [0.0] * rows.slices if "output" in results and reduction != "none" else None
        for name, result in results.items():
            if name in _KERNEL_GRADIENTS:
                writes[_KERNEL_GRADIENTS[name]] = rows.by_class(result)
            elif name == "output" and reduction == "none":
                writes["loss"] = rows.by_position(result)
            elif name in ("lse", "entropy", "argmax"):
                writes[name] = rows.by_position(result)

    def task(self) -> Task:
        return Task(self._rows.slices, self._rows.slice_bytes, self._step, self._finish)

    def _step(self, index: int) -> Step:
        reads, writes = self._rows.cut(self._reads, index), self._rows.cut(self._writes, index)
        outer, _, inner = reads["logits"].shape
        if "labels" in reads:
            reads["labels"] = reads["labels"].astype(np.int64, copy=False)
        if self._sums is not None:
            writes["loss"] = np.empty((outer, 1, inner), self._real)

        scale: float | Array = self._scale
        sample_weight = reads.pop("sample_weight", None)
        if sample_weight is not None:
            sample_weight = sample_weight.astype(np.float64)
            if "labels" in reads:
                sample_weight[reads["labels"] == self._options.ignore_index] = 0
            scale = scale * sample_weight
        if GRAD_OUTPUT in reads:
            scale = scale * reads.pop(GRAD_OUTPUT).astype(np.float64)
        reads["scale"] = np.empty((outer, 1, inner), self._real)
        reads["scale"][...] = scale

        def reduce() -> None:
            if "loss" not in writes:
                return
            loss = writes["loss"] if sample_weight is None else _weighted(np, sample_weight, writes["loss"])
            if self._sums is not None:
                self._sums[index] = float(np.add.reduce(loss, None, np.float64))
            elif sample_weight is not None:
                writes["loss"][...] = loss

        return Step(Launch(self._kernel, self._options, reads, writes, self._shared), outer * inner, reduce)

    def _finish(self) -> None:
        if self._sums is not None:
            self._results["output"][()] = sum(self._sums) / self._divisor if self._divisor else math.nan
        if "total_weight" in self._results:
            self._results["total_weight"][()] = self._total_weight


def _negative_log_likelihood(
    backend: Backend,
    options: SoftmaxOptions,
    *,
    logits: DeviceArray,
    labels: DeviceArray,
    scale: DeviceArray,
    weight: DeviceArray | None = None,
    loss: DeviceArray | None = None,
    grad: DeviceArray | None = None,
) -> None:
    """−w[t]·x[t], which reads one element a position and so needs no loop of the back end's."""
    xp = backend.xp
    counted = labels != options.ignore_index
    labels = xp.where(counted, labels, 0)
    weights = scale.dtype.type(1) if weight is None else weight[labels]
    if loss is not None:
        picked = xp.take_along_axis(logits, labels, axis=1).astype(scale.dtype)
        loss[...] = xp.where(counted, _weighted(xp, weights, -picked), 0)
    if grad is not None:
        grad[...] = 0
        xp.put_along_axis(grad, labels, xp.where(counted, -weights * scale, 0).astype(grad.dtype), axis=1)


def _nll_loss_task(call: Arguments) -> Task:
    return _Loss(call, _negative_log_likelihood, SoftmaxOptions(call.attributes["ignore_index"])).task()


def _cross_entropy_task(call: Arguments) -> Task:
    given = call.attributes
    options = SoftmaxOptions(
        given["ignore_index"],
        given["label_smoothing"],
        given["z_loss"],
        given["softcap"] or 0.0,
        given["logit_scale"],
    )
    return _Loss(call, row_softmax, options).task()


def _scratch_bytes(inputs: Specs, attributes: Attributes, backend: Backend) -> int:
    rows = _rows(inputs["input"], attributes, backend)
    return rows.scratch_bytes(backend) + (8 * rows.classes if "weight" in inputs else 0)


_WEIGHTS = (
    Input("weight", "A weight for each class, shaped (C).", Elements.NUMERIC, optional=True),
    Input(
        "sample_weight",
        "A factor for each position's loss, which leaves the divisor alone.",
        Elements.NUMERIC,
        optional=True,
    ),
)
_ATTRIBUTES = (
    Attribute("reduction", "How the positions' losses are combined.", one_of("none", "mean", "sum"), "mean"),
    Attribute("ignore_index", "The label of positions that do not count.", INTEGER, -100),
    Attribute("denominator", "Replaces the mean's divisor, as gradient accumulation needs.", NOT_NEGATIVE),
    Attribute("axis", "The class axis: 1 by default, or 0 for 1-D input.", INTEGER),
)
_OUTPUTS = (
    Output("output", "The loss: a scalar, or a value for each position under the reduction 'none'."),
    Output(
        "total_weight", "Σ weight[target] over counted positions; for probabilities, the number of positions."
    ),
)

NLL_LOSS = Op(
    name="nll_loss",
    doc="The negative log-likelihood −weight[target]·input[target] at each position, reduced.",
    inputs=(
        Input(
            "input",
            "Log-probabilities shaped (C), (N, C) or (N, C, d…).",
            Elements.FLOAT,
            differentiable=True,
        ),
        Input("target", "Class indices, shaped like input without its class axis.", Elements.INTEGER),
        *_WEIGHTS,
    ),
    attributes=_ATTRIBUTES,
    outputs=_OUTPUTS,
    shapes=loss_shapes,
    task=_nll_loss_task,
    scratch_bytes=_scratch_bytes,
    in_place={"grad_input": "input"},
)

CROSS_ENTROPY = Op(
    name="cross_entropy",
    doc="The cross-entropy between softmax(input) and the target at each position, reduced.",
    inputs=(
        Input("input", "Logits shaped (C), (N, C) or (N, C, d…).", Elements.FLOAT, differentiable=True),
        Input(
            "target",
            "Class indices as for nll_loss, or probabilities shaped like input.",
            Elements.INTEGER_OR_FLOAT,
            differentiable=True,
        ),
        *_WEIGHTS,
    ),
    attributes=(
        *_ATTRIBUTES,
        Attribute(
            "label_smoothing",
            "The share of the target that is spread evenly over the classes.",
            number("a number from 0 to 1", lambda share: 0 <= share <= 1),
            0.0,
        ),
        Attribute(
            "z_loss",
            "Adds z_loss·lse² to each counted position, without its class weight.",
            NOT_NEGATIVE,
            0.0,
        ),
        Attribute("softcap", "Caps the scaled logits as softcap·tanh(z/softcap); −inf stays −inf.", POSITIVE),
        Attribute("logit_scale", "Multiplies the logits before anything else.", POSITIVE, 1.0),
    ),
    outputs=(
        *_OUTPUTS,
        Output("lse", "Each position's log Σ exp of the scaled and capped logits.", on_request=True),
        Output("argmax", "Each position's first likeliest class.", on_request=True),
        Output("entropy", "The entropy of each position's softmax, in nats.", on_request=True),
    ),
    shapes=loss_shapes,
    task=_cross_entropy_task,
    scratch_bytes=_scratch_bytes,
    in_place={"grad_input": "input", "grad_target": "target"},
)
