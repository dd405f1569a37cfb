"""cross_entropy, linear_cross_entropy, nll_loss and log_softmax."""

import functools
from typing import Any

import torch
from torch import Tensor

from lossd.client._calls import Names
from lossd.client._checks import checked_flag
from lossd.client._client import Client
from lossd.client._headers import names
from lossd.protos.errors import InvalidArgument

from ._autograd import eager
from ._loss_rules import CrossEntropy, GuessingCrossEntropy, LinearCrossEntropy, NegativeLogLikelihood, class_axis
from ._ops import Plain
from ._parameters import Parameter, input_of
from ._tensors import is_autocast, tensor_of


@eager
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | Parameter | None = None,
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
    inputs, options = _request("cross_entropy", input, target, weight, sample_weight, denominator, axis)
    reduction = chosen_reduction(size_average, reduce, reduction)
    options |= {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "softcap": softcap,
        "logit_scale": logit_scale,
    }
    logits = inputs["input"]
    is_large_half = logits.dtype == torch.float16 and logits.nbytes >= GuessingCrossEntropy.LEAST_BYTES
    rule = GuessingCrossEntropy if is_large_half else CrossEntropy
    return rule("cross_entropy", options, client, timeout, names(outputs)).apply(inputs, _loss_type(inputs))


@eager
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | Parameter,
    target: Tensor,
    *,
    linear_bias: Tensor | Parameter | None = None,
    weight: Tensor | Parameter | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    sample_weight: Tensor | None = None,
    denominator: float | Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    outputs: Names = (),
    client: Client | None = None,
    timeout: float | None = None,
) -> Any:
    """`torch.nn.functional.linear_cross_entropy` on the service, with the further keywords of `cross_entropy`.

    `input` is shaped (…, D), and the head (C, D). PyTorch's `options`, on how to cut up the work, have no effect.
    """
    inputs = _inputs("linear_cross_entropy", input, target, weight, sample_weight, denominator)
    head = {"linear_weight": linear_weight, "linear_bias": linear_bias}
    inputs |= {name: input_of(name, value, "float") for name, value in head.items() if value is not None}
    attributes = {
        "reduction": reduction,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
        "denominator": denominator,
        "z_loss": z_loss,
        "softcap": softcap,
        "logit_scale": logit_scale,
    }
    rule = LinearCrossEntropy("linear_cross_entropy", attributes, client, timeout, names(outputs))
    return rule.apply(inputs, _loss_type(inputs))


@eager
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | Parameter | None = None,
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
    inputs, options = _request("nll_loss", input, target, weight, sample_weight, denominator, axis)
    options |= {"reduction": chosen_reduction(size_average, reduce, reduction), "ignore_index": ignore_index}
    rule = Plain if isinstance(weight, Parameter) else NegativeLogLikelihood  # which needs the weights at hand
    return rule("nll_loss", options, client, timeout, names(outputs)).apply(inputs, _loss_type(inputs))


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
    if dim is None:  # PyTorch's choice, and its warning
        dim = torch.nn.functional._get_softmax_dim("log_softmax", input.ndim, _stacklevel + 1)  # type: ignore[attr-defined]
    if dtype is None and is_autocast(input):  # whose choice differs between devices
        dtype = input.new_empty(0).log_softmax(0).dtype
    rule = Plain("log_softmax", {"axis": dim}, client, timeout)
    output: Tensor = rule.apply({"input": torch.atleast_1d(input.to(dtype or input.dtype))})  # type: ignore[no-untyped-call]
    return output if input.ndim else output[0]


def _inputs(
    op: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | Parameter | None,
    sample_weight: Tensor | None,
    denominator: float | Tensor | None,
) -> dict[str, Any]:
    inputs = {"input": tensor_of("input", input, "float"), "target": tensor_of("target", target, "integer or float")}
    weights = {"weight": weight, "sample_weight": sample_weight}
    for name, value in (*weights.items(), ("denominator", denominator)):
        if isinstance(value, Tensor | Parameter) and value.requires_grad and torch.is_grad_enabled():
            raise InvalidArgument(
                f"{op}: {name} requires a gradient, but gets none. "
                "Detach it, or apply it yourself to the losses of reduction='none'."
            )
    return inputs | {name: input_of(name, value, "numeric") for name, value in weights.items() if value is not None}


def _request(
    op: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | Parameter | None,
    sample_weight: Tensor | None,
    denominator: float | Tensor | None,
    axis: int | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs of a loss on logits, and the options that depend on tensors."""
    inputs = _inputs(op, input, target, weight, sample_weight, denominator)
    if (moved := _classes_last(inputs["input"], inputs["target"], axis)) is not None:
        inputs["input"], axis = moved, -1
    return inputs, {"denominator": denominator, "axis": axis}


def _classes_last(input: Tensor, labels: Tensor, axis: int | None) -> Tensor | None:
    """The input as it lies in memory, if it was transposed to put its classes second. That spares two slow copies.

    A call that the server will refuse stays as it is, so that the message has the caller's shapes.
    """
    axis = class_axis(input, axis)
    if input.is_contiguous() or labels.is_floating_point() or type(axis) is not int or not 0 <= axis < input.ndim:
        return None
    moved = input.movedim(axis, -1)
    return moved if moved.is_contiguous() and moved.shape[:-1] == labels.shape else None


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's deprecated flags outrank `reduction`. It would take a misplaced "sum" for True, and so for the mean."""
    if size_average is None and reduce is None:
        return reduction
    size_average = size_average is None or checked_flag("size_average", size_average)
    reduce = reduce is None or checked_flag("reduce", reduce)
    return torch.nn.NLLLoss(size_average=size_average, reduce=reduce).reduction  # which warns as PyTorch does


def _loss_type(inputs: dict[str, Tensor]) -> torch.dtype:
    """PyTorch's type for the loss. The service's is at least float32."""
    factors = ("input", "target", "weight") if inputs["target"].is_floating_point() else ("input",)
    dtypes = [inputs[name].dtype for name in factors if isinstance(inputs.get(name), Tensor)]
    return functools.reduce(torch.promote_types, dtypes + [torch.float32] * is_autocast(inputs["input"]))
