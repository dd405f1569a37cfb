"""What nll_loss and cross_entropy ask of their shapes and labels."""

import numpy as np

from lossd.protos.errors import InvalidArgument
from lossd.protos.indices import are_below, element
from lossd.protos.tensors import FLOATS, Array, Shape, Spec
from lossd.server.kernels import arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import Specs, agree, merged

from .rows import class_axis

_LABELS_AT_ONCE = 65536  # keeps the temporaries small and in cache


def axis_of(shape: Shape, attributes: Attributes) -> int:
    axis: int | None = attributes["axis"]
    return min(1, len(shape) - 1) if axis is None else axis


def loss_shapes(inputs: Specs, attributes: Attributes, problems: list[str], logits: str = "input") -> Specs:
    """`logits` is what messages call the input."""
    reduction = attributes.get("reduction")
    if attributes.get("denominator") is not None and reduction not in ("mean", None):
        problems.append(f"denominator replaces the mean's divisor, but reduction is {reduction!r}.")
    target = inputs.get("target")
    if target and target.dtype in FLOATS and attributes.get("ignore_index", -1) >= 0:
        problems.append(f"ignore_index is {attributes['ignore_index']}, but probabilities have no label to ignore.")
    if "input" not in inputs or "axis" not in attributes:
        return {}
    shape = inputs["input"].shape
    axis = class_axis(shape, axis_of(shape, attributes), problems)
    if axis is None:
        return {}

    if target and (known := _check_target(target, logits, shape, axis, problems)):
        shape = known
    classes, positions = shape[axis], _without(shape, axis)
    if classes == 0 and 0 not in positions:
        problems.append(f"{logits} {shape} has no classes on axis {axis}.")
    for name, needed in ("weight", (classes,)), ("sample_weight", positions):
        if name in inputs and not agree(inputs[name].shape, needed):
            problems.append(_mismatch(name, inputs[name].shape, logits, shape, axis, needed))
    if "sample_weight" in inputs and agree(inputs["sample_weight"].shape, positions):
        positions = merged(positions, inputs["sample_weight"].shape)

    real = arithmetic_type(inputs["input"].dtype)
    each = Spec(positions, real)
    outputs = {
        "total_weight": Spec((), real),
        "lse": each,
        "entropy": each,
        "argmax": Spec(positions, "int64"),
    }
    if reduction:
        outputs["output"] = each if reduction == "none" else Spec((), real)
    return outputs


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _mismatch(name: str, given: Shape, logits: str, shape: Shape, axis: int, needed: Shape) -> str:
    return f"{name} has shape {given}, but {logits} {shape} with classes on axis {axis} needs {needed}."


def _check_target(target: Spec, logits: str, shape: Shape, axis: int, problems: list[str]) -> Shape | None:
    """The input's shape with what the target adds to it, or None if the two disagree."""
    positions = _without(shape, axis)
    if target.dtype in FLOATS:
        if agree(target.shape, shape):
            return merged(shape, target.shape)
        hint = " Class indices need an integer type." if agree(target.shape, positions) else ""
        problems.append(
            f"target is {target.dtype} with shape {target.shape}, "
            f"but probabilities need {logits}'s shape {shape}.{hint}"
        )
    elif agree(target.shape, positions):
        return merged(shape, (*target.shape[:axis], None, *target.shape[axis:]))
    elif not positions and agree(target.shape, (1,)):  # PyTorch takes this for a single row
        return shape
    else:
        hint = ""
        if agree(target.shape, shape[:-1]):
            hint = " If the classes are on the last axis, pass axis=-1."
        elif agree(target.shape, shape):
            hint = " It takes class indices; for cross_entropy, one-hot rows need a float type."
        elif agree(target.shape, (*positions, 1)):
            hint = " Drop its last axis."
        problems.append(_mismatch("target", target.shape, logits, shape, axis, positions) + hint)
    return None


def weigh_labels(labels: Array, classes: int, ignore_index: int, weight: Array | None) -> float:
    """Check that every label is a class or `ignore_index`, and return the counted ones' total weight."""
    if weight is None and not 0 <= ignore_index < classes and are_below(labels, classes):
        return float(labels.size)
    flat, total = labels.ravel(), 0.0
    for start in range(0, len(flat), _LABELS_AT_ONCE):
        block = counted = flat[start : start + _LABELS_AT_ONCE]
        if 0 <= ignore_index < classes or not are_below(block, classes):
            counted = block[block != ignore_index]
            if not are_below(counted, classes):
                raise _out_of_range(labels, start, classes, ignore_index)
        total += len(counted) if weight is None else float(weight[counted].sum(dtype=np.float64))
    return total


def _out_of_range(labels: Array, start: int, classes: int, ignore_index: int) -> InvalidArgument:
    block = labels.reshape(-1)[start : start + _LABELS_AT_ONCE]
    index = start + int(np.argmax(((block < 0) | (block >= classes)) & (block != ignore_index)))
    label = labels.item(index)
    hint = " Classes count from 0." if label == classes else f" If it marks padding, pass ignore_index={label}."
    return InvalidArgument(
        f"{element('target', labels, index)}, but must be from 0 to {classes - 1}, "
        f"or the ignore_index {ignore_index}.{hint}"
    )
