"""embedding and embedding_bag."""

import dataclasses
import functools
from collections.abc import Collection

from lossd.server.kernels import Backend
from lossd.server.ops.core.attributes import FLAG, INTEGER, POSITIVE, Attribute, Attributes, number, one_of
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.ops.core.stages import count, sizes, with_float_upstream
from lossd.server.ops.core.sums import RowSums
from lossd.server.scheduling.task import Stages

from .checks import bag_shapes, compact_gradient, embedding_shapes
from .lookups import Lookups, lookup_bytes


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    def stages(arrays: Arrays, results: Arrays) -> Stages:
        lookups = Lookups(backend, attributes, arrays)
        if GRAD_OUTPUT not in arrays:
            return lookups.forward(results)
        if isinstance(sums := results.get("grad_weight"), RowSums):
            sums.expect(arrays["input"].size)
        return lookups.backward(arrays[GRAD_OUTPUT], wanted, results)

    (height, width), indices = sizes(inputs["weight"]), count(inputs["input"])
    bags = count(inputs["offsets"]) if "offsets" in inputs else 0
    upstream = inputs.get(GRAD_OUTPUT)
    scratch_bytes, shared_bytes = lookup_bytes(backend, indices, bags, width, upstream, attributes.get("mode") == "max")
    scratch_bytes += 32 * height * ("grad_weight" in wanted)
    return with_float_upstream(inputs, Program(stages, scratch_bytes, shared_bytes))


_TABLE = Input(
    "weight", "The table, shaped (rows, width).", Elements.FLOAT, differentiable=True, held_whole=True, looked_up=True
)
_ATTRIBUTES = (
    Attribute("padding_idx", "A row that gets no gradient, and that bags leave out.", INTEGER),
    Attribute("max_norm", "Rows with a larger norm are read scaled down to it. The table stays as it is.", POSITIVE),
    Attribute("norm_type", "The p of that norm.", number("a number above 0, or inf", lambda p: p > 0), 2.0),
    Attribute("scale_grad_by_freq", "Divides a row's gradient by how often it is in the input.", FLAG, False),
    Attribute("sparse", "Gives the table's gradient as sorted unique `indices` and summed `values`.", FLAG, False),
)
_lookup = functools.partial(
    Op,
    prepare=_prepare,
    forbidden_if_resident={"max_norm": "weight"},
    in_place={"grad_weight": "weight"},
    compact=compact_gradient,
    rows_looked_up=lambda inputs: inputs["input"].size,
)

EMBEDDING = _lookup(
    name="embedding",
    doc="The table's row for each index.",
    inputs=(
        Input("input", "Row indices of any shape.", Elements.INTEGER),
        dataclasses.replace(_TABLE, backward_reads=False),
    ),
    attributes=_ATTRIBUTES,
    outputs=(Output("output", "Shaped like input, with a last axis of the table's width."),),
    shapes=embedding_shapes,
)

EMBEDDING_BAG = _lookup(
    name="embedding_bag",
    doc="The sum, mean or maximum of the table's rows over each bag of indices. An empty bag gives zeros.",
    inputs=(
        Input("input", "Row indices: (bags, length), or all bags in a row with `offsets`.", Elements.INTEGER),
        _TABLE,
        Input("offsets", "Where each bag starts in 1-D input.", Elements.INTEGER, optional=True),
        Input(
            "per_sample_weights",
            "A factor for each index, in the mode 'sum'.",
            Elements.FLOAT,
            optional=True,
            differentiable=True,
        ),
    ),
    attributes=(
        *_ATTRIBUTES,
        Attribute("mode", "How a bag's rows are combined.", one_of("sum", "mean", "max"), "mean"),
        Attribute("include_last_offset", "Says that `offsets` ends with the last bag's end.", FLAG, False),
    ),
    outputs=(Output("output", "Shaped (bags, width)."),),
    shapes=bag_shapes,
)
