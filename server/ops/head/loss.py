"""The stages of linear_cross_entropy, which never hold a request's logits at once.

One pass gives the loss and the hidden states' gradient, as flash attention gives its output: softmax·matrix
is summed along with the softmax's divisor. The head's own gradient needs that divisor first, so it takes a second.
"""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS, Array
from lossd.server.kernels import Backend, Launch, Shared, arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, GradientSum
from lossd.server.ops.core.stages import by_rows, cut
from lossd.server.ops.loss.reduction import Reduction, softmax_options, weighted
from lossd.server.scheduling.task import Stage, Stages

from .first_pass import blank_state, fold_span, hidden_gradient, merge_state
from .second_pass import head_gradient
from .tiles import Span
from .walk import Spans, head_of, slice_cost, walk

_HEAD_GRADIENTS = {"grad_linear_weight": "grad_matrix", "grad_linear_bias": "grad_bias"}
_OF_EVERY_ROW = {"lse", "argmax", "entropy"}  # ignored ones too
_LARGEST_NORMALIZER = 2**20  # a larger one has lost too many digits of log Σ exp(z − peak)


class HeadLoss:
    """Its arrays by position hold only the rows that it keeps, which are the counted ones as a rule."""

    def __init__(self, backend: Backend, attributes: Attributes, inputs: Arrays, results: Mapping[str, Any]) -> None:
        self._backend, self._inputs, self._results = backend, inputs, results
        self._options, self._reduced = softmax_options(attributes), attributes["reduction"] != "none"
        self._real = arithmetic_type(inputs["input"].dtype)
        self._classes, self._width = classes, width = inputs["linear_weight"].shape
        self._hidden = inputs["input"].reshape(-1, width)
        positions, target, smoothing = len(self._hidden), inputs["target"], self._options.smoothing

        weight = inputs["weight"].astype(self._real) if "weight" in inputs else None
        self._shared = head_of(inputs) | ({} if weight is None else {"weight": Shared(weight)})
        self._reduction = Reduction(attributes, inputs, classes, positions, weight)
        self._probabilities = target.reshape(positions, classes) if target.dtype in FLOATS else None
        if self._probabilities is None:
            labels = target.reshape(-1)
            counted = labels != self._options.ignore_index
        else:
            labels, counted = np.zeros(positions, np.int64), np.ones(positions, bool)
        self._kept = kept = np.flatnonzero(counted | bool(_OF_EVERY_ROW & results.keys()))
        self._counted, self._labels = counted[kept], np.where(counted, labels, 0)[kept].astype(np.int64)

        factors = ["sample_weight"] if self._reduced else ["sample_weight", GRAD_OUTPUT]
        by_position = {name: inputs[name].reshape(-1)[kept] for name in factors if name in inputs}
        self._sample_weight = by_position.get("sample_weight", np.ones(1)).astype(np.float64)
        self._scale = np.broadcast_to(self._reduction.scale(by_position), kept.shape)
        of_label = 1 - smoothing if self._probabilities is None else 0.0
        self._label_share = np.full(len(kept), of_label) * (1 if weight is None else weight[self._labels])
        self._mass = self._label_share + smoothing * (
            1 if weight is None or not classes else weight.mean(dtype=np.float64)
        )

    def stages(self) -> Stages:
        wanted, total = self._results.keys(), None
        if wanted <= _HEAD_GRADIENTS.keys() and (lse := self._given_normalizer()) is not None:
            peak, log_total = lse, np.zeros(len(lse))
        else:
            state = yield from self._first_pass()
            if self._probabilities is not None:
                self._mass = state["mass"]
            peak, log_total = state["peak"].astype(np.float64), np.log(state["total"])
            total = self._deliver_outputs(state, peak, log_total)
            if "grad_input" in wanted:
                yield from self._hidden_gradient(state, peak + log_total)
        self._reduction.finish(self._results, total)
        if wanted & {*_HEAD_GRADIENTS, "grad_target"}:
            yield self._second_pass(peak, log_total)

    def _given_normalizer(self) -> Array | None:
        """If it can stand for the first pass."""
        if "normalizer" not in self._inputs or self._probabilities is not None:
            return None
        lse = self._inputs["normalizer"].reshape(-1)[self._kept].astype(np.float64)
        return None if (abs(lse) > _LARGEST_NORMALIZER).any() else lse

    def _first_pass(self) -> Generator[Stage, None, Arrays]:
        state = self._blank_state(len(self._kept))

        def merge(rows: slice, part: Arrays) -> None:
            merge_state(cut(state, rows), part)

        yield from walk(self._backend, len(self._kept), self._inputs["linear_weight"], self._launch_fold, merge)
        return state

    def _blank_state(self, rows: int) -> dict[str, Array]:
        is_dense = self._probabilities is not None or self._options.smoothing > 0
        return blank_state(rows, self._width, self._real, self._results, is_dense=is_dense)

    def _launch_fold(self, rows: slice, classes: range) -> Launch:
        kept = self._kept[rows]
        reads = {"hidden": self._hidden[kept], "labels": self._labels[rows]}
        if self._probabilities is not None:
            reads["probabilities"] = self._probabilities[rows, classes.start : classes.stop]
        return Launch(
            fold_span, Span(classes, self._options), reads, self._blank_state(len(kept)), self._shared, len(kept)
        )

    def _deliver(self, name: str, values: Array) -> None:
        if name in self._results:
            result = self._results[name].reshape(len(self._hidden), *values.shape[1:])
            result[...] = 0
            result[self._kept] = values

    def _deliver_outputs(self, state: Arrays, peak: Array, log_total: Array) -> float | None:
        """Returns the sum of the losses, if they are wanted reduced."""
        lse = np.where(peak == np.inf, np.inf, peak + log_total)
        self._deliver("lse", lse)
        self._deliver("normalizer", lse)
        if "argmax" in state:
            self._deliver("argmax", np.maximum(state["argmax"], ~state["argmax"]))
        if "moment" in state:
            self._deliver("entropy", log_total - state["moment"] / state["total"])
        if "output" not in self._results:
            return None
        loss = weighted(np, self._label_share, peak - state["picked"] + log_total)
        if "spread" in state:
            loss += state["mass"] * log_total - state["spread"]
        if self._options.z_loss:
            loss += self._options.z_loss * lse * lse
        loss = np.where(self._counted, weighted(np, self._sample_weight, loss), 0)
        if self._reduced:
            return float(loss.sum())
        self._deliver("output", loss)
        return None

    def _of_softmax(self, lse: Array) -> Array:
        """The softmax's factor in d loss / d z."""
        factor: Array = self._scale * (self._mass + 2 * self._options.z_loss * lse)
        return factor

    def _hidden_gradient(self, state: Arrays, lse: Array) -> Stages:
        cap, of_label = self._options.softcap, self._scale * self._label_share
        if cap:
            of_label = of_label * np.maximum(0, 1 - (state["picked"].astype(np.float64) / cap) ** 2)
        factors = {"of_sums": self._of_softmax(lse) / state["total"], "of_label": of_label}
        reads = {"labels": self._labels, "sums": state["sums"]}
        if "pull" in state:
            reads["pull"], factors["of_pull"] = state["pull"], self._scale
        reads |= {
            name: (self._options.logit_scale * each).astype(self._real)[:, None] for name, each in factors.items()
        }
        result = self._results["grad_input"].reshape(self._hidden.shape)
        grad = result if len(self._kept) == len(result) else np.empty(state["sums"].shape, result.dtype)
        yield by_rows(self._backend, hidden_gradient, None, reads, {"grad": grad}, {"matrix": self._shared["matrix"]})
        grad[~self._counted] = 0
        if grad is not result:
            self._deliver("grad_input", grad)

    def _second_pass(self, peak: Array, log_total: Array) -> Stage:
        lse, counted = peak + log_total, self._counted
        shift = lse.astype(self._real)
        rest = peak - shift + log_total
        factor = self._of_softmax(lse) * np.exp(-rest)
        terms = np.array([shift, rest, self._scale, factor, self._scale * self._label_share], self._real)
        by_position = {
            "hidden": self._hidden[self._kept[counted]],
            "labels": self._labels[counted],
            "terms": np.ascontiguousarray(terms[:, counted]),
        }
        shared = self._shared | {name: Shared(array) for name, array in by_position.items()}
        grads = {alias: self._results[name] for name, alias in _HEAD_GRADIENTS.items() if name in self._results}
        sums = {name: grad.open() for name, grad in grads.items() if isinstance(grad, GradientSum)}
        rows = len(by_position["labels"])
        parts = Spans(self._backend, self._classes, 4 * max(rows, 16) * self._width)

        def launch(index: int) -> Launch:
            classes = slice(parts[index].start, parts[index].stop)
            reads = {} if self._probabilities is None else {"probabilities": self._probabilities[:, classes]}
            writes = {name: grad[classes] for name, grad in grads.items() if name not in sums}
            if "grad_target" in self._results:
                writes["grad_probabilities"] = self._results["grad_target"].reshape(-1, self._classes)[:, classes]
            in_place = {name: Shared(array[classes]) for name, array in sums.items()}
            span = Span(parts[index], self._options, adds=bool(sums))
            return Launch(head_gradient, span, reads, writes, shared | in_place, rows, joins=False)

        return Stage(len(parts), slice_cost(rows, parts.longest, self._width), launch)
