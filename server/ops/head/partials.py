"""The first pass over a head's logits: each row's state over a span of classes, and what follows from them all."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.loss.reduction import weighted

from .candidates import CandidateTile
from .gradients import hidden_gradient
from .objective import Objective, normalizer_of
from .state import SoftmaxState, origin
from .tiles import DeviceArrays, Head, Span, Tile
from .transform import LogitTransform


class LossFold(NamedTuple):
    """A `Fold` into a SoftmaxState. It writes those `members` that a kernel has arrays for, and (rows, width) results.

    It reads the arrays of a Head, a CandidateTile or both, and those of its objective. The gradient is for the
    normalizer in `shift` and `log_sum_exp`, if one is given.
    """

    objective: Objective
    transform: LogitTransform
    members: frozenset[str]
    width: int
    real: np.dtype[Any]

    def new_state(self, xp: Any, rows: int) -> DeviceArrays:
        return SoftmaxState.empty(xp, self.members, rows, self.width, self.real).arrays()

    def fold(self, backend: Backend, span: Span, members: DeviceArrays, arrays: DeviceArrays) -> None:
        xp, state = backend.xp, SoftmaxState(**members).clear()
        if state.argmax is None and state.sum_exp_logit is None and state.sum_soft is None:
            for tile in self._tiles(backend, span, arrays):
                _add_exponentials(backend, tile, state, over=True)
            return

        part = SoftmaxState(**self.new_state(xp, len(state.max)))
        for tile in self._tiles(backend, span, arrays):
            cap_slope = _add_exponentials(backend, tile, part.clear(), over=False)
            logits, shifted = tile.logits, tile.logits - origin(xp, part.max)[:, None]
            if part.argmax is not None:
                first = xp.where(xp.isnan(part.max), xp.argmax(xp.isnan(logits), axis=1), xp.argmax(logits, axis=1))
                part.argmax[...] = first + tile.classes.start
            if part.sum_exp_logit is not None:
                part.sum_exp_logit[...] = weighted(xp, xp.exp(shifted), shifted).sum(axis=1)
            weight, probabilities = arrays.get("weight"), arrays.get("probabilities")
            if (soft := self.objective.soft_target(xp, span, tile, weight, probabilities)) is not None:
                has_zeros = weight is not None or probabilities is not None
                part.sum_soft[...] = soft.sum(axis=1, dtype=np.float64)
                part.sum_soft_logit[...] = (weighted(xp, soft, shifted) if has_zeros else soft * shifted).sum(axis=1)
                if part.sum_soft_row is not None:
                    soft = tile.times_slope(soft, cap_slope)
                    tile.add_rows(soft, product := part.sum_soft_row[: len(soft)])
                    part.sum_soft_row[len(soft) :] = product[:1]  # if all rows have the same
            state.merge(xp, part)

    def merge(self, backend: Backend, members: DeviceArrays, later: DeviceArrays) -> None:
        SoftmaxState(**members).merge(backend.xp, SoftmaxState(**later))

    def finish(self, backend: Backend, members: DeviceArrays, arrays: DeviceArrays) -> None:
        xp, state = backend.xp, SoftmaxState(**members)
        for name in self.members.intersection(arrays):
            arrays[name][...] = members[name]
        gradient = functools.partial(hidden_gradient, backend, self.transform, state, arrays)
        if "grad_input" in arrays:
            normalizer = normalizer_of(xp, state, arrays)
            of_softmax, of_label, of_soft = self.objective.factors(xp, state, normalizer, arrays)
            gradient(of_softmax * xp.exp(-normalizer.nll(state.max)), of_label, of_soft, out=arrays["grad_input"])
        if "softmax_rows" in arrays:
            gradient(xp.full(len(state.max), 1.0), None, None, out=arrays["softmax_rows"])
        if "target_rows" in arrays:
            gradient(None, -arrays["label_weight"], xp.full(len(state.max), -1.0), out=arrays["target_rows"])

    def _tiles(self, backend: Backend, span: Span, arrays: DeviceArrays) -> Iterator[Tile]:
        if "candidates" in arrays and not span.classes.start:
            yield CandidateTile(backend, self.transform, arrays, None if span.classes else span.saved, adds_rows=True)
        if span.classes:
            yield from Head(backend, self.transform, arrays).tiles(span)


def _add_exponentials(backend: Backend, tile: Tile, state: SoftmaxState, *, over: bool) -> DeviceArray | None:
    """Merge a tile into the members that the back end's fused loop knows. Returns the cap's slope, if needed."""
    cap_slope, exps = None if state.sum_exp_row is None else tile.cap_slope(), tile.room_for_factor(over=over)
    backend.softmax_terms(
        tile.classes.start,
        logits=tile.logits,
        labels=tile.labels,
        max=state.max,
        sum_exp=state.sum_exp,
        target_logit=state.target_logit,
        out=exps,
        sum_exp_row=state.sum_exp_row,
    )
    if state.sum_exp_row is not None:
        tile.add_rows(tile.times_slope(exps, cap_slope), state.sum_exp_row)
    if state.target_slope is not None and tile.label_slope is not None:
        state.target_slope += tile.label_slope
    return cap_slope
