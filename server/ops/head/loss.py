"""A head's loss in three steps: partial states over spans of classes, their merge, and gradients given that.

One pass gives the loss and the hidden states' gradient, as flash attention gives its output: softmax·matrix
is summed along with the softmax's divisor. The head's own gradient needs that divisor first, so it takes a second.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lossd.protos.tensors import FLOATS, Array
from lossd.server.kernels import Backend, Launch, Shared, SoftmaxOptions, arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays
from lossd.server.ops.core.stages import by_rows
from lossd.server.ops.core.sums import DenseSum
from lossd.server.ops.loss.reduction import Reduction, softmax_options, weighted
from lossd.server.scheduling.task import Stage, Stages

from .gradients import head_gradient, hidden_gradient
from .partials import partial_state
from .state import Normalizer, SoftmaxState
from .tiles import LogitTransform, Span
from .walk import Spans, head_of, slice_cost, walk

_HEAD_GRADIENTS = {"grad_linear_weight": "grad_matrix", "grad_linear_bias": "grad_bias"}
_OF_EVERY_ROW = {"lse", "argmax", "entropy"}  # ignored ones too


class RowLoss(NamedTuple):
    """Each row's loss, and its derivatives by the arguments of a LossFunction."""

    value: Array
    d_lse: Array | float
    d_label_nll: Array | float
    d_soft_nll: Array | float


LossFunction: TypeAlias = Callable[[SoftmaxOptions, Array, Array, Array, Array], RowLoss]


def cross_entropy(
    options: SoftmaxOptions, label_weight: Array, lse: Array, label_nll: Array, soft_nll: Array
) -> RowLoss:
    """All are (rows) float64: `label_nll` is −log softmax at the label, and `soft_nll` is −Σ soft·log softmax."""
    value = weighted(np, label_weight, label_nll) + soft_nll
    if options.z_loss:
        value += options.z_loss * lse * lse
    return RowLoss(value, 2 * options.z_loss * lse, label_weight, 1.0)


class _Factors(NamedTuple):
    """d loss / d z = of_softmax·softmax − of_label·one_hot(label) − of_soft·soft. All are (rows) float64."""

    of_softmax: Array
    of_label: Array
    of_soft: Array


class HeadLoss:
    """Another loss is another `loss` function. Rows are the positions that it keeps: the counted ones, as a rule."""

    def __init__(
        self,
        backend: Backend,
        attributes: Attributes,
        inputs: Arrays,
        results: Mapping[str, Any],
        loss: LossFunction = cross_entropy,
    ) -> None:
        self._backend, self._inputs, self._results, self._loss = backend, inputs, results, loss
        self._options = options = softmax_options(attributes)
        self._transform = LogitTransform(options.logit_scale, options.softcap)
        self._reduced, self._real = attributes["reduction"] != "none", arithmetic_type(inputs["input"].dtype)
        self._classes, self._width = classes, width = inputs["linear_weight"].shape
        self._hidden = inputs["input"].reshape(-1, width)
        positions, target = len(self._hidden), inputs["target"]

        weight = inputs["weight"].astype(self._real) if "weight" in inputs else None
        self._shared = head_of(inputs) | ({} if weight is None else {"weight": Shared(weight)})
        self._reduction = Reduction(attributes, inputs, classes, positions, weight)
        self._probabilities = target.reshape(positions, classes) if target.dtype in FLOATS else None
        if self._probabilities is None:
            labels = target.reshape(-1)
            counted = labels != options.ignore_index
        else:
            labels, counted = np.zeros(positions, np.int64), np.ones(positions, bool)
        self._kept = kept = np.flatnonzero(counted | bool(_OF_EVERY_ROW & results.keys()))
        self._counted, self._labels = counted[kept], np.where(counted, labels, 0)[kept].astype(np.int64)

        factors = ["sample_weight"] if self._reduced else ["sample_weight", GRAD_OUTPUT]
        by_position = {name: inputs[name].reshape(-1)[kept] for name in factors if name in inputs}
        self._sample_weight = by_position.get("sample_weight", np.ones(1)).astype(np.float64)
        self._scale = np.broadcast_to(self._reduction.scale(by_position), kept.shape)
        unsmoothed = 1 - options.smoothing if self._probabilities is None else 0.0
        self._label_weight = np.full(len(kept), unsmoothed) * (1 if weight is None else weight[self._labels])
        self._mean_weight = 1.0 if weight is None or not classes else weight.mean(dtype=np.float64)

    def stages(self) -> Stages:
        """Outputs describe this head's classes. Gradients use a given normalizer, which may cover more classes."""
        wanted, given = self._results.keys(), self._inputs.get("normalizer")
        state = self._empty_state(len(self._kept))
        # Of the whole state, the derivatives of cross-entropy under class indices need only lse.
        needs_only_lse = self._loss is cross_entropy and self._probabilities is None
        if given is None or not needs_only_lse or wanted - _HEAD_GRADIENTS.keys():
            yield from self._merge_partial_states(state)
        normalizer = Normalizer(state.max, np.log(state.sum_exp))
        self._deliver_outputs(state, normalizer)

        if given is not None:
            normalizer = Normalizer.unpack(given.reshape(-1)[self._kept], self._real)
        if "grad_input" in wanted:
            yield from self._hidden_gradient(state, normalizer)
        if wanted & {*_HEAD_GRADIENTS, "grad_target"}:
            yield self._head_gradient(state, normalizer)

    def _empty_state(self, rows: int) -> SoftmaxState:
        real, wanted = self._real, self._results
        state = SoftmaxState(np.full(rows, -np.inf, real), np.zeros(rows), np.zeros(rows, real))
        if "argmax" in wanted:
            state.argmax = np.zeros(rows, np.int64)
        if "entropy" in wanted:
            state.sum_exp_logit = np.zeros(rows)
        if "grad_input" in wanted:
            state.sum_exp_row = np.zeros((rows, self._width), real)
        if self._probabilities is not None or self._options.smoothing:
            state.sum_soft, state.sum_soft_logit = np.zeros(rows), np.zeros(rows)
            if "grad_input" in wanted:
                state.sum_soft_row = np.zeros((rows, self._width), real)
        return state

    def _merge_partial_states(self, state: SoftmaxState) -> Stages:
        def launch(rows: slice, classes: range) -> Launch:
            kept, span = self._kept[rows], Span(classes, self._transform, self._options.smoothing)
            reads = {"hidden": self._hidden[kept], "labels": self._labels[rows]}
            if self._probabilities is not None:
                reads["probabilities"] = self._probabilities[rows, classes.start : classes.stop]
            return Launch(partial_state, span, reads, self._empty_state(len(kept)).arrays(), self._shared, len(kept))

        def merge(rows: slice, members: Arrays) -> None:
            state[rows].merge(np, SoftmaxState(**members))

        yield from walk(self._backend, len(self._kept), self._inputs["linear_weight"], launch, merge)

    def _row_loss(self, state: SoftmaxState, normalizer: Normalizer) -> RowLoss:
        soft_nll = np.zeros(len(self._kept))
        if state.sum_soft is not None:
            soft_nll = state.sum_soft * normalizer.nll(state.max) - state.sum_soft_logit
        label_nll = normalizer.nll(state.target_logit)
        return self._loss(self._options, self._label_weight, normalizer.lse(), label_nll, soft_nll)

    def _factors(self, state: SoftmaxState, normalizer: Normalizer) -> _Factors:
        loss = self._row_loss(state, normalizer)
        sum_soft = self._options.smoothing * self._mean_weight if self._probabilities is None else state.sum_soft
        of_softmax = loss.d_lse + loss.d_label_nll + loss.d_soft_nll * sum_soft
        return _Factors(self._scale * of_softmax, self._scale * loss.d_label_nll, self._scale * loss.d_soft_nll)

    def _deliver(self, name: str, values: Array) -> None:
        result = self._results[name].reshape(len(self._hidden), *values.shape[1:])
        result[...] = 0
        result[self._kept] = values

    def _deliver_outputs(self, state: SoftmaxState, normalizer: Normalizer) -> None:
        if "lse" in self._results:
            self._deliver("lse", normalizer.lse())
        if "normalizer" in self._results:
            self._deliver("normalizer", normalizer.packed())
        if state.argmax is not None:
            self._deliver("argmax", state.argmax)
        if state.sum_exp_logit is not None:
            self._deliver("entropy", normalizer.log_sum_exp - state.sum_exp_logit / state.sum_exp)
        total = None
        if "output" in self._results:
            loss = self._row_loss(state, normalizer).value
            loss = np.where(self._counted, weighted(np, self._sample_weight, loss), 0)
            if self._reduced:
                total = float(loss.sum())
            else:
                self._deliver("output", loss)
        self._reduction.finish(self._results, total)

    def _hidden_gradient(self, state: SoftmaxState, normalizer: Normalizer) -> Stages:
        of_softmax, of_label, of_soft = self._factors(state, normalizer)
        if (slope := self._transform.slope(np, state.target_logit.astype(np.float64))) is not None:
            of_label = of_label * slope
        factors = {"of_exp": of_softmax * np.exp(-normalizer.nll(state.max)), "of_label": of_label, "of_soft": of_soft}
        reads = {name: (self._transform.scale * each).astype(self._real)[:, None] for name, each in factors.items()}
        reads |= {"labels": self._labels, "sum_exp_row": state.sum_exp_row}
        if state.sum_soft_row is not None:
            reads["sum_soft_row"] = state.sum_soft_row
        result = self._results["grad_input"].reshape(self._hidden.shape)
        grad = result if len(self._kept) == len(result) else np.empty(state.sum_exp_row.shape, result.dtype)
        yield by_rows(self._backend, hidden_gradient, None, reads, {"grad": grad}, {"matrix": self._shared["matrix"]})
        grad[~self._counted] = 0
        if grad is not result:
            self._deliver("grad_input", grad)

    def _head_gradient(self, state: SoftmaxState, normalizer: Normalizer) -> Stage:
        (of_softmax, of_label, of_soft), counted = self._factors(state, normalizer), self._counted
        shift = normalizer.lse().astype(self._real)
        log_sum_exp = normalizer.nll(shift)
        by_row = np.array([shift, log_sum_exp, of_softmax * np.exp(-log_sum_exp), of_label, of_soft], self._real)
        whole = {
            "hidden": self._hidden[self._kept[counted]],
            "labels": self._labels[counted],
            "by_row": np.ascontiguousarray(by_row[:, counted]),
        }
        shared = self._shared | {name: Shared(array) for name, array in whole.items()}
        grads = {alias: self._results[name] for name, alias in _HEAD_GRADIENTS.items() if name in self._results}
        sums = {name: grad.open() for name, grad in grads.items() if isinstance(grad, DenseSum)}
        rows = len(whole["labels"])
        parts = Spans(self._backend, self._classes, 4 * max(rows, 16) * self._width)

        def launch(index: int) -> Launch:
            classes = slice(parts[index].start, parts[index].stop)
            reads = {} if self._probabilities is None else {"probabilities": self._probabilities[:, classes]}
            writes = {name: grad[classes] for name, grad in grads.items() if name not in sums}
            if "grad_target" in self._results:
                writes["grad_probabilities"] = self._results["grad_target"].reshape(-1, self._classes)[:, classes]
            in_place = {name: Shared(array[classes]) for name, array in sums.items()}
            span = Span(parts[index], self._transform, self._options.smoothing, adds=bool(sums))
            return Launch(head_gradient, span, reads, writes, shared | in_place, rows, joins=False)

        return Stage(len(parts), slice_cost(rows, parts.longest, self._width), launch)
