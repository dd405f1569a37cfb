"""The declaration of embedding_bags."""

from collections.abc import Collection
from typing import Any

from lossd.protos.attributes import Value
from lossd.protos.bags import MODES
from lossd.protos.tensors import Spec
from lossd.server.kernels import Backend
from lossd.server.ops.core.attributes import Attribute, Attributes, Domain, integer, integers
from lossd.server.ops.core.declaration import (
    GRAD_OUTPUT,
    Elements,
    Input,
    Op,
    Output,
    Program,
    Specs,
    agree,
    gradient_of,
    numbered,
)
from lossd.server.ops.core.stages import byte_count, count, sizes

from .features import Features, Options
from .lookups import lookup_bytes

_FUSED_BYTES = 64  # for each id: its copies, and what groups it
_FEATURE_BYTES = 1024


def _modes(value: Value) -> str | None:
    modes = value.lower().replace(" ", "") if isinstance(value, str) else ""
    return modes if set(modes.split(",")) <= set(MODES) else None


def _for_each(attributes: Attributes) -> dict[str, tuple[Any, ...]]:
    """The attributes that have one value, or one for each feature."""
    modes = tuple(attributes["mode"].split(","))
    return {"mode": modes, "padding_idx": attributes["padding_idx"], "has_offsets": attributes["has_offsets"]}


def _tables(inputs: Specs) -> list[Spec]:
    tables: list[Spec] = []
    while table := inputs.get(numbered("weight", len(tables))):
        tables.append(table)
    return tables


def _options(inputs: Specs, attributes: Attributes) -> list[Options]:
    tables = _tables(inputs)
    chosen = attributes["tables"] or range(len(tables))
    each = [values * (len(chosen) // len(values)) for values in _for_each(attributes).values()]
    return [
        Options(table, sizes(tables[table])[0], sizes(tables[table])[1], mode, padding, bool(has_offsets))
        for table, mode, padding, has_offsets in zip(chosen, *each, strict=True)
    ]


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    for name in "input", "offsets":
        if name in inputs and len(inputs[name].shape) != 1:
            problems.append(f"{name} has shape {inputs[name].shape}, but needs 1 axis.")
    weights, ids = inputs.get("per_sample_weights"), inputs.get("input")
    if weights and ids and not agree(weights.shape, ids.shape):
        problems.append(f"per_sample_weights has shape {weights.shape}, but needs input's, {ids.shape}.")
    if [attributes.get("batch_size", 0), attributes.get("flat_size", 0)].count(None) != 1 and not problems:
        problems.append("give either batch_size or flat_size.")
    tables = _tables(inputs)
    for number, table in enumerate(tables):
        if len(table.shape) != 2 or table.shape[1] == 0:
            problems.append(f"table {number} has shape {table.shape}, but needs the 2 axes (rows, width), and a width.")
        if table.dtype != tables[0].dtype:
            problems.append(f"table {number} is {table.dtype}, but table 0 is {tables[0].dtype}. All need one type.")
    if problems:
        return {}
    chosen = attributes["tables"] or range(len(tables))
    if max(chosen) >= len(tables):
        problems.append(f"tables has {max(chosen)}, but the last table is {numbered('weight', len(tables) - 1)}.")
    if not agree(inputs["sizes"].shape, (len(chosen), 2)):
        problems.append(f"sizes has shape {inputs['sizes'].shape}, but {len(chosen)} features need ({len(chosen)}, 2).")
    problems += [
        f"{name} has {len(values)} values, but needs one, or one for each of the {len(chosen)} features."
        for name, values in _for_each(attributes).items()
        if len(values) not in (1, len(chosen))
    ]
    if problems:
        return {}
    for number, each in enumerate(_options(inputs, attributes)):
        if tables[each.table].shape[0] is not None and each.padding >= each.height:
            problems.append(
                f"in feature {number}, padding_idx is {each.padding}, but its table has {each.height} rows."
            )
    widths = [tables[table].shape[1] for table in chosen]
    width = None if None in widths else sum(filter(None, widths))
    shape = [attributes["flat_size"]] if attributes["batch_size"] is None else [attributes["batch_size"], width]
    return {"output": Spec(shape, tables[0].dtype)}


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    options, tables, batch_size = _options(inputs, attributes), _tables(inputs), attributes["batch_size"]
    dtype, upstream = tables[0].dtype, inputs.get(GRAD_OUTPUT)
    features = Features(backend, options, dtype, batch_size, wanted if upstream else ())
    widest = max(each.width for each in options)
    bags = attributes["flat_size"] // min(each.width for each in options) if batch_size is None else batch_size
    pooled = attributes["flat_size"] if batch_size is None else batch_size * features.stride
    scratch_bytes = _FEATURE_BYTES * len(options) + _FUSED_BYTES * count(inputs["input"]) + 16 * bags
    if upstream and upstream.dtype != dtype:
        scratch_bytes += pooled * dtype.itemsize
    if not features.others:
        return Program(features.stages, scratch_bytes, checks_quickly=True)
    rows = min(pooled, bags * widest)
    has_winners = any(each.mode == "max" for each in options)
    own_upstream = upstream and Spec([rows], "float64")
    scratch, shared = lookup_bytes(backend, count(inputs["input"]), bags, widest, own_upstream, has_winners)
    returned = [table for number, table in enumerate(tables) if gradient_of(numbered("weight", number)) in wanted]
    scratch += 8 * rows + max((byte_count(table) + 32 * sizes(table)[0] for table in returned), default=0)
    return Program(features.stages, scratch_bytes + scratch, shared)


EMBEDDING_BAGS = Op(
    name="embedding_bags",
    doc="An embedding_bag for each of many features, with the results side by side. The SDK packs its inputs.",
    inputs=(
        Input("input", "All features' ids, one feature after another. Further elements are ignored.", Elements.INTEGER),
        Input("sizes", "Shaped (features, 2): the number of each one's bags, and of its ids.", Elements.INTEGER),
        Input(
            "weight",
            "The tables weight_0, weight_1 and so on: of one type, and shaped (rows, width).",
            Elements.FLOAT,
            differentiable=True,
            held_whole=True,
            looked_up=True,
            is_numbered=True,
        ),
        Input(
            "offsets",
            "For one feature with `has_offsets` after another, where each bag starts among that feature's ids.",
            Elements.INTEGER,
            optional=True,
        ),
        Input(
            "per_sample_weights",
            "A factor for each id, which features in the mode 'sum' apply.",
            Elements.FLOAT,
            optional=True,
            differentiable=True,
        ),
    ),
    attributes=(
        Attribute("tables", "The number of each feature's table. By default feature k has weight_k.", integers(0)),
        Attribute(
            "mode",
            "How a bag's rows are combined, for all features or for each.",
            Domain("'sum', 'mean' or 'max', or several with commas between them", _modes),
            "sum",
        ),
        Attribute(
            "padding_idx", "The id that bags leave out, or -1, for all features or for each.", integers(-1), (-1,)
        ),
        Attribute("has_offsets", "1 where bags differ in size, for all features or for each.", integers(0), (0,)),
        Attribute("batch_size", "The number of bags that every feature has.", integer(0)),
        Attribute("flat_size", "In its place, the length of a flat output.", integer(0)),
    ),
    outputs=(
        Output("output", "Shaped (batch_size, sum of widths). A flat one has each feature's rows, and then zeros."),
    ),
    shapes=_shapes,
    prepare=_prepare,
    rows_looked_up=lambda inputs: sum(inputs["sizes"][:, 1].tolist()),
)
