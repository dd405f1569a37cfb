"""log_softmax."""

from typing import Any

import numpy as np

from ...protos.tensors import FLOATS
from ..kernels import Backend, Launch, SoftmaxOptions
from ..task import Step, Task
from .declaration import (
    GRAD_OUTPUT,
    INTEGER,
    Arguments,
    Attribute,
    Attributes,
    Elements,
    Input,
    Op,
    Output,
    Specs,
)
from .rows import Rows, arithmetic_type, class_axis


def row_softmax(backend: Backend, options: SoftmaxOptions, **arrays: Any) -> None:
    backend.row_softmax(options, **arrays)


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if "input" not in inputs:
        return {}
    if "axis" in attributes:
        class_axis(inputs["input"].shape, attributes["axis"], problems)
    return {"output": inputs["input"]}


def _rows(logits: Any, attributes: Attributes, backend: Backend) -> Rows:
    return Rows.of(logits.shape, attributes["axis"], logits.dtype.itemsize, backend)


def _task(call: Arguments) -> Task:
    """Both directions are gradients of the negated cross-entropy Σ t·log_softmax(x).

    The one for t is log_softmax(x) itself. The one for x, with the upstream gradient as t, is t − softmax·Σt.
    """
    logits = call.inputs["input"]
    rows, real = _rows(logits, call.attributes, call.backend), arithmetic_type(logits.dtype)
    reads = {"logits": rows.by_class(logits)}
    if "output" in call.results:
        writes = {"grad_probabilities": rows.by_class(call.results["output"])}
    else:
        reads["probabilities"] = rows.by_class(call.inputs[GRAD_OUTPUT])
        writes = {"grad": rows.by_class(call.results["grad_input"])}

    def step(index: int) -> Step:
        cut = rows.cut(reads, index)
        part = {name: array if array.dtype in FLOATS else array.astype(real) for name, array in cut.items()}
        outer, _, inner = part["logits"].shape
        part["scale"] = np.full((outer, 1, inner), -1, real)
        return Step(Launch(row_softmax, SoftmaxOptions(), part, rows.cut(writes, index)), outer * inner)

    return Task(rows.slices, rows.slice_bytes, step)


LOG_SOFTMAX = Op(
    name="log_softmax",
    doc="x − log Σ exp(x) along one axis.",
    inputs=(Input("input", "Logits of any shape.", Elements.FLOAT, differentiable=True),),
    attributes=(Attribute("axis", "The class axis.", INTEGER, -1),),
    outputs=(Output("output", "Log-probabilities, with the input's shape and type."),),
    shapes=_shapes,
    task=_task,
    scratch_bytes=lambda inputs, options, backend: _rows(inputs["input"], options, backend).scratch_bytes(
        backend
    ),
    in_place={"output": "input", "grad_input": "input"},
)
