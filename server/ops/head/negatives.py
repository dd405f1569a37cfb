"""A call's checked negatives, in the forms that its tiles read."""

from typing import NamedTuple, Self

import numpy as np

from lossd.protos.indices import check_below
from lossd.protos.tensors import Array
from lossd.server.ops.core.declaration import Arrays
from lossd.server.ops.embedding.segments import sort_by, starts_of_runs

from .parts import Part
from .rows import Rows


class Negatives(NamedTuple):
    """`by_row` has the arrays of a CandidateTile. Negatives that all positions share are a Head instead: `shared` has
    its arrays, and `by_row` the `hits`, which say where among those a row's own target is."""

    by_row: dict[str, Array]
    shared: dict[str, Array]

    @classmethod
    def of(cls, inputs: Arrays, rows: Rows, part: Part) -> Self:
        negatives, log_q = inputs["negatives"], inputs.get("log_q")
        check_below("negatives", negatives, part.classes, f"linear_weight has {part.classes} classes")
        are_shared = negatives.ndim == 1
        count, places = 0 if are_shared else negatives.shape[-1], rows.places(slice(0, len(rows)))

        def beside(of_target: Array | None, of_negatives: Array | None, dtype: np.dtype) -> Array:
            joined = np.empty((len(rows), 1 + count), dtype)
            joined[:, 0] = 0 if of_target is None else of_target
            if count:
                joined[:, 1:] = 0 if of_negatives is None else of_negatives.reshape(rows.positions, count)[places]
            return joined

        candidates = beside(rows.labels, negatives, rows.labels.dtype)
        left_out = candidates == candidates[:, :1]
        left_out[:, 0] = False
        by_row = {"candidates": candidates, "left_out": left_out}
        if "target_log_q" in inputs or (count and log_q is not None):
            of_target = inputs["target_log_q"].reshape(-1)[places] if "target_log_q" in inputs else None
            by_row["log_q"] = beside(of_target, log_q, rows.real)
        if not part.is_whole:
            by_row = _of_part(by_row, part)
        shared = _distinct(part.local(negatives.astype(np.int64)), log_q, part.rows, rows.real) if are_shared else {}
        if shared:
            distinct, labels = shared["negatives"], rows.arrays["labels"]
            found = np.minimum(np.searchsorted(distinct, labels), len(distinct) - 1)
            by_row["hits"] = np.where(distinct[found] == labels, found, -1)
        return cls(by_row, shared)


def _distinct(ids: Array, log_q: Array | None, height: int, real: np.dtype) -> dict[str, Array]:
    """The terms of a repeated class add up to one whose 1/q is the sum of theirs, so it is multiplied only once."""
    are_here = np.flatnonzero(ids >= 0)
    if not len(are_here):
        return {}
    ordered, order = sort_by(ids[are_here], height)
    starts = np.flatnonzero(starts_of_runs(ordered))
    if log_q is None and len(starts) == len(ordered):
        return {"negatives": ordered}
    log_weights = np.zeros(len(ordered)) if log_q is None else -log_q[are_here[order]].astype(np.float64)
    return {"negatives": ordered[starts], "negative_log_q": -np.logaddexp.reduceat(log_weights, starts).astype(real)}


def _of_part(by_row: dict[str, Array], part: Part) -> dict[str, Array]:
    """Each row's candidates that lie on this shard, moved to the front. The target keeps its column anyway."""
    candidates = by_row["candidates"]
    are_here = part.shard.holds(candidates) & ~by_row["left_out"]
    has_target, are_here[:, 0] = are_here[:, 0].copy(), True
    counts = np.count_nonzero(are_here, axis=1)
    is_taken, picks = np.arange(counts.max(initial=1)) < counts[:, None], np.flatnonzero(are_here)
    moved = {name: np.zeros(is_taken.shape, array.dtype) for name, array in by_row.items() if name != "left_out"}
    for name, array in moved.items():
        array[is_taken] = by_row[name].take(picks)
    is_taken[:, 0] = has_target
    return moved | {"candidates": part.shard.local_ids(moved["candidates"]) * is_taken, "left_out": ~is_taken}
