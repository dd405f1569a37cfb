"""pad, and the padding and cropping that other ops share."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.tensors import Shape, Spec
from lossd.server.kernels import Backend, DeviceArray, arithmetic_type
from lossd.server.ops.core.attributes import ANY_NUMBER, Attribute, Attributes, integers, one_of
from lossd.server.ops.core.conversions import convert, converted
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.ops.core.stages import by_rows, running_bytes, sizes, with_float_upstream
from lossd.server.scheduling.task import Stages

type Margins = tuple[tuple[int, int], ...]  # before and after, on each axis

_NARROW = 4  # a border that goes a line at a time, since NumPy is slow across so short an axis


def margins_of(before: Sequence[int], after: Sequence[int], rank: int, first_axis: int = 0) -> Margins:
    given = (*[(0, 0)] * first_axis, *zip(before, after, strict=True))
    return (*given, *[(0, 0)] * (rank - len(given)))


def grown(shape: Shape, margins: Margins) -> Shape:
    return tuple(None if size is None else size + sum(pair) for size, pair in zip(shape, margins, strict=True))


def interior(padded: DeviceArray, margins: Margins) -> DeviceArray:
    return padded[
        tuple(slice(before, size - after) for size, (before, after) in zip(padded.shape, margins, strict=True))
    ]


def pad_into(
    backend: Backend, out: DeviceArray, array: DeviceArray, margins: Margins, value: float = 0.0, mode: str = "constant"
) -> None:
    xp = backend.xp
    convert(backend, array, interior(out, margins))
    # An axis's borders are filled across the others' whole length, so the last axis to pass a corner sets it.
    for axis, (before, after) in enumerate(margins):
        line, size = xp.moveaxis(out, axis, 0), array.shape[axis]
        for start, stop in (0, before), (before + size, before + size + after):
            if start < stop and mode == "constant":
                line[start:stop] = value
            elif stop - start <= _NARROW:
                for place, source in _repeats(start, stop, before, size, mode):
                    line[place] = line[source]
            else:
                line[start:stop] = line[before + _sources(xp, xp.arange(start - before, stop - before), size, mode)]


def padded(
    backend: Backend, array: DeviceArray, margins: Margins, dtype: np.dtype[Any], value: float = 0.0
) -> DeviceArray:
    """A contiguous array with constant borders, which is `array` itself if that will do."""
    if not any(map(any, margins)):
        return converted(backend, array, dtype)
    out = backend.xp.empty(grown(array.shape, margins), dtype)
    pad_into(backend, out, array, margins, value)
    return out


def _sources(xp: Any, places: DeviceArray, size: int, mode: str) -> DeviceArray:
    """The elements of an axis that places beyond its ends repeat."""
    if mode == "edge" or size == 1:
        return xp.clip(places, 0, size - 1)
    last = size - 1
    return last - abs(places % (2 * last) - last)


@functools.lru_cache(maxsize=256)
def _repeats(start: int, stop: int, before: int, size: int, mode: str) -> list[tuple[int, int]]:
    """Each place of a border on a padded axis, with the place that it repeats."""
    return [(place, before + int(_sources(np, place - before, size, mode))) for place in range(start, stop)]


def _fold(backend: Backend, line: DeviceArray, border: DeviceArray, mode: str) -> None:
    """Add a border's gradient to the elements that it repeats. Both run away from the edge that they share."""
    last = len(line) - 1
    if mode == "edge" or not last:
        line[0] += border.sum(axis=0, dtype=np.float64)
        return
    period = 2 * last
    if len(border) > period:
        whole = padded(backend, border, margins_of([0], [-len(border) % period], border.ndim), border.dtype)
        border = whole.reshape(-1, period, *border.shape[1:]).sum(axis=0, dtype=np.float64)
    outward, back = border[:last], border[last:]
    line[1 : 1 + len(outward)] += outward
    line[:last][::-1][: len(back)] += back


class _Options(NamedTuple):
    margins: Margins
    value: float
    mode: str


def _forward(backend: Backend, options: _Options, array: DeviceArray, out: DeviceArray) -> None:
    pad_into(backend, out, array, *options)


def _backward(backend: Backend, options: _Options, array: DeviceArray, out: DeviceArray) -> None:
    xp = backend.xp
    if options.mode != "constant":
        given, array = array, xp.empty(array.shape, arithmetic_type(out.dtype))
        convert(backend, given, array)
        for axis, (before, after) in enumerate(options.margins):
            line, end = xp.moveaxis(array, axis, 0), before + out.shape[axis]
            if max(before, after) <= _NARROW:
                for start, stop in (0, before), (end, end + after):
                    for place, source in _repeats(start, stop, before, out.shape[axis], options.mode):
                        line[source] += line[place]
                continue
            if before:
                _fold(backend, line[before:end], line[:before][::-1], options.mode)
            if after:
                _fold(backend, line[before:end][::-1], line[end:], options.mode)
    convert(backend, interior(array, options.margins), out)


def _margins(attributes: Attributes, rank: int) -> Margins:
    before, after = attributes["before"], attributes["after"] or ()
    return margins_of((*before, *[0] * (len(after) - len(before))), (*after, *before[len(after) :]), rank)


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if "input" not in inputs or not {"before", "after"} <= attributes.keys():
        return {}
    shape = inputs["input"].shape
    if long := [name for name in ("before", "after") if len(attributes[name] or ()) > len(shape)]:
        problems += [f"{name} is {attributes[name]}, but input {shape} has only {len(shape)} axes." for name in long]
        return {}
    margins, mode = _margins(attributes, len(shape)), attributes.get("mode", "constant")
    if mode != "constant" and any(size == 0 and any(pair) for size, pair in zip(shape, margins, strict=True)):
        problems.append(f"mode {mode!r} repeats elements, but input {shape} has none on an axis that is padded.")
    return {"output": Spec(grown(shape, margins), inputs["input"].dtype)}


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    shape = sizes(inputs["input"])
    margins = _margins(attributes, len(shape))
    # The axes before the first that is padded become one, of independent rows.
    first = next((axis for axis, pair in enumerate(margins) if any(pair)), len(shape))
    rows, options = (
        math.prod(shape[:first]),
        _Options(((0, 0), *margins[first:]), attributes["value"], attributes["mode"]),
    )

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        kernel, source = (_forward, arrays["input"]) if "output" in results else (_backward, arrays[GRAD_OUTPUT])
        (out,) = results.values()
        source, out = (array.reshape(rows, *array.shape[first:]) for array in (source, out))
        yield by_rows(backend, kernel, options, {"array": source}, {"out": out})

    row_elements = math.prod(size + sum(pair) for size, pair in zip(shape[first:], margins[first:], strict=True))
    copies = 2 if options.mode == "constant" else 16  # a long border has several arrays of indices or sums
    scratch_bytes = copies * running_bytes(backend, rows, row_elements * inputs["input"].dtype.itemsize)
    streams = GRAD_OUTPUT if GRAD_OUTPUT in inputs else "input"
    return with_float_upstream(inputs, Program(stages, scratch_bytes, streams=streams))


PAD = Op(
    name="pad",
    doc="Borders around an array, as numpy.pad makes them.",
    inputs=(Input("input", "Any shape.", Elements.FLOAT, differentiable=True, backward_reads=False),),
    attributes=(
        Attribute("before", "The border in front of each axis, from the first on.", integers(0), required=True),
        Attribute("after", "The border behind each axis. What it leaves out is as in `before`.", integers(0)),
        Attribute("value", "Fills the borders in the mode 'constant'.", ANY_NUMBER, 0.0),
        Attribute(
            "mode",
            "Borders hold `value`, repeat the edge, or mirror the array about it.",
            one_of("constant", "edge", "reflect"),
            "constant",
        ),
    ),
    outputs=(Output("output", "The padded array."),),
    shapes=_shapes,
    prepare=_prepare,
)
