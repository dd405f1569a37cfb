"""one_hot."""

import functools
from collections.abc import Collection

import numpy as np

from lossd.protos.errors import InvalidArgument
from lossd.protos.indices import check_below, element
from lossd.protos.tensors import Spec
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.attributes import Attribute, Attributes, Domain
from lossd.server.ops.core.declaration import Arrays, Elements, Input, Op, Output, Program, Specs
from lossd.server.ops.core.stages import by_rows, count, running_bytes, sized
from lossd.server.scheduling.task import Stages


def _shapes(inputs: Specs, attributes: Attributes, problems: list[str]) -> Specs:
    if "input" not in inputs or "num_classes" not in attributes:
        return {}
    shape, classes = inputs["input"].shape, attributes["num_classes"]
    if classes == -1 and 0 in shape:
        problems.append(f"input {shape} is empty, so it cannot tell the number of classes. Pass num_classes.")
    return {"output": Spec((*shape, None if classes == -1 else classes), "int64")}


def _mark(backend: Backend, options: None, labels: DeviceArray, out: DeviceArray) -> None:
    out[...] = 0
    backend.xp.put_along_axis(out, labels.astype(np.int64), 1, axis=1)


def _stages(backend: Backend, classes: int, inputs: Arrays, results: Arrays) -> Stages:
    labels = inputs["input"]
    if classes == -1:
        if labels.min() < 0:
            raise InvalidArgument(f"{element('input', labels, int(labels.argmin()))}, but must be 0 or more.")
        classes = int(labels.max()) + 1
        yield sized({"output": Spec((*labels.shape, classes), "int64")})
    else:
        check_below("input", labels, classes, f"num_classes is {classes}")
    out = results["output"].reshape(labels.size, classes)
    yield by_rows(backend, _mark, None, {"labels": labels.reshape(-1, 1)}, {"out": out})


def _prepare(inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend) -> Program:
    stages = functools.partial(_stages, backend, attributes["num_classes"])
    return Program(stages, running_bytes(backend, count(inputs["input"]), 32))


ONE_HOT = Op(
    name="one_hot",
    doc="For each class index, a row of zeros with a 1 at that index.",
    inputs=(Input("input", "Class indices of any shape.", Elements.INTEGER),),
    attributes=(
        Attribute(
            "num_classes",
            "The length of a row. With -1 it is the largest index plus one.",
            Domain("an integer above 0, or -1", lambda n: n if type(n) is int and (n > 0 or n == -1) else None),
            -1,
        ),
    ),
    outputs=(Output("output", "int64, shaped like input with a last axis for the classes."),),
    shapes=_shapes,
    prepare=_prepare,
)
