"""The work of nll_loss and cross_entropy: a loss for each position, and what reduces those to one."""

from collections.abc import Callable, Collection

import numpy as np

from lossd.protos.tensors import FLOATS, Array, Spec
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared, SoftmaxOptions, arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Program, Specs
from lossd.server.ops.core.stages import count
from lossd.server.scheduling.task import Task

from .checks import axis_of
from .reduction import Reduction, softmax_options, weighted
from .rows import Rows

_INDICES, _VALUES = "grad_input.indices", "grad_input.values"

# The kernels' names for the tensors that are cut into slices.
_BY_CLASS = {"input": "logits", "grad_input": "grad", "grad_target": "grad_probabilities"}
_BY_POSITION = {name: name for name in ("sample_weight", "lse", "entropy", "argmax")} | {_VALUES: "grad_values"}
_UNREDUCED = {"output": "loss", GRAD_OUTPUT: GRAD_OUTPUT}


class LossProgram(Program):
    """A loss by way of a kernel that gives each position's loss, and its gradient times a scale.

    The scale carries the reduction, the upstream gradient and the sample weights, so requests that differ
    in those still share a batch.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        inputs: Specs,
        attributes: Attributes,
        wanted: Collection[str],
        backend: Backend,
    ) -> None:
        logits = inputs["input"]
        self.kernel, self.real = kernel, arithmetic_type(logits.dtype)
        self.rows = rows = Rows(logits, axis_of(logits.shape, attributes), backend)
        self.shared_bytes = self.real.itemsize * rows.classes if "weight" in inputs else 0
        self.scratch_bytes = rows.scratch_bytes + self.shared_bytes
        self.attributes, self.options = attributes, softmax_options(attributes)
        self.reduced = attributes["reduction"] != "none"

        by_position = _BY_POSITION if self.reduced else _BY_POSITION | _UNREDUCED
        views = {name: (alias, rows.by_class) for name, alias in _BY_CLASS.items()}
        views |= {name: (alias, rows.by_position) for name, alias in by_position.items()}
        is_soft = inputs["target"].dtype in FLOATS
        views["target"] = ("probabilities", rows.by_class) if is_soft else ("labels", rows.by_position)
        self.reads = [(name, *views[name]) for name in inputs if name in views]
        self.writes = [(name, *views[name]) for name in wanted if name in views]

    def task(self, inputs: Arrays, results: Arrays) -> Task:
        return _Task(self, inputs, results)


class _Task(Task):
    def __init__(self, program: LossProgram, inputs: Arrays, results: Arrays) -> None:
        rows = program.rows
        self.slices, self.slice_bytes = rows.slices, rows.slice_bytes
        self._program, self._results = program, results
        self._reads = {alias: inputs[name].reshape(shape) for name, alias, shape in program.reads}
        self._writes = {alias: results[name].reshape(shape) for name, alias, shape in program.writes}
        weight = inputs["weight"].astype(program.real) if "weight" in inputs else None
        self._shared = {} if weight is None else {"weight": Shared(weight)}
        self._sums = [0.0] * rows.slices if program.reduced and "output" in results else None
        self._reduction = Reduction(program.attributes, inputs, rows.classes, rows.positions, weight)

    def launch(self, index: int) -> Launch:
        program = self._program
        reads, writes = program.rows.cut(self._reads, index), program.rows.cut(self._writes, index)
        outer, _, inner = reads["logits"].shape
        if "labels" in reads:
            reads["labels"] = np.asarray(reads["labels"], np.int64)
        if self._sums is not None:
            writes["loss"] = np.empty((outer, 1, inner), program.real)

        reads["scale"] = np.empty((outer, 1, inner), program.real)
        reads["scale"][...] = self._reduction.scale(reads)
        return Launch(program.kernel, program.options, reads, writes, self._shared, outer * inner)

    def collect(self, index: int, launch: Launch) -> None:
        loss = launch.writes.get("loss")
        if loss is not None and "sample_weight" in self._reads:
            sample_weight = self._program.rows.cut(self._reads, index)["sample_weight"].astype(np.float64)
            if "labels" in launch.reads:
                sample_weight[launch.reads["labels"] == self._program.options.ignore_index] = 0
            loss[...] = weighted(np, sample_weight, loss)
        if loss is not None and self._sums is not None:
            self._sums[index] = float(np.add.reduce(loss, None, np.float64))
        if _INDICES in self._results:
            self._write_indices(index, launch.reads["labels"])

    def _write_indices(self, index: int, labels: Array) -> None:
        """Where each position's label lies in the flattened input. An ignored one stands for class 0."""
        rows, labels = self._program.rows, np.where(labels == self._program.options.ignore_index, 0, labels)
        (first_outer, first_inner), (outers, _, inners) = rows.corner(index), labels.shape
        outer, inner = first_outer + np.arange(outers)[:, None, None], first_inner + np.arange(inners)
        (indices,) = rows.cut({_INDICES: self._results[_INDICES].reshape(rows.by_position)}, index).values()
        indices[...] = (outer * rows.classes + labels) * rows.by_position[2] + inner

    def finish(self) -> None:
        self._reduction.finish(self._results, None if self._sums is None else sum(self._sums))


def negative_log_likelihood(
    backend: Backend,
    options: SoftmaxOptions,
    *,
    logits: DeviceArray,
    labels: DeviceArray,
    scale: DeviceArray,
    weight: DeviceArray | None = None,
    loss: DeviceArray | None = None,
    grad: DeviceArray | None = None,
    grad_values: DeviceArray | None = None,
) -> None:
    """−w[t]·x[t], which reads one element a position and so needs no loop of the back end's."""
    xp = backend.xp
    counted = labels != options.ignore_index
    labels = xp.where(counted, labels, 0)
    weights = scale.dtype.type(1) if weight is None else weight[labels]
    if loss is not None:
        picked = xp.take_along_axis(logits, labels, axis=1).astype(scale.dtype)
        loss[...] = xp.where(counted, weighted(xp, weights, -picked), 0)
    if grad_values is not None:
        grad_values[...] = xp.where(counted, -weights * scale, 0).astype(grad_values.dtype)
    if grad is not None:
        grad[...] = 0
        xp.put_along_axis(grad, labels, xp.where(counted, -weights * scale, 0).astype(grad.dtype), axis=1)


def compact_nll_gradient(inputs: Specs, attributes: Attributes) -> Specs:
    """One number for each position, if there are enough classes for that to pay."""
    positions, values = count(inputs["target"]), inputs["input"]
    parts = {_INDICES: Spec([positions], "int64"), _VALUES: Spec([positions], values.dtype)}
    return parts if 16 * positions <= count(values) else {}
