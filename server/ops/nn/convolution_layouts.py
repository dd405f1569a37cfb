"""The five convolutions: five layouts of the same images, filters and features.

A layout names each axis: N images, G groups, C channels and O outputs in a group, H×W pixels and Y×X taps.
Two letters are two axes merged into one.
"""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lossd.protos.tensors import Array, Shape, Spec
from lossd.server.kernels import Backend, Launch, Shared, Window, arithmetic_type
from lossd.server.ops.core.attributes import Attribute, Attributes, integer, pair
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.ops.core.stages import count, cut, in_waves, rows_at_once, wave_length, with_float_upstream
from lossd.server.scheduling.task import Stage, Stages

from .convolution import PATCH_SLICES, convolve

_IMAGES, _FILTERS, _FEATURES = "NGCHW", "GOCYX", "NGOHW"

# Multiply-adds that count as a byte of work. Slices are cut by the larger number, which keeps their products
# efficient, and queued by the smaller, which is closer to their time.
_PRODUCTS_TO_CUT, _PRODUCTS_TO_QUEUE = 256, 8

_Sizes = dict[str, int | None]


class _Layout(NamedTuple):
    input: list[str]
    weight: list[str]
    output: list[str]


def _written(axes: list[str]) -> str:
    names = ["·".join(axis).replace("Y", "KH").replace("X", "KW") for axis in axes]
    return f"({', '.join(names)})"


def _sizes(layout: _Layout, inputs: Specs, groups: int, problems: list[str]) -> _Sizes | None:
    """What each letter stands for, or None if the input and the weight allow no answer."""
    letters = "".join(layout.weight)
    sizes: _Sizes = {"G": None if "G" in layout.weight else groups, "C": None if "C" in letters else 1}
    found = []
    for name, axes in ("weight", layout.weight), ("input", layout.input):
        shape = inputs[name].shape
        if len(shape) != len(axes):
            found.append(f"{name} has shape {shape}, but needs the {len(axes)} axes {_written(axes)}.")
            continue
        for index, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            factor, known = groups if len(axis) > 1 else 1, sizes.setdefault(axis[-1], None)
            if size is None:
                continue
            if known is not None and size != known * factor:
                grouped = f" in {groups} groups" * (factor > 1)
                found.append(
                    f"input {shape} has {size} on axis {index} of {_written(axes)}, "
                    f"but weight {inputs['weight'].shape}{grouped} needs {known * factor}."
                )
            elif size % factor:
                found.append(f"{name} {shape} has {size} channels on axis {index}, which {groups} groups cannot share.")
            else:
                sizes[axis[-1]] = size // factor
    problems += found
    return None if found else sizes


def _window(attributes: Attributes) -> Window:
    return Window(*[attributes[name] for name in Window._fields])


def _feature_sizes(sizes: _Sizes, window: Window, problems: list[str]) -> _Sizes | None:
    features, found = dict(sizes), []
    for pixel, tap, word, stride, padding, dilation in zip("HW", "YX", ("height", "width"), *window, strict=True):
        size, taps = sizes[pixel], sizes[tap]
        features[pixel] = None
        if taps == 0:
            found.append(f"the filters in weight have {word} 0.")
        elif size is not None and taps is not None:
            reach, room = (taps - 1) * dilation + 1, size + 2 * padding
            features[pixel] = (room - reach) // stride + 1
            if reach > room:
                found.append(
                    f"the filters have {word} {reach} with their dilation, but the input only {room} with its padding."
                )
    problems += found
    return None if found else features


def _shape(axes: list[str], sizes: _Sizes) -> Shape:
    factors = [[sizes[letter] for letter in axis] for axis in axes]
    return tuple(None if None in each else math.prod(size or 0 for size in each) for each in factors)


def _shapes(layout: _Layout, inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    groups = attributes.get("groups") if "GC" in layout.input else 1
    if "input" not in inputs or "weight" not in inputs or not groups:
        return {}
    sizes = _sizes(layout, inputs, groups, problems)
    if not sizes or not attributes.keys() >= set(Window._fields):
        return {}
    features = _feature_sizes(sizes, _window(attributes), problems)
    return {"output": Spec(_shape(layout.output, features), inputs["input"].dtype)} if features else {}


def _view(array: Array, axes: list[str], sizes: dict[str, int], wanted: str) -> Array:
    letters = "".join(axes)
    letters += "".join(letter for letter in wanted if letter not in letters)
    return array.reshape([sizes[letter] for letter in letters]).transpose([letters.index(each) for each in wanted])


def _prepare(
    layout: _Layout, inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend
) -> Program:
    window, real = _window(attributes), arithmetic_type(inputs["input"].dtype)
    found = _sizes(layout, inputs, attributes.get("groups", 1), []) or {}
    sizes, out_sizes = (
        {letter: size or 0 for letter, size in each.items()}
        for each in (found, _feature_sizes(found, window, []) or {})
    )
    images = functools.partial(_view, axes=layout.input, sizes=sizes, wanted=_IMAGES)
    filters = functools.partial(_view, axes=layout.weight, sizes=sizes, wanted=_FILTERS)
    features = functools.partial(_view, axes=layout.output, sizes=out_sizes, wanted=_FEATURES)

    def elements(letters: str) -> int:
        return math.prod(out_sizes[letter] for letter in letters)

    pixels = math.prod(sizes[letter] + 2 * padding for letter, padding in zip("HW", window.padding, strict=True))
    image_bytes = real.itemsize * (elements("GC") * pixels + elements("GOHW"))
    products, batch = elements("GOCYXHW") * len(wanted), sizes["N"]
    step = rows_at_once(backend, batch, image_bytes + products // _PRODUCTS_TO_CUT)
    slices = math.ceil(batch / step) if image_bytes else 0

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        weight = np.array(filters(arrays["weight"]), real, order="C")
        shared, sums_filters = {"filters": Shared(weight)}, "grad_weight" in results
        reads = {"images": images(arrays["input"])} if sums_filters or "output" in results else {}
        if GRAD_OUTPUT in arrays:
            reads["grad_features"] = features(arrays[GRAD_OUTPUT])
        writes = {"features": features(results["output"])} if "output" in results else {}
        if "grad_input" in results:
            writes["grad_images"] = images(results["grad_input"])

        def launch(index: int) -> Launch:
            part = slice(index * step, min(batch, (index + 1) * step))
            written = cut(writes, part) | ({"grad_filters": np.empty_like(weight)} if sums_filters else {})
            return Launch(convolve, window, cut(reads, part), written, shared, part.stop - part.start, not sums_filters)

        stage = Stage(slices, step * (image_bytes + products // _PRODUCTS_TO_QUEUE), launch)
        if sums_filters:
            total = np.zeros(weight.shape)
            yield from in_waves(backend, stage, lambda _, done: np.add(total, done.writes["grad_filters"], out=total))
            filters(results["grad_weight"])[...] = total
        else:
            yield stage

    filter_bytes = real.itemsize * count(inputs["weight"])
    patch_row_bytes = step * real.itemsize * elements("GCYXW")
    band_bytes = min(patch_row_bytes * out_sizes["H"], PATCH_SLICES * backend.slice_bytes + patch_row_bytes)
    held_filters = 4 + 2 * min(slices, wave_length(backend)) if "grad_weight" in wanted else 1
    scratch_bytes = min(slices, backend.workers) * (3 * step * image_bytes + band_bytes) + held_filters * filter_bytes
    return with_float_upstream(inputs, Program(stages, scratch_bytes, filter_bytes))


_WINDOW = (
    Attribute("stride", "The step between one window and the next.", pair(1), (1, 1)),
    Attribute("padding", "The zeros on each side of the input.", pair(0), (0, 0)),
    Attribute("dilation", "The step between a filter's taps.", pair(1), (1, 1)),
)


def _convolution(name: str, doc: str, axes: str, *attributes: Attribute) -> Op:
    layout = _Layout(*map(str.split, axes.split(",")))
    return Op(
        name=name,
        doc=doc,
        inputs=(
            Input("input", f"Shaped {_written(layout.input)}.", Elements.FLOAT, differentiable=True),
            Input("weight", f"Shaped {_written(layout.weight)}.", Elements.FLOAT, differentiable=True),
        ),
        attributes=(*_WINDOW, *attributes),
        outputs=(Output("output", f"Shaped {_written(layout.output)}, with the new height and width."),),
        shapes=functools.partial(_shapes, layout),
        prepare=functools.partial(_prepare, layout),
        in_place={"grad_input": "input"},
    )


CONVOLUTIONS = (
    _convolution(
        "conv2d_nchw",
        "PyTorch's conv2d without a bias: each of G groups turns C channels into O.",
        "N GC H W, GO C Y X, N GO H W",
        Attribute("groups", "G, the number of groups.", integer(1), 1),
    ),
    _convolution("conv2d_hwcn", "A convolution from C channels to O, batch last.", "H W C N, Y X C O, H W O N"),
    _convolution("depthwise_conv2d_nchw", "Each of G channels has O filters of its own.", "N G H W, G O Y X, N GO H W"),
    _convolution("depthwise_conv2d_nhwc", "The depthwise convolution, channels last.", "N H W G, Y X G O, N H W GO"),
    _convolution(
        "group_conv2d_ngchw",
        "A convolution whose G groups have an axis of their own.",
        "N G C H W, G C O Y X, N G O H W",
    ),
)
