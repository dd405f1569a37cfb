"""What the ops of a head ask of their shapes and attributes."""

from lossd.protos.shards import Shard
from lossd.protos.tensors import FLOATS, Shape, Spec
from lossd.server.kernels import arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import Specs, agree, merged
from lossd.server.ops.core.stages import count, sizes
from lossd.server.ops.loss.checks import loss_shapes

from .sampled import INDICES, VALUES
from .state import SENT_MEMBERS


def _logits(inputs: Specs, attributes: Attributes, problems: list[str]) -> Spec | None:
    """What the whole head would give."""
    hidden, matrix, bias = (inputs.get(name) for name in ("input", "linear_weight", "linear_bias"))
    if bias and attributes.get("cosine"):
        problems.append("linear_bias is given, but a cosine has no bias. Leave it out.")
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
    if shard := attributes.get("shard"):
        rows = 0 if "states" in inputs else Shard(*shard[:2]).rows(shard[2])
        if not agree(classes, (rows,)):
            problems.append(f"linear_weight has shape {matrix.shape}, but the shard {shard} needs {rows} rows.")
        classes = shard[2:]
    return Spec(hidden.shape[:-1] + classes, hidden.dtype) if hidden else None


def head_loss_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    for name in filter(attributes.get, ("margin", "angular_margin")):
        if not attributes.get("cosine", True):
            problems.append(f"{name} is {attributes[name]}, but only a cosine takes a margin. Pass cosine=True.")
        if "target" in inputs and inputs["target"].dtype in FLOATS:
            problems.append(f"{name} is {attributes[name]}, but probabilities have no label to give it to.")
    others = {name: spec for name, spec in inputs.items() if name != "input"}
    logits = _logits(inputs, attributes, problems)
    outputs = loss_shapes(
        others | ({"input": logits} if logits else {}), {**attributes, "axis": -1}, problems, "the head's output"
    )
    if not outputs:
        return {}
    positions, shards = outputs["lse"].shape, (attributes.get("shard") or (0, 1))[1]
    normalizer, state = Spec(positions, "float64"), Spec((*positions, len(SENT_MEMBERS)), "float64")
    for name, needed in ("normalizer", normalizer), ("states", Spec((shards, *state.shape), state.dtype)):
        if (given := inputs.get(name)) and not (agree(given.shape, needed.shape) and given.dtype == needed.dtype):
            problems.append(f"{name} is {given}, but Forward gives {needed}.")
    rows = Spec((*positions, *inputs["input"].shape[-1:]), outputs["lse"].dtype)
    of_shards = {"state": state, "softmax_rows": rows, "target_rows": rows}
    return {**outputs, "normalizer": normalizer, **of_shards, "shares": Spec((*positions, shards + 1), "float64")}


def sampled_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    outputs = dict(head_loss_shapes(inputs, attributes, problems))
    negatives = inputs.get("negatives")
    if negatives and "log_q" in inputs and not agree(inputs["log_q"].shape, negatives.shape):
        problems.append(f"log_q has shape {inputs['log_q'].shape}, but needs that of negatives, {negatives.shape}.")
    if not outputs:
        return {}
    positions = outputs["lse"].shape
    if negatives and len(negatives.shape) != 1 and not _is_a_list_for_each(negatives.shape, positions):
        problems.append(
            f"negatives has shape {negatives.shape}, but needs (K) for all positions, or {_lists(positions)} for each."
        )
    if "target_log_q" in inputs and not agree(inputs["target_log_q"].shape, positions):
        problems.append(
            f"target_log_q has shape {inputs['target_log_q'].shape}, but needs the positions', {positions}."
        )
    return {**outputs, **(_sparse_parts(inputs) if attributes.get("sparse") else {})}


def _is_a_list_for_each(shape: Shape, positions: Shape) -> bool:
    return bool(shape) and agree(shape[:-1], positions)


def _lists(positions: Shape) -> str:
    return f"({', '.join([*map(str, positions), 'K'])})"


def _sparse_parts(inputs: Specs) -> Specs:
    table = inputs["linear_weight"]
    return {INDICES: Spec([None], "int64"), VALUES: Spec([None, table.shape[1]], table.dtype)}


def compact_head_gradient(inputs: Specs, attributes: Attributes) -> Specs:
    """If most of the head's rows cannot have been drawn."""
    drawn = count(inputs["target"]) + count(inputs["negatives"])
    return _sparse_parts(inputs) if 4 * drawn < sizes(inputs["linear_weight"])[0] else {}


def top_k_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    logits, k = _logits(inputs, attributes, problems), attributes.get("k")
    if logits is not None:
        _check_exclusions(inputs.get("exclude"), inputs.get("exclude_offsets"), logits.shape[:-1], problems)
    if logits is None or k is None:
        return {}
    if (classes := logits.shape[-1]) is not None and k > classes:
        problems.append(f"k is {k}, but linear_weight has only {classes} classes.")
    shape = (*logits.shape[:-1], k)
    return {"output": Spec(shape, arithmetic_type(logits.dtype)), "indices": Spec(shape, "int64")}


def _check_exclusions(exclude: Spec | None, offsets: Spec | None, positions: Shape, problems: list[str]) -> None:
    flat = (None,) if None in positions else (count(Spec(positions, "int64")),)
    if offsets and not exclude:
        problems.append("exclude_offsets is given, but exclude is missing.")
    elif exclude and offsets:
        if len(exclude.shape) != 1:
            problems.append(f"exclude has shape {exclude.shape}, but with exclude_offsets it needs 1 axis.")
        if not agree(offsets.shape, flat) and not agree(offsets.shape, positions):
            problems.append(f"exclude_offsets has shape {offsets.shape}, but needs a start for each position: {flat}.")
    elif exclude and not _is_a_list_for_each(exclude.shape, positions):
        problems.append(
            f"exclude has shape {exclude.shape}, but needs {_lists(positions)}, or 1 axis and exclude_offsets."
        )
