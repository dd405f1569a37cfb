"""space_to_batch_nd and batch_to_space_nd. Each is the other's inverse, and the other's gradient."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from lossd.protos.tensors import Shape, Spec
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.attributes import ANY_NUMBER, Attribute, Attributes, integers
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.ops.core.stages import by_rows, running_bytes, sizes, with_float_upstream
from lossd.server.scheduling.task import Stages

from .padding import Margins, grown, interior, margins_of, padded

_PADS, _CROPS = ("pad_before", "pad_after"), ("crop_begin", "crop_end")


class _Options(NamedTuple):
    block: tuple[int, ...]
    margins: Margins
    value: float


def _interleaved(blocks: DeviceArray, block: tuple[int, ...]) -> DeviceArray:
    """(N, offsets, quotients…, rest…) as (N, quotient 1, offset 1, quotient 2, offset 2, …, rest…)."""
    split, rank = blocks.reshape(len(blocks), *block, *blocks.shape[2:]), len(block)
    pairs = [axis for k in range(1, rank + 1) for axis in (rank + k, k)]
    return split.transpose(0, *pairs, *range(2 * rank + 1, split.ndim))


def _to_blocks(backend: Backend, options: _Options, space: DeviceArray, blocks: DeviceArray) -> None:
    target = _interleaved(blocks, options.block)
    target[...] = padded(backend, space, options.margins, space.dtype, options.value).reshape(target.shape)


def _to_space(backend: Backend, options: _Options, space: DeviceArray, blocks: DeviceArray) -> None:
    whole = _interleaved(blocks, options.block).reshape(grown(space.shape, options.margins))
    space[...] = interior(whole, options.margins)


def _margins(attributes: Attributes, names: tuple[str, str], rank: int) -> Margins:
    before, after = (attributes[name] or [0] * len(attributes["block_shape"]) for name in names)
    return margins_of(before, after, rank, first_axis=1)


def _checked_margins(
    inputs: Specs, attributes: Attributes, names: tuple[str, str], problems: list[str]
) -> Margins | None:
    if "input" not in inputs or not {"block_shape", *names} <= attributes.keys():
        return None
    shape, block = inputs["input"].shape, attributes["block_shape"]
    found = [
        f"{name} is {attributes[name]}, but needs one number for each axis of block_shape {block}."
        for name in names
        if attributes[name] and len(attributes[name]) != len(block)
    ]
    if len(block) >= len(shape):
        found.append(f"block_shape {block} needs a batch axis and {len(block)} more, but input has shape {shape}.")
    problems += found
    return None if found else _margins(attributes, names, len(shape))


def _factors(block: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    """For each axis after the first."""
    return (*block, *[1] * (len(shape) - 1 - len(block)))


def _space_to_batch_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if not (margins := _checked_margins(inputs, attributes, _PADS, problems)):
        return {}
    spec, block = inputs["input"], attributes["block_shape"]
    batch, *space = whole = grown(spec.shape, margins)
    axes = list(zip(space, _factors(block, whole), strict=True))
    if any(size and size % factor for size, factor in axes):
        problems.append(
            f"input {spec.shape} is padded to {whole}, which block_shape {block} does not divide from axis 1."
        )
        return {}
    shape = (batch and batch * math.prod(block), *[size and size // factor for size, factor in axes])
    return {"output": Spec(shape, spec.dtype)}


def _batch_to_space_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if not (margins := _checked_margins(inputs, attributes, _CROPS, problems)):
        return {}
    spec, block = inputs["input"], attributes["block_shape"]
    (batch, *space), offsets = spec.shape, math.prod(block)
    whole = (
        batch and batch // offsets,
        *[n and n * k for n, k in zip(space, _factors(block, spec.shape), strict=True)],
    )
    found = [
        f"crop_begin and crop_end take {sum(pair)} from axis {axis}, which leaves nothing of its {size}."
        for axis, (size, pair) in enumerate(zip(whole, margins, strict=True))
        if size is not None and any(pair) and sum(pair) >= size
    ]
    if batch and batch % offsets:
        found.append(
            f"input {spec.shape} has a batch of {batch}, but block_shape {block} needs a multiple of {offsets}."
        )
    problems += found
    if found:
        return {}
    return {"output": Spec([size and size - sum(pair) for size, pair in zip(whole, margins, strict=True)], spec.dtype)}


def _prepare(
    names: tuple[str, str], inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend
) -> Program:
    shape, block, is_forward = sizes(inputs["input"]), attributes["block_shape"], "output" in wanted
    value = attributes.get("pad_value", 0.0) if is_forward else 0.0
    options = _Options(block, _margins(attributes, names, len(shape)), value)
    offsets, to_blocks = math.prod(block), is_forward == (names == _PADS)

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        source, (out,) = arrays["input" if is_forward else GRAD_OUTPUT], results.values()
        space, batched = (source, out) if to_blocks else (out, source)
        blocks = batched.reshape(offsets, len(space), *batched.shape[1:]).swapaxes(0, 1)
        if to_blocks:
            yield by_rows(backend, _to_blocks, options, {"space": space}, {"blocks": blocks})
        else:
            yield by_rows(backend, _to_space, options, {"blocks": blocks}, {"space": space})

    if names == _PADS:
        rows, row_elements = (
            shape[0],
            math.prod(n + sum(pair) for n, pair in zip(shape[1:], options.margins[1:], strict=True)),
        )
    else:
        rows, row_elements = shape[0] // offsets, offsets * math.prod(shape[1:])
    scratch_bytes = 4 * running_bytes(backend, rows, row_elements * inputs["input"].dtype.itemsize)
    streams = ("input" if is_forward else GRAD_OUTPUT) if to_blocks else None  # blocks are not read in their order
    return with_float_upstream(inputs, Program(stages, scratch_bytes, streams=streams))


_BLOCK_SHAPE = Attribute("block_shape", "A block's size on each axis after the first.", integers(1), required=True)

SPACE_TO_BATCH_ND = Op(
    name="space_to_batch_nd",
    doc="Pads, cuts into blocks, and moves each offset within a block to the batch axis, at offset·N + n.",
    inputs=(
        Input(
            "input",
            "Shaped (N, spatial axes…, further axes…).",
            Elements.FLOAT,
            differentiable=True,
            backward_reads=False,
        ),
    ),
    attributes=(
        _BLOCK_SHAPE,
        Attribute("pad_before", "The border in front of each spatial axis; none by default.", integers(0)),
        Attribute("pad_after", "The border behind each spatial axis; none by default.", integers(0)),
        Attribute("pad_value", "Fills the borders.", ANY_NUMBER, 0.0),
    ),
    outputs=(Output("output", "Shaped (N·∏block, padded size / block…, further axes…)."),),
    shapes=_space_to_batch_shapes,
    prepare=functools.partial(_prepare, _PADS),
)

BATCH_TO_SPACE_ND = Op(
    name="batch_to_space_nd",
    doc="The inverse of space_to_batch_nd: moves offsets from the batch axis back into their blocks, and crops.",
    inputs=(
        Input(
            "input",
            "Shaped (N·∏block, spatial axes…, further axes…).",
            Elements.FLOAT,
            differentiable=True,
            backward_reads=False,
        ),
    ),
    attributes=(
        _BLOCK_SHAPE,
        Attribute("crop_begin", "What is cut from the front of each spatial axis; nothing by default.", integers(0)),
        Attribute("crop_end", "What is cut from the end of each spatial axis; nothing by default.", integers(0)),
    ),
    outputs=(Output("output", "Shaped (N, size·block − crops…, further axes…)."),),
    shapes=_batch_to_space_shapes,
    prepare=functools.partial(_prepare, _CROPS),
)
