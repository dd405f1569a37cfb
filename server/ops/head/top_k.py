"""The stages of linear_top_k. No tile is sorted: a logit is only compared with its row's k-th best so far."""

from typing import Any, NamedTuple

import numpy as np

from lossd.protos.indices import check_below, check_offsets
from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import Arrays
from lossd.server.scheduling.task import Stages

from .parts import Part
from .tiles import FEW_ROWS, DeviceArrays, Head, Span, aligned
from .transform import LogitTransform
from .walk import Cuts, Walk, head_of

_SORT_BYTES = 256  # the measure of sorting an element


def shortlist_length(k: int) -> int:
    return aligned(2 * k)


class _Shortlists:
    """Each row's candidates for its k best, as `Backend.keep_largest` has them."""

    def __init__(self, backend: Backend, like: DeviceArray) -> None:
        xp, (rows, k), real = backend.xp, like.shape, like.dtype
        self._backend, self._k, shape = backend, k, (rows, shortlist_length(k))
        self._arrays = {"scores": xp.empty(shape, real), "classes": xp.empty(shape, np.int64)}
        self._arrays |= {"counts": xp.zeros(rows, np.int64), "floors": xp.full(rows, np.nan, real)}

    def add(self, first: int, logits: DeviceArray, **arguments: Any) -> None:
        self._backend.keep_largest(first, self._k, logits=logits, **self._arrays, **arguments)

    def write(self, state: DeviceArrays) -> None:
        self.add(0, self._backend.xp.empty((len(state["scores"]), 0), state["scores"].dtype), is_last=True)
        for name, array in state.items():
            array[...] = self._arrays[name][:, : self._k]


class _Selection(NamedTuple):
    """A `Fold` into each row's k best `scores` and `classes`, which stay in the order of the classes until the end."""

    transform: LogitTransform
    k: int
    real: np.dtype[Any]

    def new_state(self, xp: Any, rows: int) -> DeviceArrays:
        return {"scores": xp.empty((rows, self.k), self.real), "classes": xp.empty((rows, self.k), np.int64)}

    def fold(self, backend: Backend, span: Span, state: DeviceArrays, arrays: DeviceArrays) -> None:
        lists, exclusions = _Shortlists(backend, state["scores"]), {}
        if "excluded" in arrays:
            exclusions = {"excluded": arrays["excluded"], "ends": backend.xp.cumsum(arrays["lengths"])}
        for tile in Head(backend, self.transform, arrays).tiles(span):
            lists.add(tile.classes.start, tile.logits, **exclusions)
        lists.write(state)

    def merge(self, backend: Backend, state: DeviceArrays, later: DeviceArrays) -> None:
        lists = _Shortlists(backend, state["scores"])
        for each in state, later:
            lists.add(0, each["scores"], ids=each["classes"])
        lists.write(state)

    def finish(self, backend: Backend, state: DeviceArrays, arrays: DeviceArrays) -> None:
        xp, scores = backend.xp, state["scores"]
        order = xp.argsort(xp.where(xp.isnan(scores), -np.inf, -scores), axis=1, kind="stable")
        for name, array in state.items():
            arrays[name][...] = xp.take_along_axis(array, order, axis=1)


class TopK(Walk):
    def __init__(self, backend: Backend, attributes: Attributes, inputs: Arrays, results: Arrays) -> None:
        self._backend, self._shared, self._matrix = backend, head_of(inputs), inputs["linear_weight"]
        self._hidden, k = inputs["input"].reshape(-1, self._matrix.shape[1]), attributes["k"]
        self._results = {"scores": results["output"].reshape(-1, k), "classes": results["indices"].reshape(-1, k)}
        self._selection = _Selection(LogitTransform.of(attributes), k, results["output"].dtype)
        self._part = Part.of(attributes, len(self._matrix))
        self._exclusions = _exclusions(inputs, len(self._hidden), self._part) if "exclude" in inputs else None

    def stages(self) -> Stages:
        # Each span finds its k best anew, so a call that gains little by sharing its products takes fewer spans.
        rows, (classes, width) = len(self._hidden), self._matrix.shape
        head = self._matrix if rows < FEW_ROWS else None
        plan = Cuts.of_products(self._backend, rows, classes, width, None, head, products=1)
        yield from self._walk(self._selection, plan, _SORT_BYTES * self._selection.k)
        if not self._part.is_whole:
            classes = self._results["classes"]
            classes[...] = np.where(classes < 0, -1, self._part.shard.whole_ids(classes))

    def _reads(self, rows: slice, classes: range) -> dict[str, Array]:
        reads = {"hidden": self._hidden[rows]}
        if self._exclusions and classes:
            excluded, bounds = self._exclusions
            reads["excluded"] = excluded[bounds[rows.start] : bounds[rows.stop]]
            reads["lengths"] = np.diff(bounds[rows.start : rows.stop + 1])
        return reads

    def _writes(self, rows: slice) -> dict[str, Array]:
        return {name: array[rows] for name, array in self._results.items()}


def _exclusions(inputs: Arrays, positions: int, part: Part) -> tuple[Array, Array]:
    """Check them. Returns each position's in rising order, and where those start and the last ones end."""
    exclude, classes = inputs["exclude"], part.classes
    check_below("exclude", exclude, classes, f"linear_weight has {classes} classes")
    if "exclude_offsets" in inputs:
        check_offsets(offsets := inputs["exclude_offsets"].reshape(-1), len(exclude), "exclude_offsets", "exclude")
        bounds = np.append(offsets.astype(np.int64), len(exclude) if positions else 0)
    else:
        bounds = np.arange(positions + 1) * exclude.shape[-1]
    starts = np.repeat(np.arange(positions) * (part.rows + 1), np.diff(bounds))
    return np.sort(starts + part.local(exclude.reshape(-1)[: len(starts)].astype(np.int64))) - starts, bounds
