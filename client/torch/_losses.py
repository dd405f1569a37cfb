"""cross_entropy, linear_cross_entropy, sampled_cross_entropy, nll_loss and log_softmax."""

import functools
from typing import Any

import torch
from torch import Tensor

from lossd.client._calls import Names
from lossd.client._checks import checked_flag
from lossd.client._client import Client
from lossd.client._headers import names
from lossd.protos.errors import InvalidArgument

from ._autograd import Rule, Tensors
from ._compile import eager
from ._internals import implicit_softmax_dim
from ._positions import Positions, class_axis
from ._resident.proxy import implements
from ._resident.view import View
from ._rules import GuessedUpstream, LocalGradient, PrescaledGradient, Pullback, ScaledGradient
from ._tensors import is_autocast, tensor_of

_LARGE_BYTES = 1024**2  # of logits, from which a pass over their gradient is worth sparing
_LARGE_FLOAT16_BYTES = 16 * 1024**2  # from here on, logits take longer to widen than to send twice


@eager
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    sample_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    axis: int | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    outputs: Names = (),
    client: Client | None = None,
    timeout: float | None = None,
) -> Any:
    """`torch.nn.functional.cross_entropy` on the service, with the op's further options as keywords.

    With `outputs`, any of "total_weight", "lse", "argmax" and "entropy", it gives a tuple of the loss and those.
    """
    inputs = _inputs("cross_entropy", input, target, denominator, weight=weight, sample_weight=sample_weight)
    inputs["input"], axis = _classes_last(inputs["input"], inputs["target"], axis)
    reduction, positions = chosen_reduction(size_average, reduce, reduction), Positions(axis, ignore_index)
    attributes = {"reduction": reduction, "ignore_index": ignore_index, "denominator": denominator, "axis": axis}
    attributes |= {"label_smoothing": label_smoothing, "z_loss": z_loss, "softcap": softcap, "logit_scale": logit_scale}
    call, fused = ("cross_entropy", attributes, client, timeout, names(outputs)), ("input", "target")
    if (logits := inputs["input"]).nbytes < _LARGE_BYTES:
        rule = ScaledGradient(*call, fused=fused, factor=positions.factor)
    else:
        shape = positions.shape(logits.shape) if str(reduction).lower() == "none" else ()
        if logits.dtype == torch.float16 and logits.nbytes >= _LARGE_FLOAT16_BYTES:
            return GuessedUpstream(*call, fused=fused, output_shape=shape).apply(inputs, dtype=_loss_type(inputs))
        rule = PrescaledGradient(*call, fused=fused, factor=positions.factor, output_shape=shape)
    return rule.apply(inputs, _all_but_input(inputs), _loss_type(inputs))


@implements(getattr(torch.nn.functional, "linear_cross_entropy", None))  # which older releases lack
@eager
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    sample_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    cosine: bool = False,
    margin: float = 0.0,
    angular_margin: float = 0.0,
    outputs: Names = (),
    client: Client | None = None,
    timeout: float | None = None,
) -> Any:
    """`torch.nn.functional.linear_cross_entropy` on the service, with the further keywords of `cross_entropy`.

    `input` is shaped (…, D), and the head (C, D). PyTorch's `options`, on how to cut up the work, have no effect.
    With `cosine` the logits are cosines, and the target's gets `angular_margin` (ArcFace) and `margin` (CosFace).
    """
    inputs = _inputs("linear_cross_entropy", input, target, denominator, weight=weight, sample_weight=sample_weight)
    head = _head(linear_weight, linear_bias)
    attributes: dict[str, Any] = {"reduction": reduction, "ignore_index": ignore_index, "denominator": denominator}
    attributes |= {"label_smoothing": label_smoothing, "z_loss": z_loss, "softcap": softcap, "logit_scale": logit_scale}
    attributes |= {"cosine": cosine, "margin": margin, "angular_margin": angular_margin}
    # The head's gradient sums over positions, so only one upstream gradient for all can scale it afterwards.
    comes_along = str(reduction).lower() != "none" and not any(isinstance(each, View) for each in head.values())
    call = "linear_cross_entropy", attributes, client, timeout, names(outputs)
    return _head_loss(call, inputs | head, ignore_index, tuple(head) if comes_along else ())


@eager
def sampled_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    negatives: Tensor,
    log_q: Tensor | None = None,
    target_log_q: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    denominator: float | Tensor | None = None,
    logit_scale: float = 1.0,
    cosine: bool = False,
    margin: float = 0.0,
    angular_margin: float = 0.0,
    sparse: bool = False,
    outputs: Names = (),
    client: Client | None = None,
    timeout: float | None = None,
) -> Any:
    """`linear_cross_entropy` over each position's target and its `negatives`: (K) for all positions, or (…, K).

    A negative that is its position's target is left out. `log_q` and `target_log_q` are subtracted from the final
    logits. The head's gradient is a lookup's, and `sparse` means what it does for `embedding`.
    """
    constants = {"log_q": log_q, "target_log_q": target_log_q, "sample_weight": sample_weight}
    inputs = _inputs("sampled_cross_entropy", input, target, denominator, **constants)
    inputs |= _head(linear_weight, linear_bias) | {"negatives": tensor_of("negatives", negatives, "integer")}
    attributes: dict[str, Any] = {"reduction": reduction, "ignore_index": ignore_index, "denominator": denominator}
    attributes |= {"logit_scale": logit_scale, "cosine": cosine, "margin": margin, "angular_margin": angular_margin}
    call = "sampled_cross_entropy", attributes | {"sparse": sparse}, client, timeout, names(outputs)
    return _head_loss(call, inputs, ignore_index)


def _head(linear_weight: Tensor, linear_bias: Tensor | None) -> dict[str, Tensor]:
    head = {"linear_weight": linear_weight, "linear_bias": linear_bias}
    return {name: tensor_of(name, value, "float") for name, value in head.items() if value is not None}


def _head_loss(
    call: tuple[Any, ...], inputs: dict[str, Any], ignore_index: int | None, summed: tuple[str, ...] = ()
) -> Any:
    factor, fused = Positions(-1, ignore_index).factor, ("input", *summed)
    rule = ScaledGradient(*call, fused=fused, factor=factor, summed=summed, residuals=("normalizer",))
    widened = {name: _widened(inputs[name], rule.attributes["cosine"]) for name in fused}
    return rule.apply(inputs | widened, {"target": inputs["target"]}, _loss_type(inputs))


def _widened(rows: Tensor, cosine: bool) -> Tensor:
    """As Forward gets them. Backward must get the same, or the server would not find the products that it has saved."""
    if rows.dtype != torch.float16 or isinstance(rows, View) or not (rows.requires_grad and torch.is_grad_enabled()):
        return rows
    wide = rows.float()
    if cosine:  # a zero row's gradient would overflow float16 at any loss scale
        is_zero, largest = (rows == 0).all(dim=-1, keepdim=True), torch.finfo(rows.dtype).max
        wide.register_hook(lambda grad: grad.clamp(-largest, largest).where(is_zero, grad))  # type: ignore[no-untyped-call]
    return wide


@eager
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    sample_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    axis: int | None = None,
    outputs: Names = (),
    client: Client | None = None,
    timeout: float | None = None,
) -> Any:
    """`torch.nn.functional.nll_loss` on the service, with the op's further options as keywords.

    With `outputs="total_weight"` it gives a tuple of the loss and that.
    """
    inputs = _inputs("nll_loss", input, target, denominator, weight=weight, sample_weight=sample_weight)
    inputs["input"], axis = _classes_last(inputs["input"], inputs["target"], axis)
    reduction = chosen_reduction(size_average, reduce, reduction)
    attributes = {"reduction": reduction, "ignore_index": ignore_index, "denominator": denominator, "axis": axis}
    call = "nll_loss", attributes, client, timeout, names(outputs)
    if isinstance(weight, View):  # a local gradient needs the weights at hand
        return Rule(*call).apply(inputs, dtype=_loss_type(inputs))

    def pullback(results: Tensors) -> Pullback:
        divisor = results["total_weight"] if denominator is None else denominator
        is_mean = (reduction or "mean").lower() == "mean"
        return functools.partial(Positions(axis, ignore_index).nll_gradient, float(divisor) if is_mean else 1.0)

    return LocalGradient(*call, pullback=pullback).apply(inputs, _all_but_input(inputs), _loss_type(inputs))


@eager
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    client: Client | None = None,
    timeout: float | None = None,
) -> Tensor:
    """`torch.nn.functional.log_softmax` on the service."""
    input = tensor_of("input", input, "float")
    if dim is None:
        dim = implicit_softmax_dim("log_softmax", input.ndim, _stacklevel + 1)
    if dtype is None and is_autocast(input):  # whose choice differs between devices
        dtype = input.new_empty(0).log_softmax(0).dtype
    rule = Rule("log_softmax", {"axis": dim}, client, timeout)
    output: Tensor = rule.apply({"input": torch.atleast_1d(input.to(dtype or input.dtype))})  # type: ignore[no-untyped-call]
    return output if input.ndim else output[0]


def _inputs(op: str, input: Tensor, target: Tensor, denominator: object, **weights: object) -> dict[str, Any]:
    for name, value in (*weights.items(), ("denominator", denominator)):
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            hint = "" if name.endswith("log_q") else ", or apply it yourself to the losses of reduction='none'"
            raise InvalidArgument(f"{op}: {name} requires a gradient, but gets none. Detach it{hint}.")
    inputs = {"input": tensor_of("input", input, "float"), "target": tensor_of("target", target, "integer or float")}
    return inputs | {name: tensor_of(name, value, "numeric") for name, value in weights.items() if value is not None}


def _all_but_input(inputs: dict[str, Any]) -> Tensors:
    return {name: each for name, each in inputs.items() if name != "input" and not isinstance(each, View)}


def _classes_last(input: Tensor, labels: Tensor, axis: int | None) -> tuple[Tensor, int | None]:
    """The input as it lies in memory, if it was transposed, and its axis of classes. That spares two slow copies.

    A call that the server will refuse stays as it is, so that the message has the caller's shapes.
    """
    classes = class_axis(input.ndim, axis)
    if input.is_contiguous() or labels.is_floating_point() or type(classes) is not int or not 0 <= classes < input.ndim:
        return input, axis
    moved = input.movedim(classes, -1)
    return (moved, -1) if moved.is_contiguous() and moved.shape[:-1] == labels.shape else (input, axis)


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's deprecated flags outrank `reduction`. It would take a misplaced "sum" for True, and so for the mean."""
    if size_average is None and reduce is None:
        return reduction
    size_average = size_average is None or checked_flag("size_average", size_average)
    reduce = reduce is None or checked_flag("reduce", reduce)
    return torch.nn.NLLLoss(size_average=size_average, reduce=reduce).reduction  # which warns as PyTorch does


def _loss_type(inputs: dict[str, Tensor]) -> torch.dtype:
    """PyTorch's type for the loss. The service's is at least float32."""
    dtype = inputs["input"].dtype
    for factor in (inputs["target"], inputs.get("weight")) if inputs["target"].is_floating_point() else ():
        if factor is not None and not isinstance(factor, View):
            dtype = torch.promote_types(dtype, factor.dtype)
    return torch.float32 if dtype.itemsize < 4 and is_autocast(inputs["input"]) else dtype
