"""A head's loss in three steps: partial states over spans of classes, their merge, and gradients given that.

One pass gives the loss and the hidden states' gradient, as flash attention gives its output: softmax·matrix
is summed along with the softmax's divisor. The head's own gradient needs that divisor first, so it takes a second.
That reads the first pass's products where those could be saved, and otherwise computes them again.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, Launch, Shared
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import Arrays
from lossd.server.ops.core.saved import SAVED, Saved
from lossd.server.ops.core.stages import cut
from lossd.server.ops.core.sums import DenseSum
from lossd.server.scheduling.task import NO_WORK, Stage, Stages

from .gradients import SecondPass, head_gradient
from .objective import LossFunction, cross_entropy
from .partials import LossFold
from .parts import Part
from .rows import Rows
from .state import WIDE_MEMBERS, SoftmaxState
from .tiles import SavedProducts, Span
from .transform import LogitTransform
from .walk import Cuts, Spans, Walk, head_of, slice_cost

_HEAD_GRADIENTS = {"grad_linear_weight": "grad_matrix", "grad_linear_bias": "grad_bias"}
_WIDE_RESULTS = "grad_input", "softmax_rows", "target_rows"  # which are shaped like the hidden states


def is_of_second_pass(result: str) -> bool:
    return result.partition(".")[0] in (*_HEAD_GRADIENTS, "grad_target")


class HeadLoss(Walk):
    """Another loss is another `loss` function."""

    def __init__(
        self,
        backend: Backend,
        attributes: Attributes,
        inputs: Arrays,
        results: Mapping[str, Any],
        loss: LossFunction = cross_entropy,
    ) -> None:
        self._backend, self._inputs, self._results = backend, inputs, results
        self._classes, self._width = inputs["linear_weight"].shape  # that all positions share
        self._part, self._transform = Part.of(attributes, self._classes), LogitTransform.of(attributes)
        self._hidden = inputs["input"].reshape(-1, self._width)
        self._rows = rows = Rows(attributes, inputs, results, self._part, loss)
        self._by_row, self._shared = dict(rows.arrays), head_of(inputs)
        if rows.weight is not None:
            self._shared["weight"] = Shared(np.ascontiguousarray(rows.weight[self._part.columns]))
        self._wide = {name: results[name].reshape(self._hidden.shape) for name in _WIDE_RESULTS if name in results}
        if ("shares" in results) != ("states" in inputs) or ("states" in inputs and self._has_gradients()):
            raise InvalidArgument("states and shares go together, in a call without gradients.")
        members = self._members()
        self._fold = LossFold(rows.objective, self._transform, members, self._width, rows.real)
        self._state = SoftmaxState.empty(np, members - WIDE_MEMBERS, len(rows), 0, rows.real).clear()

    def stages(self) -> Stages:
        """Outputs describe this head's classes. Gradients use a given normalizer, which may cover more classes."""
        rows, wanted = self._rows, self._results
        saved: Saved | None = self._inputs.get(SAVED)  # type: ignore[assignment]
        if saved:
            yield NO_WORK  # after which it has its array, if it gets one
            if saved.array is not None:
                is_filled = saved.is_filled and len(rows) == rows.counted
                self._saved = SavedProducts(saved.array, is_filled, rows.positions, self._panel())
        # Of the whole state, the derivatives of cross-entropy under class indices need only lse.
        needs_only_lse = rows.objective.function is cross_entropy and rows.probabilities is None
        if "states" in self._inputs:
            self._state = rows.merged(self._inputs["states"], self._fold.members - WIDE_MEMBERS - {"target_slope"})
        elif not (needs_only_lse and "normalizer" in self._inputs and all(map(is_of_second_pass, wanted))):
            yield from self._first_pass()
            if saved and self._saved:
                saved.is_filled, self._saved = True, replace(self._saved, is_filled=True)
        rows.deliver_outputs(self._state)
        if any(map(is_of_second_pass, wanted)):
            yield from self._second_pass(rows.factors(self._state, self._transform.scale))

    def _has_gradients(self) -> bool:
        return bool(self._wide) or any(map(is_of_second_pass, self._results))

    def _members(self) -> frozenset[str]:
        """Those of the state that the wanted results need."""
        is_soft = self._rows.probabilities is not None or self._rows.objective.options.smoothing
        is_needed = {
            "argmax": "argmax" in self._results,
            "sum_exp_logit": "entropy" in self._results,
            "sum_soft": is_soft,
            "sum_soft_logit": is_soft,
            "sum_exp_row": self._wide,
            "sum_soft_row": self._wide and is_soft,
            "target_slope": self._wide and self._transform.angular_margin,
        }
        return frozenset(["max", "sum_exp", "target_logit", *filter(is_needed.__getitem__, is_needed)])

    def _panel(self) -> int:
        return SavedProducts.panel_for(self._backend, self._classes)

    def _cuts(self) -> Cuts:
        head = self._inputs["linear_weight"]
        return Cuts.of_products(self._backend, len(self._rows), self._classes, self._width, self._saved, head)

    def _first_pass(self) -> Stages:
        has_classes = len(self._inputs["linear_weight"]) > 0
        if has_classes:
            yield from self._walk(self._fold, self._cuts(), 4 * self._rows.real.itemsize * self._width)
        for result in self._wide.values():
            result[self._rows.is_ignored if has_classes else ...] = 0

    def _reads(self, rows: slice, classes: range) -> dict[str, Array]:
        reads = cut(self._by_row, rows) | {"hidden": self._hidden[self._rows.places(rows)]}
        if self._rows.probabilities is not None:
            reads["probabilities"] = self._rows.probabilities[rows, classes.start : classes.stop]
        return reads

    def _writes(self, rows: slice) -> dict[str, Array]:
        places, shape = self._rows.places(rows), (rows.stop - rows.start, self._width)
        return self._state[rows].arrays() | {
            name: result[places] if isinstance(places, slice) else np.empty(shape, result.dtype)
            for name, result in self._wide.items()
        }

    def _collect(self, rows: slice, written: Arrays) -> None:
        if not isinstance(places := self._rows.places(rows), slice):
            for name, result in self._wide.items():
                result[places] = written[name]

    def _second_pass(self, factors: Array) -> Stages:
        grads = {alias: self._results[name] for name, alias in _HEAD_GRADIENTS.items() if name in self._results}
        if "grad_target" in self._results:
            grad = self._results["grad_target"].reshape(-1, self._part.classes)
            if not self._part.is_whole:
                grad[...] = 0
            grads["grad_probabilities"] = grad[:, self._part.columns]
        yield self._head_gradient(grads, {"factors": factors, "labels": self._by_row["labels"]})

    def _head_gradient(self, grads: Mapping[str, Any], by_row: Arrays) -> Stage:
        """Of the Head whose arrays are the shared ones and these."""
        rows, probabilities = self._rows.counted, self._rows.probabilities
        whole = cut(by_row, slice(rows)) | {"hidden": self._hidden[self._rows.places(slice(0, rows))]}
        shared = self._shared | {name: Shared(array) for name, array in whole.items()}
        sums = {name: grad.open() for name, grad in grads.items() if isinstance(grad, DenseSum)}
        spans = Spans(self._backend, self._classes, 4 * max(rows, 16) * self._width, saved=self._saved)

        def launch(index: int) -> Launch:
            part, span = slice(spans[index].start, spans[index].stop), Span(spans[index], self._saved)
            reads = {} if probabilities is None else {"probabilities": probabilities[:, part]}
            writes = {
                name: grad[:, part] if name == "grad_probabilities" else grad[part]
                for name, grad in grads.items()
                if name not in sums
            }
            in_place = {name: Shared(array[part]) for name, array in sums.items()}
            options = SecondPass(self._rows.objective, self._transform, span, adds=bool(sums))
            return Launch(head_gradient, options, reads, writes, shared | in_place, rows, joins=False)

        return Stage(len(spans), slice_cost(rows, spans.longest, self._width), launch)
