"""linear_cross_entropy, sampled_cross_entropy and linear_top_k: a classifier head with what follows it."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from lossd.protos.shards import MOST_SHARDS
from lossd.protos.tensors import FLOATS, Spec
from lossd.server.kernels import Backend, arithmetic_type
from lossd.server.ops.core.attributes import (
    FLAG,
    NOT_NEGATIVE,
    Attribute,
    Attributes,
    Domain,
    integer,
    integers,
    number,
)
from lossd.server.ops.core.declaration import (
    Arrays,
    Elements,
    Input,
    Op,
    Output,
    Program,
    Specs,
    ValueAndGradient,
)
from lossd.server.ops.core.saved import Saving
from lossd.server.ops.core.stages import byte_count, count, sizes
from lossd.server.ops.embedding.lookups import lookup_bytes
from lossd.server.ops.loss.declarations import CROSS_ENTROPY
from lossd.server.scheduling.task import Stages

from .checks import compact_head_gradient, head_loss_shapes, sampled_shapes, top_k_shapes
from .loss import HeadLoss, is_of_second_pass
from .sampled import INDICES, SampledLoss
from .tiles import FEW_ROWS
from .top_k import TopK, shortlist_length
from .transform import LogitTransform
from .walk import walk_bytes

_LEAST_SAVED_WIDTH = 48  # below which a product takes less time than its way to memory and back
_CANDIDATE_BYTES = 96  # of the arrays that hold something for each negative or exclusion, and their temporaries


def _positions(inputs: Specs) -> int:
    return math.prod(sizes(inputs["input"])[:-1])


def _has_second_pass(wanted: Collection[str]) -> bool:
    """A call that wants no array adds to resident gradients."""
    return not wanted or any(map(is_of_second_pass, wanted))


def _saving(inputs: Specs, attributes: Attributes, wanted: Collection[str], columns: int) -> Saving | None:
    """The products of the first pass, which has so many for each position."""
    rows, is_given, is_second = _positions(inputs), "normalizer" in inputs, _has_second_pass(wanted)
    is_first = not is_given or not all(map(is_of_second_pass, wanted))
    is_read_later = not is_second and (is_given or "normalizer" in wanted)
    if rows < FEW_ROWS or not columns or not (is_second or is_read_later):
        return None
    options = attributes["ignore_index"], attributes["cosine"], attributes["shard"]
    names = tuple(name for name in ("input", "linear_weight", "target", "negatives") if name in inputs)
    spec = Spec([rows * columns], arithmetic_type(inputs["input"].dtype))
    return Saving(spec, names, "linear_weight", options, is_given, is_first and is_second, is_read_later)


def _loss_bytes(backend: Backend, inputs: Specs, attributes: Attributes, classes: int) -> int:
    row_bytes = 512 + 8 * arithmetic_type(inputs["input"].dtype).itemsize * sizes(inputs["input"])[-1]
    of_shards = 4 * byte_count(inputs["states"]) if "states" in inputs else 0
    return walk_bytes(backend, inputs, LogitTransform.of(attributes), classes, row_bytes, tiles=8) + of_shards


def _prepare_loss(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    classes, width = sizes(inputs["linear_weight"])
    weight_bytes = 16 * count(inputs["weight"]) if "weight" in inputs else 0
    # On a device, a slice also holds its span of the probabilities and of the gradients that are returned.
    shared_bytes = byte_count(inputs["input"])
    if inputs["target"].dtype in FLOATS:
        shared_bytes += 2 * byte_count(inputs["target"])
    if "grad_linear_weight" in wanted:
        shared_bytes += byte_count(inputs["linear_weight"])

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        yield from HeadLoss(backend, attributes, arrays, results).stages()

    saves = _saving(inputs, attributes, wanted, classes if width >= _LEAST_SAVED_WIDTH else 0)
    return Program(stages, _loss_bytes(backend, inputs, attributes, classes) + weight_bytes, shared_bytes, saves=saves)


def _prepare_sampled(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    (height, width), (*lists, negatives) = sizes(inputs["linear_weight"]), sizes(inputs["negatives"])
    rows = _positions(inputs)
    shared, terms = 0 if lists else negatives, rows + count(inputs["negatives"])
    scratch_bytes = _loss_bytes(backend, inputs, attributes, shared) + _CANDIDATE_BYTES * terms
    shared_bytes = byte_count(inputs["input"]) + 16 * shared
    if _has_second_pass(wanted):
        sums = rows + shared + (min(terms, height) if attributes["cosine"] else 0)
        upstream = Spec((sums, width), arithmetic_type(inputs["input"].dtype))
        of_lookups, on_device = lookup_bytes(backend, terms, sums, width, upstream, has_winners=False)
        scratch_bytes += of_lookups + 2 * byte_count(upstream) + 32 * height * ("grad_linear_weight" in wanted)
        shared_bytes += on_device

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        yield from SampledLoss(backend, attributes, arrays, results, INDICES in wanted).stages()

    columns = 1 + negatives if lists else shared if width >= _LEAST_SAVED_WIDTH else 0
    return Program(stages, scratch_bytes, shared_bytes, saves=_saving(inputs, attributes, wanted, columns))


def _prepare_top_k(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    k, classes, transform = attributes["k"], sizes(inputs["linear_weight"])[0], LogitTransform.of(attributes)
    scratch_bytes = walk_bytes(backend, inputs, transform, classes, 64 + 16 * k, tiles=3)
    scratch_bytes += 48 * shortlist_length(k) * min(_positions(inputs), backend.tile_rows * backend.workers)
    scratch_bytes += _CANDIDATE_BYTES * count(inputs["exclude"]) if "exclude" in inputs else 0

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        yield from TopK(backend, attributes, arrays, results).stages()

    return Program(stages, scratch_bytes)


def _shard(value: object) -> tuple[int, ...] | None:
    numbers = integers(0).clean(value)  # type: ignore[arg-type]
    return numbers if numbers and len(numbers) == 3 and numbers[0] < numbers[1] <= MOST_SHARDS else None


_HIDDEN = Input("input", "Hidden states shaped (…, D).", Elements.FLOAT, differentiable=True)
_MATRIX = Input("linear_weight", "The head, shaped (C, D).", Elements.FLOAT, differentiable=True, held_whole=True)
_BIAS = Input("linear_bias", "Shaped (C).", Elements.FLOAT, optional=True, differentiable=True, held_whole=True)
_FROM_FORWARD = (
    Input(
        "normalizer",
        "The output of that name, which every gradient then uses. It spares the head's a pass.",
        Elements.FLOAT,
        optional=True,
    ),
    Input(
        "states", "Across shards: every shard's `state`, which then stand for the head.", Elements.FLOAT, optional=True
    ),
)
_FOR_BACKWARD = (
    Output("normalizer", "Each counted position's lse, in float64.", on_request=True),
    Output("state", "Across shards: each position's softmax over this shard's classes.", on_request=True),
    Output("softmax_rows", "Across shards: the gradient of that softmax's divisor.", on_request=True),
    Output("target_rows", "Across shards: the gradient of the target's logits on this shard.", on_request=True),
    Output(
        "shares",
        "Across shards: the factors of each shard's `softmax_rows`, and of all `target_rows`.",
        on_request=True,
    ),
)
_COSINE = Attribute("cosine", "Normalises the hidden states and the head's rows first.", FLAG, False)
_MARGINS = (
    Attribute(
        "angular_margin",
        "Added to the angle of the label's cosine, in radians (ArcFace).",
        number("an angle in radians, 0 or more and below π", lambda angle: 0 <= angle < math.pi),
        0.0,
    ),
    Attribute("margin", "Then subtracted from the label's cosine, before logit_scale (CosFace).", NOT_NEGATIVE, 0.0),
)
_SHARD = Attribute(
    "shard",
    "Across shards: says that the head is one shard's part of a larger one.",
    Domain("an index, a count of shards and the number of all classes", _shard),
)


def _as_in_cross_entropy(*names: str) -> list[Any]:
    declared: list[Any] = [*CROSS_ENTROPY.inputs, *CROSS_ENTROPY.attributes, *CROSS_ENTROPY.outputs]
    return [each for each in declared if each.name in names]


LINEAR_CROSS_ENTROPY = Op(
    name="linear_cross_entropy",
    doc="cross_entropy of the logits input·linear_weightᵀ + linear_bias, which need not fit in memory.",
    inputs=(
        _HIDDEN,
        _MATRIX,
        _BIAS,
        Input(
            "target",
            "Class indices shaped (…), or probabilities shaped (…, C).",
            Elements.INTEGER_OR_FLOAT,
            differentiable=True,
            gradient_on_request=True,
        ),
        *_as_in_cross_entropy("weight", "sample_weight"),
        *_FROM_FORWARD,
    ),
    attributes=(*[each for each in CROSS_ENTROPY.attributes if each.name != "axis"], _COSINE, *_MARGINS, _SHARD),
    outputs=(*CROSS_ENTROPY.outputs, *_FOR_BACKWARD),
    shapes=head_loss_shapes,
    prepare=_prepare_loss,
    value_and_gradient=ValueAndGradient("input", alias="hidden"),
)

SAMPLED_CROSS_ENTROPY = Op(
    name="sampled_cross_entropy",
    doc="linear_cross_entropy over each position's target and negatives alone, so that it reads only their rows.",
    inputs=(
        _HIDDEN,
        dataclasses.replace(_MATRIX, looked_up=True),
        _BIAS,
        Input("target", "Class indices shaped (…).", Elements.INTEGER),
        Input("negatives", "Classes shaped (K) for all positions, or (…, K) for each.", Elements.INTEGER),
        Input(
            "log_q",
            "Subtracted from the negatives' final logits, and shaped like them.",
            Elements.NUMERIC,
            optional=True,
        ),
        Input("target_log_q", "Subtracted from the targets', and shaped (…).", Elements.NUMERIC, optional=True),
        *_as_in_cross_entropy("sample_weight"),
        *_FROM_FORWARD,
    ),
    attributes=(
        *_as_in_cross_entropy("reduction", "ignore_index", "denominator", "logit_scale"),
        _COSINE,
        *_MARGINS,
        Attribute("sparse", "Gives the head's gradient as sorted unique `indices` and summed `values`.", FLAG, False),
        _SHARD,
    ),
    outputs=(
        *_as_in_cross_entropy("output"),
        Output("total_weight", "The number of counted positions."),
        *_FOR_BACKWARD,
    ),
    shapes=sampled_shapes,
    prepare=_prepare_sampled,
    value_and_gradient=ValueAndGradient("input", alias="hidden"),
    compact=compact_head_gradient,
    rows_looked_up=lambda inputs: inputs["target"].size + inputs["negatives"].size,
)

LINEAR_TOP_K = Op(
    name="linear_top_k",
    doc="The k largest of the logits input·linear_weightᵀ + linear_bias, which are never held at once.",
    inputs=(
        *[dataclasses.replace(each, differentiable=False) for each in (_HIDDEN, _MATRIX, _BIAS)],
        Input(
            "exclude",
            "Classes to leave out: (…, K), or all positions' in a row with `exclude_offsets`.",
            Elements.INTEGER,
            optional=True,
        ),
        Input("exclude_offsets", "Where each position's start in 1-D `exclude`.", Elements.INTEGER, optional=True),
    ),
    attributes=(
        Attribute("k", "How many classes to give for each position.", integer(1), required=True),
        _COSINE,
        _SHARD,
    ),
    outputs=(
        Output("output", "Those logits, shaped (…, k), from the largest down. NaN counts as +∞."),
        Output("indices", "Their classes. Among equals the first comes first. Past the last that is left: −1, at −∞."),
    ),
    shapes=top_k_shapes,
    prepare=_prepare_top_k,
)
