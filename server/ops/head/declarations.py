"""linear_cross_entropy and linear_top_k: a classifier head with what follows it."""

import dataclasses
import functools
import math
from collections.abc import Collection

from lossd.protos.tensors import FLOATS, Spec
from lossd.server.kernels import Backend, arithmetic_type
from lossd.server.ops.core.attributes import Attribute, Attributes, integer
from lossd.server.ops.core.declaration import (
    Arrays,
    Elements,
    Input,
    Op,
    Output,
    Program,
    Specs,
    ValueAndGradient,
    agree,
    merged,
)
from lossd.server.ops.core.stages import byte_count, sizes
from lossd.server.ops.loss.checks import loss_shapes
from lossd.server.ops.loss.declarations import CROSS_ENTROPY
from lossd.server.scheduling.task import Stages

from .loss import HeadLoss
from .top_k import top_k
from .walk import walk_bytes


def _logits(inputs: Specs, problems: list[str]) -> Spec | None:
    """What the head would give."""
    hidden, matrix, bias = (inputs.get(name) for name in ("input", "linear_weight", "linear_bias"))
    if matrix and (len(matrix.shape) != 2 or matrix.shape[1] == 0):
        problems.append(
            f"linear_weight has shape {matrix.shape}, but needs (classes, width) with a width of 1 or more."
        )
        return None
    if not matrix:
        return None
    classes = matrix.shape[:1]
    if bias and not agree(bias.shape, classes):
        problems.append(f"linear_bias has shape {bias.shape}, but linear_weight {matrix.shape} needs {classes}.")
    elif bias:
        classes = merged(classes, bias.shape)
    if hidden and not agree(hidden.shape[-1:], matrix.shape[1:]):
        hint = " Transpose linear_weight." if agree(hidden.shape[-1:], matrix.shape[:1]) else ""
        problems.append(
            f"input has shape {hidden.shape}, but linear_weight {matrix.shape} "
            f"needs a last axis of {matrix.shape[1]}.{hint}"
        )
    return Spec(hidden.shape[:-1] + classes, hidden.dtype) if hidden else None


def _loss_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    others = {name: spec for name, spec in inputs.items() if name != "input"}
    logits = _logits(inputs, problems)
    outputs = loss_shapes(
        others | ({"input": logits} if logits else {}), {**attributes, "axis": -1}, problems, "the head's output"
    )
    if not outputs:
        return {}
    normalizer = Spec(outputs["lse"].shape, "float64")
    if (given := inputs.get("normalizer")) and not (
        agree(given.shape, normalizer.shape) and given.dtype == normalizer.dtype
    ):
        problems.append(f"normalizer is {given}, but Forward gives {normalizer}.")
    return {**outputs, "normalizer": normalizer}


def _top_k_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    logits, k = _logits(inputs, problems), attributes.get("k")
    if logits is None or k is None:
        return {}
    if (classes := logits.shape[-1]) is not None and k > classes:
        problems.append(f"k is {k}, but linear_weight has only {classes} classes.")
    shape = (*logits.shape[:-1], k)
    return {"output": Spec(shape, arithmetic_type(logits.dtype)), "indices": Spec(shape, "int64")}


def _prepare_loss(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    (classes, width), itemsize = sizes(inputs["linear_weight"]), arithmetic_type(inputs["input"].dtype).itemsize
    weight_bytes = itemsize * classes if "weight" in inputs else 0
    scratch_bytes = walk_bytes(backend, inputs, 256 + 4 * itemsize * width, tiles=8) + weight_bytes
    # On a device, a slice also holds its span of the probabilities and of the gradients that are returned.
    shared_bytes = byte_count(inputs["input"])
    if inputs["target"].dtype in FLOATS:
        shared_bytes += 2 * byte_count(inputs["target"])
    if "grad_linear_weight" in wanted:
        shared_bytes += byte_count(inputs["linear_weight"])

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        yield from HeadLoss(backend, attributes, arrays, results).stages()

    return Program(stages, scratch_bytes, shared_bytes)


def _prepare_top_k(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    rows, k = math.prod(sizes(inputs["input"])[:-1]), attributes["k"]
    sorting_bytes = 256 * k * min(rows, backend.tile_rows) * backend.workers
    return Program(functools.partial(top_k, backend), walk_bytes(backend, inputs, 16 * k, tiles=24) + sorting_bytes)


_HEAD = (
    Input("input", "Hidden states shaped (…, D).", Elements.FLOAT, differentiable=True),
    Input("linear_weight", "The head, shaped (C, D).", Elements.FLOAT, differentiable=True, held_whole=True),
    Input("linear_bias", "Shaped (C).", Elements.FLOAT, optional=True, differentiable=True, held_whole=True),
)

LINEAR_CROSS_ENTROPY = Op(
    name="linear_cross_entropy",
    doc="cross_entropy of the logits input·linear_weightᵀ + linear_bias, which are never held at once.",
    inputs=(
        *_HEAD,
        Input(
            "target",
            "Class indices shaped (…), or probabilities shaped (…, C).",
            Elements.INTEGER_OR_FLOAT,
            differentiable=True,
            gradient_on_request=True,
        ),
        *[each for each in CROSS_ENTROPY.inputs if each.optional],
        Input(
            "normalizer",
            "The output of that name, which every gradient then uses. It spares the head's a pass.",
            Elements.FLOAT,
            optional=True,
        ),
    ),
    attributes=tuple(each for each in CROSS_ENTROPY.attributes if each.name != "axis"),
    outputs=(*CROSS_ENTROPY.outputs, Output("normalizer", "Each counted position's lse, in float64.", on_request=True)),
    shapes=_loss_shapes,
    prepare=_prepare_loss,
    value_and_gradient=ValueAndGradient("input", alias="hidden"),
)

LINEAR_TOP_K = Op(
    name="linear_top_k",
    doc="The k largest of the logits input·linear_weightᵀ + linear_bias, which are never held at once.",
    inputs=tuple(dataclasses.replace(each, differentiable=False) for each in _HEAD),
    attributes=(Attribute("k", "How many classes to give for each position.", integer(1), required=True),),
    outputs=(
        Output("output", "Those logits, shaped (…, k), from the largest down. NaN counts as +∞."),
        Output("indices", "Their classes. Among equals the first comes first."),
    ),
    shapes=_top_k_shapes,
    prepare=_prepare_top_k,
)
