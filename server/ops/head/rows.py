"""What the host has for each row of a head's loss: first its label and weights, and then its results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS, Array
from lossd.server.kernels import arithmetic_type
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays
from lossd.server.ops.loss.reduction import Reduction, softmax_options, weighted

from .objective import LossFunction, Objective, normalizer_of
from .parts import Part
from .state import SENT_MEMBERS, Normalizer, SoftmaxState

_OF_EVERY_ROW = {"lse", "argmax", "entropy"}  # ignored ones too


class Rows:
    """The positions that are `kept`: the `counted` ones, and after them the ignored ones if a result needs those.

    Making one checks the labels.
    """

    def __init__(
        self, attributes: Attributes, inputs: Arrays, results: Mapping[str, Any], part: Part, loss: LossFunction
    ) -> None:
        self._results, self._part, self._is_reduced = results, part, attributes["reduction"] != "none"
        self.objective = Objective(loss, options := softmax_options(attributes), part.classes)
        self.real, target = arithmetic_type(inputs["input"].dtype), inputs["target"]
        self.positions = positions = inputs["input"].size // inputs["input"].shape[-1]
        self.weight = weight = inputs["weight"].astype(self.real) if "weight" in inputs else None
        self._reduction = Reduction(attributes, inputs, part.classes, positions, weight)
        probabilities = target.reshape(positions, part.classes) if target.dtype in FLOATS else None
        self.probabilities = None if probabilities is None else probabilities[:, part.columns]

        labels = target.reshape(-1) if probabilities is None else np.zeros(positions, np.int64)
        self.is_ignored = labels == options.ignore_index
        kept = np.flatnonzero(~self.is_ignored)
        self.counted = len(kept)
        if self.counted < positions and _OF_EVERY_ROW & results.keys():
            kept = np.concatenate([kept, np.flatnonzero(self.is_ignored)])
        self.kept, self.labels = kept, np.where(self.is_ignored, 0, labels)[kept].astype(np.int64)

        factors = ["sample_weight"] if self._is_reduced else ["sample_weight", GRAD_OUTPUT]
        by_position = {name: inputs[name].reshape(-1)[kept] for name in factors if name in inputs}
        self._sample_weight = by_position.get("sample_weight", np.ones(len(kept))).astype(np.float64)
        unsmoothed = 1 - options.smoothing if probabilities is None else 0.0
        self.arrays = {  # for kernels and the objective
            "labels": np.where(self.is_ignored[kept], -1, part.local(self.labels)),
            "label_weight": np.full(len(kept), unsmoothed) * (1 if weight is None else weight[self.labels]),
            "scale": np.full(len(kept), self._reduction.scale(by_position), np.float64),
        }
        mean_weight = 1.0 if weight is None or not part.classes else weight.mean(dtype=np.float64)
        if probabilities is None and options.smoothing:
            self.arrays["soft_mass"] = np.full(len(kept), options.smoothing * mean_weight)
        elif probabilities is not None and not part.is_whole:
            by_class = np.broadcast_to(1.0, part.classes) if weight is None else weight
            masses = np.einsum("pc,c->p", probabilities, by_class, dtype=np.float64)  # which copies neither
            self.arrays["soft_mass"] = options.smoothing * mean_weight + (1 - options.smoothing) * masses
        if "normalizer" in inputs:
            self.arrays |= Normalizer.unpack(inputs["normalizer"].reshape(-1)[kept], self.real)._asdict()

    def __len__(self) -> int:
        return len(self.kept)

    def places(self, rows: slice) -> slice | Array:
        """Their positions. Neighbours are a slice, so that their hidden states and gradients need no copy."""
        kept = self.kept[rows]
        is_run = len(kept) and kept[-1] - kept[0] == len(kept) - 1 and not rows.start < self.counted < rows.stop
        return slice(kept[0], kept[-1] + 1) if is_run else kept

    def merged(self, states: Array, members: frozenset[str]) -> SoftmaxState:
        """Of the (shards, …, members) that shards have sent. Their "shares" in the gradient follow from it."""
        sent = states.reshape(len(states), self.positions, len(SENT_MEMBERS))[:, self.kept]
        state = SoftmaxState.empty(np, members, len(self), 0, self.real).clear()
        for each in sent:
            columns = dict(zip(SENT_MEMBERS, each.T, strict=True))
            state.merge(
                np, SoftmaxState(**{name: columns[name].astype(own.dtype) for name, own in state.arrays().items()})
            )
        if "shares" in self._results:
            normalizer = normalizer_of(np, state)
            of_softmax = self.objective.factors(np, state, normalizer, self.arrays).of_softmax
            shares = of_softmax * np.exp(-normalizer.nll(sent[..., SENT_MEMBERS.index("max")]))
            self._deliver("shares", np.column_stack([*shares, self.arrays["scale"]])[: self.counted])
        return state

    def deliver_outputs(self, state: SoftmaxState) -> None:
        results, normalizer = self._results, normalizer_of(np, state)
        if "lse" in results:
            self._deliver("lse", normalizer.lse())
        if "normalizer" in results:
            self._deliver("normalizer", normalizer.packed())
        if "argmax" in results:
            self._deliver("argmax", state.argmax)
        if "entropy" in results:
            self._deliver("entropy", normalizer.log_sum_exp - state.sum_exp_logit / state.sum_exp)
        if "state" in results:
            members = state.arrays() | (
                {} if state.argmax is None else {"argmax": self._part.shard.whole_ids(state.argmax)}
            )
            self._deliver("state", np.column_stack([members.get(name, np.zeros(len(self))) for name in SENT_MEMBERS]))
        total = None
        if "output" in results:
            loss = self.objective.row_loss(np, state, normalizer, self.arrays).value
            loss = weighted(np, self._sample_weight, loss)[: self.counted]
            if self._is_reduced:
                total = float(loss.sum())
            else:
                self._deliver("output", loss)
        self._reduction.finish(results, total)

    def factors(self, state: SoftmaxState, logit_scale: float) -> Array:
        """Of the counted rows, for a SecondPass."""
        normalizer = normalizer_of(np, state, self.arrays)
        of_softmax, of_label, of_soft = self.objective.factors(np, state, normalizer, self.arrays)
        shift = normalizer.lse().astype(self.real)
        log_sum_exp = normalizer.nll(shift)
        of_x = logit_scale * np.array([of_softmax * np.exp(-log_sum_exp), of_label, of_soft])
        return np.column_stack([shift, log_sum_exp, *of_x]).astype(self.real)[: self.counted]

    def _deliver(self, name: str, values: Array) -> None:
        """For the first so many rows."""
        result = self._results[name].reshape(self.positions, *values.shape[1:])
        result[...] = 0
        result[self.kept[: len(values)]] = values
