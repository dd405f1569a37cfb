"""log_softmax."""

from collections.abc import Collection
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS
from lossd.server.kernels import Backend, Launch, SoftmaxOptions, arithmetic_type
from lossd.server.ops.core.attributes import INTEGER, Attribute, Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.scheduling.task import Stage, Stages

from .rows import Rows, class_axis


def row_softmax(backend: Backend, options: SoftmaxOptions, **arrays: Any) -> None:
    backend.row_softmax(options, **arrays)


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if "input" not in inputs:
        return {}
    if "axis" in attributes:
        class_axis(inputs["input"].shape, attributes["axis"], problems)
    return {"output": inputs["input"]}


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    """Both directions are gradients of the negated cross-entropy Σ t·log_softmax(x).

    The one for t is log_softmax(x) itself. The one for x, with the upstream gradient as t, is t − softmax·Σt.
    """
    rows, real = Rows(inputs["input"], attributes["axis"], backend), arithmetic_type(inputs["input"].dtype)

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        reads = {"logits": arrays["input"].reshape(rows.by_class)}
        if "output" in results:
            writes = {"grad_probabilities": results["output"].reshape(rows.by_class)}
        else:
            reads["probabilities"] = arrays[GRAD_OUTPUT].reshape(rows.by_class)
            writes = {"grad": results["grad_input"].reshape(rows.by_class)}

        def launch(index: int) -> Launch:
            part = rows.cut(reads, index)
            outer, _, inner = part["logits"].shape
            part = {name: array if array.dtype in FLOATS else array.astype(real) for name, array in part.items()}
            part["scale"] = np.full((outer, 1, inner), -1, real)
            return Launch(row_softmax, SoftmaxOptions(), part, rows.cut(writes, index), {}, outer * inner)

        yield Stage(rows.slices, rows.slice_bytes, launch, prefix_bytes=rows.prefix_bytes)

    return Program(stages, rows.scratch_bytes, streams="input")


LOG_SOFTMAX = Op(
    name="log_softmax",
    doc="x − log Σ exp(x) along one axis.",
    inputs=(Input("input", "Logits of any shape.", Elements.FLOAT, differentiable=True),),
    attributes=(Attribute("axis", "The class axis.", INTEGER, -1),),
    outputs=(Output("output", "Log-probabilities, with the input's shape and type."),),
    shapes=_shapes,
    prepare=_prepare,
    in_place={"output": "input", "grad_input": "input"},
)
