"""The stages of linear_top_k."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray, Launch
from lossd.server.ops.core.declaration import Arrays
from lossd.server.scheduling.task import Stages

from .tiles import Head, Span
from .walk import head_of, walk

_NO_CLASS = 2**53  # of a place that is not taken yet, whose score is −∞


class _Candidates(NamedTuple):
    rows: DeviceArray
    scores: DeviceArray
    classes: DeviceArray


def _flat(xp: Any, scores: DeviceArray, classes: DeviceArray) -> _Candidates:
    return _Candidates(xp.arange(scores.size) // scores.shape[1], scores.reshape(-1), classes.reshape(-1))


def _admit(xp: Any, scores: DeviceArray, classes: DeviceArray, candidates: Sequence[_Candidates]) -> None:
    """Update each row's best, in order: NaN ranks with +∞, and among equals the first class wins."""
    rows, all_scores, all_classes = map(xp.concatenate, zip(_flat(xp, scores, classes), *candidates, strict=True))
    keys = all_classes, xp.where(xp.isnan(all_scores), -np.inf, -all_scores), rows
    order = xp.lexsort(xp.stack([key.astype(np.float64) for key in keys]))
    starts = xp.searchsorted(rows[order], xp.arange(len(scores)))
    best = order[starts[:, None] + xp.arange(scores.shape[1])]
    scores[...], classes[...] = all_scores[best], all_classes[best]


def _best_of_span(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    matrix: DeviceArray,
    scores: DeviceArray,
    classes: DeviceArray,
    bias: DeviceArray | None = None,
) -> None:
    """Only logits above a row's k-th best so far are sorted, and they soon become rare."""
    xp, k = backend.xp, scores.shape[1]
    scores[...], classes[...] = -np.inf, _NO_CLASS
    waiting: list[_Candidates] = []
    for tile in Head(backend, span, matrix, bias, hidden.dtype).tiles(hidden):
        logits, width = tile.logits, tile.logits.shape[1]
        if tile.classes.start == span.classes.start and width > k:
            beaten = (
                logits < xp.partition(xp.where(xp.isnan(logits), np.inf, logits), width - k, axis=1)[:, width - k, None]
            )
        else:
            beaten = logits <= xp.where(classes[:, -1:] == _NO_CLASS, np.nan, scores[:, -1:])
        found = xp.flatnonzero(~beaten)
        waiting.append(_Candidates(found // width, logits.reshape(-1)[found], found % width + tile.classes.start))
        if sum(len(each.rows) for each in waiting) >= scores.size or tile.classes.stop == span.classes.stop:
            _admit(xp, scores, classes, waiting)
            waiting.clear()


def top_k(backend: Backend, inputs: Arrays, results: Arrays) -> Stages:
    matrix, k, shared = inputs["linear_weight"], results["output"].shape[-1], head_of(inputs)
    hidden = inputs["input"].reshape(-1, matrix.shape[1])
    scores, classes = results["output"].reshape(-1, k), results["indices"].reshape(-1, k)
    scores[...], classes[...] = -np.inf, _NO_CLASS

    def launch(rows: slice, span: range) -> Launch:
        writes = {"scores": np.empty_like(scores[rows]), "classes": np.empty_like(classes[rows])}
        return Launch(_best_of_span, Span(span), {"hidden": hidden[rows]}, writes, shared, rows.stop - rows.start)

    def merge(rows: slice, part: Mapping[str, Array]) -> None:
        _admit(np, scores[rows], classes[rows], [_flat(np, part["scores"], part["classes"])])

    yield from walk(backend, len(hidden), matrix, launch, merge)
