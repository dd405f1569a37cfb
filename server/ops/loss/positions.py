"""The work of nll_loss and cross_entropy: a loss for each position, and what reduces those to one."""

from collections.abc import Callable, Collection

import numpy as np

from lossd.protos.tensors import FLOATS, Array, Spec
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared, SoftmaxOptions, arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, Program, Specs
from lossd.server.ops.core.stages import count
from lossd.server.scheduling.task import Stage, Stages

from .checks import axis_of
from .reduction import Reduction, softmax_options, weighted
from .rows import Rows

_INDICES, _VALUES = "grad_input.indices", "grad_input.values"

# The kernels' names for the tensors that are cut into slices.
_BY_CLASS = {"input": "logits", "grad_input": "grad", "grad_target": "grad_probabilities"}
_BY_POSITION = {name: name for name in ("sample_weight", "lse", "entropy", "argmax")} | {_VALUES: "grad_values"}
_UNREDUCED = {"output": "loss", GRAD_OUTPUT: GRAD_OUTPUT}


def prepare_loss(
    kernel: Callable[..., None], inputs: Specs, attributes: Attributes, wanted: Collection[str], backend: Backend
) -> Program:
    """A loss by way of a kernel that gives each position's loss, and its gradient times a scale.

    The scale carries the reduction, the upstream gradient and the sample weights, so requests that differ
    in those still share a batch.
    """
    logits, options = inputs["input"], softmax_options(attributes)
    rows, real = Rows(logits, axis_of(logits.shape, attributes), backend), arithmetic_type(logits.dtype)
    is_reduced, is_soft = attributes["reduction"] != "none", inputs["target"].dtype in FLOATS
    is_summed = is_reduced and "output" in wanted

    by_position = _BY_POSITION if is_reduced else _BY_POSITION | _UNREDUCED
    views = {name: (alias, rows.by_class) for name, alias in _BY_CLASS.items()}
    views |= {name: (alias, rows.by_position) for name, alias in by_position.items()}
    views["target"] = ("probabilities", rows.by_class) if is_soft else ("labels", rows.by_position)
    read_views = [(name, *views[name]) for name in inputs if name in views]
    written_views = [(name, *views[name]) for name in wanted if name in views]

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        all_reads = {alias: arrays[name].reshape(shape) for name, alias, shape in read_views}
        all_writes = {alias: results[name].reshape(shape) for name, alias, shape in written_views}
        weight = arrays["weight"].astype(real) if "weight" in arrays else None
        shared = {} if weight is None else {"weight": Shared(weight)}
        reduction = Reduction(attributes, arrays, rows.classes, rows.positions, weight)
        sums = [0.0] * rows.slices

        def launch(index: int) -> Launch:
            reads, writes = rows.cut(all_reads, index), rows.cut(all_writes, index)
            outer, _, inner = reads["logits"].shape
            if not is_soft:
                reads["labels"] = np.asarray(reads["labels"], np.int64)
            if is_summed:
                writes["loss"] = np.empty((outer, 1, inner), real)
            reads["scale"] = np.empty((outer, 1, inner), real)
            reads["scale"][...] = reduction.scale(reads)
            return Launch(kernel, options, reads, writes, shared, outer * inner)

        def collect(index: int, done: Launch) -> None:
            loss = done.writes.get("loss")
            if loss is not None and "sample_weight" in all_reads:
                sample_weight = rows.cut(all_reads, index)["sample_weight"].astype(np.float64)
                if not is_soft:
                    sample_weight[done.reads["labels"] == options.ignore_index] = 0
                loss[...] = weighted(np, sample_weight, loss)
            if loss is not None and is_summed:
                sums[index] = float(np.add.reduce(loss, None, np.float64))
            if _INDICES in results:
                _write_indices(rows, index, done.reads["labels"], options.ignore_index, results[_INDICES])

        yield Stage(rows.slices, rows.slice_bytes, launch, collect, prefix_bytes=rows.prefix_bytes)
        reduction.finish(results, sum(sums) if is_summed else None)

    weight_bytes = real.itemsize * rows.classes if "weight" in inputs else 0
    return Program(stages, rows.scratch_bytes + weight_bytes, weight_bytes, streams="input")


def _write_indices(rows: Rows, index: int, labels: Array, ignore_index: int, out: Array) -> None:
    """Where each label of a slice lies in the flattened input. An ignored one stands for class 0."""
    labels = np.where(labels == ignore_index, 0, labels)
    (first_outer, first_inner), (outers, _, inners) = rows.corner(index), labels.shape
    outer, inner = first_outer + np.arange(outers)[:, None, None], first_inner + np.arange(inners)
    (indices,) = rows.cut({_INDICES: out.reshape(rows.by_position)}, index).values()
    indices[...] = (outer * rows.classes + labels) * rows.by_position[2] + inner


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
