"""relu, leaky_relu and prelu: one rectifier, with a floor or a slope below its kink."""

import functools
import itertools
import math
from collections.abc import Collection

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared, arithmetic_type
from lossd.server.ops.core.attributes import FINITE, INTEGER, Attribute, Attributes
from lossd.server.ops.core.declaration import (
    GRAD_OUTPUT,
    Arrays,
    Elements,
    Input,
    Op,
    Output,
    Program,
    Specs,
    axis_from_front,
)
from lossd.server.ops.core.stages import (
    count,
    cut,
    in_waves,
    rows_at_once,
    running_bytes,
    wave_length,
    with_float_upstream,
)
from lossd.server.scheduling.task import Stage, Stages


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    return {"output": inputs["input"]} if "input" in inputs else {}


def _prelu_shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    slope = inputs["slope"].shape if "slope" in inputs else ()
    if len(slope) > 1:
        problems.append(f"slope has shape {slope}, but needs one value for each channel, or one in all.")
    elif slope not in ((), (1,), (None,)) and "input" in inputs and "axis" in attributes:
        shape = inputs["input"].shape
        axis = axis_from_front(shape, attributes["axis"], problems)
        if axis is not None and shape[axis] not in (None, slope[0]):
            hint = " If the channels are on the last axis, pass axis=-1." * (shape[-1] == slope[0])
            problems.append(
                f"slope has shape {slope}, but input {shape} with channels on axis {axis} "
                f"needs {(shape[axis],)} or (1,).{hint}"
            )
    return _shapes(inputs, attributes, problems)


def _rectify(backend: Backend, threshold: float, grad_slope: DeviceArray | None = None, **arrays: DeviceArray) -> None:
    if grad_slope is None:
        backend.rectify(threshold, **arrays)
        return
    terms = backend.xp.empty(arrays["input"].shape, arrays["slope"].dtype)
    backend.rectify(threshold, slope_terms=terms, **arrays)
    runs = terms.sum(axis=2, keepdims=True) if terms.shape[2] > 1 else terms
    grad_slope[...] = runs.sum(axis=(0, 2), dtype=np.float64)


def _stages(backend: Backend, attributes: Attributes, inputs: Arrays, results: Arrays) -> Stages:
    values = inputs["input"]
    slope = inputs.get("slope", attributes.get("alpha"))
    slopes = None if slope is None else np.ravel(slope).astype(arithmetic_type(values.dtype))
    shape = (values.size, 1, 1)
    if slopes is not None and len(slopes) != 1:
        axis = attributes["axis"] % values.ndim
        shape = math.prod(values.shape[:axis]), len(slopes), math.prod(values.shape[axis + 1 :])
    reads = {name: inputs[name].reshape(shape) for name in ("input", GRAD_OUTPUT) if name in inputs}
    out = results.get("output", results.get("grad_input"))
    writes = {} if out is None else {"out": out.reshape(shape)}
    sums_slope = "grad_slope" in results

    # Slices are contiguous: an axis is cut only where one index of the axis before it is too much.
    element_bytes = values.itemsize
    steps = [rows_at_once(backend, shape[axis], math.prod(shape[axis + 1 :]) * element_bytes) for axis in range(3)]
    corners = list(itertools.product(*map(range, (0, 0, 0), shape, steps))) if values.size else []

    def launch(index: int) -> Launch:
        part = tuple(slice(start, start + step) for start, step in zip(corners[index], steps, strict=True))
        shared = {} if slopes is None else {"slope": Shared(slopes[part[1]])}
        read, written = cut(reads, part), cut(writes, part)
        if sums_slope:
            written["grad_slope"] = np.empty(read["input"].shape[1])
        threshold = attributes.get("threshold", 0.0)
        return Launch(_rectify, threshold, read, written, shared, len(read["input"]), joins=not sums_slope)

    stage = Stage(len(corners), math.prod(steps) * element_bytes, launch)
    if not sums_slope:
        yield stage
        return
    total: Array = np.zeros(shape[1])

    def add(index: int, done: Launch) -> None:
        total[corners[index][1] :][: steps[1]] += done.writes["grad_slope"]

    yield from in_waves(backend, stage, add)
    results["grad_slope"].reshape(-1)[...] = total


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    slope_bytes = 8 * count(inputs["slope"]) if "slope" in inputs else 0
    scratch_bytes = slope_bytes + 4 * running_bytes(backend, count(inputs["input"]), inputs["input"].dtype.itemsize)
    if "grad_slope" in wanted:
        scratch_bytes += slope_bytes + wave_length(backend) * min(slope_bytes, 2 * backend.slice_bytes)
    stages = functools.partial(_stages, backend, attributes)
    return with_float_upstream(inputs, Program(stages, scratch_bytes, slope_bytes))


_INPUT = Input("input", "Any shape.", Elements.FLOAT, differentiable=True)
_activation = functools.partial(
    Op,
    outputs=(Output("output", "In the input's shape and type."),),
    prepare=_prepare,
    in_place={"output": "input", "grad_input": "input"},
)

RELU = _activation(
    name="relu",
    doc="max(x, threshold). NaN stays NaN, and the gradient at the kink is 0.",
    inputs=(_INPUT,),
    attributes=(Attribute("threshold", "The least result.", FINITE, 0.0),),
    shapes=_shapes,
)

LEAKY_RELU = _activation(
    name="leaky_relu",
    doc="x where x > 0, and alpha·x elsewhere.",
    inputs=(_INPUT,),
    attributes=(Attribute("alpha", "The slope at and below 0.", FINITE, 0.1),),
    shapes=_shapes,
)

PRELU = _activation(
    name="prelu",
    doc="x where x > 0, and its channel's slope times x elsewhere.",
    inputs=(_INPUT, Input("slope", "One for each channel, or one in all.", Elements.FLOAT, differentiable=True)),
    attributes=(Attribute("axis", "The channel axis.", INTEGER, 1),),
    shapes=_prelu_shapes,
)
