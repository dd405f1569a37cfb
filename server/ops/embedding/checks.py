"""What embedding and embedding_bag ask of their shapes and offsets."""

import numpy as np

from lossd.protos.indices import check_offsets
from lossd.protos.tensors import Array, Shape, Spec
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import Specs, agree
from lossd.server.ops.core.stages import count, sizes

SPARSE_INDICES, SPARSE_VALUES = "grad_weight.indices", "grad_weight.values"


def _with_table(positions: Shape | None, inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    """The results of an op that gives a row of the table's width at each position."""
    if "weight" not in inputs:
        return {}
    table = inputs["weight"]
    if len(table.shape) != 2:
        problems.append(f"weight has shape {table.shape}, but a table needs the 2 axes (rows, width).")
        return {}
    rows, width = table.shape
    padding = attributes.get("padding_idx")
    if padding is not None and rows is not None and not -rows <= padding < rows:
        problems.append(f"padding_idx is {padding}, but weight {table.shape} needs one from {-rows} to {rows - 1}.")
    results = {} if positions is None else {"output": Spec((*positions, width), table.dtype)}
    if attributes.get("sparse"):
        results |= _sparse_parts(table)
    return results


def _sparse_parts(table: Spec) -> dict[str, Spec]:
    return {SPARSE_INDICES: Spec([None], "int64"), SPARSE_VALUES: Spec([None, table.shape[1]], table.dtype)}


def compact_gradient(inputs: Specs, attributes: Attributes) -> Specs:
    """If most of the table's rows cannot have been looked up."""
    return _sparse_parts(inputs["weight"]) if 4 * count(inputs["input"]) < sizes(inputs["weight"])[0] else {}


def embedding_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    return _with_table(inputs["input"].shape if "input" in inputs else None, inputs, attributes, problems)


def bag_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    mode = attributes.get("mode")
    if mode == "max":
        problems += [
            f"{name} does not work in the mode 'max'."
            for name in ("sparse", "scale_grad_by_freq")
            if attributes.get(name)
        ]
    if weights := inputs.get("per_sample_weights"):
        if mode not in ("sum", None):
            problems.append(f"per_sample_weights need the mode 'sum', but it is {mode!r}.")
        if "input" in inputs and not agree(weights.shape, inputs["input"].shape):
            problems.append(
                f"per_sample_weights has shape {weights.shape}, but needs input's, {inputs['input'].shape}."
            )
    return _with_table(_bags(inputs, attributes, problems), inputs, attributes, problems)


def _bags(inputs: Specs, attributes: Attributes, problems: list[str]) -> Shape | None:
    if "input" not in inputs:
        return None
    shape, offsets = inputs["input"].shape, inputs.get("offsets")
    if len(shape) not in (1, 2):
        problems.append(f"input has shape {shape}, but needs 1 axis with offsets, or the 2 axes (bags, length).")
    elif len(shape) == 2:
        if offsets:
            problems.append(f"offsets are given, but each row of input {shape} is a bag already.")
        return shape[:1]
    elif not offsets:
        problems.append(f"offsets is missing, which input {shape} needs to tell where each bag starts.")
    elif len(offsets.shape) != 1:
        problems.append(f"offsets has shape {offsets.shape}, but needs 1 axis.")
    elif not attributes.get("include_last_offset"):
        return offsets.shape if "include_last_offset" in attributes else None
    elif offsets.shape == (0,):
        problems.append("offsets is empty, but include_last_offset says that it holds the last bag's end.")
    else:
        return (offsets.shape[0] and offsets.shape[0] - 1,)
    return None


def bounds_of(offsets: Array, length: int, include_last: bool) -> Array:
    """Check the offsets, and return where each bag starts and the last one ends."""
    check_offsets(offsets, length)
    bounds = offsets.astype(np.int64)
    return bounds if include_last else np.append(bounds, length if len(offsets) else 0)
