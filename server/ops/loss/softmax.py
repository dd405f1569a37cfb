"""log_softmax."""

from collections.abc import Collection
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS, Array
from lossd.server.kernels import Backend, Launch, SoftmaxOptions, arithmetic_type
from lossd.server.ops.core.attributes import INTEGER, Attribute, Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.scheduling.task import Task

from .rows import Rows, class_axis


def row_softmax(backend: Backend, options: SoftmaxOptions, **arrays: Any) -> None:
    backend.row_softmax(options, **arrays)


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if "input" not in inputs:
        return {}
    if "axis" in attributes:
        class_axis(inputs["input"].shape, attributes["axis"], problems)
    return {"output": inputs["input"]}


class _Program(Program):
    """Both directions are gradients of the negated cross-entropy Σ t·log_softmax(x).

    The one for t is log_softmax(x) itself. The one for x, with the upstream gradient as t, is t − softmax·Σt.
    """

    def __init__(self, inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> None:
        self._rows = Rows(inputs["input"], attributes["axis"], backend)
        self.scratch_bytes = self._rows.scratch_bytes

    def task(self, inputs: Arrays, results: Arrays) -> Task:
        shape = self._rows.by_class
        reads = {"logits": inputs["input"].reshape(shape)}
        if "output" in results:
            return _Task(self._rows, reads, {"grad_probabilities": results["output"].reshape(shape)})
        reads["probabilities"] = inputs[GRAD_OUTPUT].reshape(shape)
        return _Task(self._rows, reads, {"grad": results["grad_input"].reshape(shape)})


class _Task(Task):
    def __init__(self, rows: Rows, reads: dict[str, Array], writes: dict[str, Array]) -> None:
        self.slices, self.slice_bytes = rows.slices, rows.slice_bytes
        self._rows, self._reads, self._writes = rows, reads, writes

    def launch(self, index: int) -> Launch:
        reads = self._rows.cut(self._reads, index)
        real, (outer, _, inner) = arithmetic_type(reads["logits"].dtype), reads["logits"].shape
        reads = {name: array if array.dtype in FLOATS else array.astype(real) for name, array in reads.items()}
        reads["scale"] = np.full((outer, 1, inner), -1, real)
        return Launch(row_softmax, SoftmaxOptions(), reads, self._rows.cut(self._writes, index), {}, outer * inner)


LOG_SOFTMAX = Op(
    name="log_softmax",
    doc="x − log Σ exp(x) along one axis.",
    inputs=(Input("input", "Logits of any shape.", Elements.FLOAT, differentiable=True),),
    attributes=(Attribute("axis", "The class axis.", INTEGER, -1),),
    outputs=(Output("output", "Log-probabilities, with the input's shape and type."),),
    shapes=_shapes,
    prepare=_Program,
    in_place={"output": "input", "grad_input": "input"},
)
