"""sampled_cross_entropy: a head's loss over each position's target and negatives, whose gradient is a lookup's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.tensors import Array, Spec
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared
from lossd.server.ops.core.attributes import Attributes, check_attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays
from lossd.server.ops.core.stages import by_rows, cut, row_cost, rows_at_once, sized
from lossd.server.ops.core.sums import DenseSum, RowSums
from lossd.server.ops.embedding.checks import SPARSE_INDICES, SPARSE_VALUES
from lossd.server.ops.embedding.declarations import EMBEDDING_BAG
from lossd.server.ops.embedding.lookups import Lookups
from lossd.server.ops.embedding.segments import sort_by, starts_of_runs
from lossd.server.scheduling.task import Stage, Stages

from .gradients import SecondPass, candidate_gradient
from .loss import HeadLoss
from .negatives import Negatives
from .tiles import Span, cuts
from .transform import normalized, through_norm
from .walk import Cuts, Spans

INDICES, VALUES = "grad_linear_weight.indices", "grad_linear_weight.values"
_WEIGHTED_SUMS = check_attributes(EMBEDDING_BAG.attributes, {"mode": "sum", "include_last_offset": True}, [])
_SLICES_AT_ONCE = 4  # of scattered rows, since a block of positions costs more Python than most slices


def candidate_rows(backend: Backend, rows: int, count: int, row_bytes: int) -> int:
    """How many positions with so many candidates make a block."""
    return rows_at_once(backend, rows, (count + 4) * row_cost(row_bytes) // _SLICES_AT_ONCE)


class _Bags(NamedTuple):
    """The head's gradient as that of weighted bags: row ids[k] gets weights[k] times its bag's row of `upstream`."""

    ids: Array
    bounds: Array
    weights: Array
    upstream: Array


class SampledLoss(HeadLoss):
    """With `is_sparse`, the head's gradient is wanted as INDICES and VALUES."""

    def __init__(
        self, backend: Backend, attributes: Attributes, inputs: Arrays, results: Mapping[str, Any], is_sparse: bool
    ) -> None:
        super().__init__(backend, attributes, inputs, results)
        self._table, self._is_sparse = inputs["linear_weight"], is_sparse
        by_row, shared = self._negatives = Negatives.of(inputs, self._rows, self._part)
        self._by_row |= by_row
        self._head = self._shared
        self._shared = self._head | {name: Shared(array) for name, array in shared.items()}
        self._classes = len(shared.get("negatives", ()))
        if isinstance(sums := results.get("grad_linear_weight"), RowSums):
            sums.expect(len(self._ids()))

    def stages(self) -> Stages:
        rows = _count_distinct(self._ids()) if self._is_sparse else 0
        parts = {INDICES: Spec([rows], "int64"), VALUES: Spec([rows, self._width], self._table.dtype)}
        yield sized(parts if self._is_sparse else {})  # even if none, or the lookups' own first stage would count
        yield from super().stages()

    def _panel(self) -> int:
        return super()._panel() if self._classes else self._by_row["candidates"].shape[1]

    def _cuts(self) -> Cuts:
        if self._classes:
            return Cuts.of_products(self._backend, len(self._rows), self._classes, self._width, self._saved, None)
        return self._candidate_cuts(len(self._rows))

    def _candidate_cuts(self, rows: int) -> Cuts:
        count, row_bytes = self._by_row["candidates"].shape[1], self._width * self._table.dtype.itemsize
        step = candidate_rows(self._backend, rows, count, row_bytes)
        return Cuts(list(cuts(range(rows), step)), Spans(self._backend, 0, 0), step * count * row_cost(row_bytes))

    def _terms(self, of_candidates: Array, of_shared: Array | None) -> Array:
        """One value for each term of the head's gradient. A row that is on another shard has none."""
        own = of_candidates[: self._rows.counted]
        own = own.reshape(-1) if self._part.is_whole else own[~self._by_row["left_out"][: len(own)]]
        return own if of_shared is None or not self._rows.counted else np.concatenate([own, of_shared])

    def _ids(self) -> Array:
        return self._terms(self._by_row["candidates"], self._negatives.shared.get("negatives"))

    def _second_pass(self, factors: Array) -> Stages:
        real, results = self._rows.real, self._results
        of_candidates = np.zeros((len(factors), self._by_row["candidates"].shape[1]), real)
        if len(self._table):
            yield self._candidate_gradient(factors, of_candidates)
        grads = {}
        if self._classes and results.keys() & {"grad_linear_weight", VALUES}:
            grads["grad_matrix"] = np.empty((self._classes, self._width), real)
        if self._classes and "grad_linear_bias" in results:
            grads["grad_bias"] = np.empty(self._classes, real)
        if grads:
            yield self._head_gradient(grads, {"factors": factors, "hits": self._by_row["hits"]})
        if "grad_linear_bias" in results:
            yield from self._bias_gradient(self._terms(of_candidates, grads.get("grad_bias")))
        if results.keys() & {"grad_linear_weight", VALUES}:
            yield from self._table_gradient(self._bags(of_candidates, grads.get("grad_matrix")))

    def _candidate_gradient(self, factors: Array, out: Array) -> Stage:
        plan, shared = self._candidate_cuts(len(out)), self._head

        def launch(index: int) -> Launch:
            rows = plan.blocks[index]
            reads = cut(self._negatives.by_row | {"factors": factors}, rows)
            reads["hidden"] = self._hidden[self._rows.places(rows)]
            span = Span(range(0)) if self._classes else self._span(rows, range(0))
            options = SecondPass(self._rows.objective, self._transform, span)
            return Launch(candidate_gradient, options, reads, {"out": out[rows]}, shared, rows.stop - rows.start)

        return Stage(len(plan.blocks), plan.slice_bytes, launch)

    def _bias_gradient(self, terms: Array) -> Stages:
        ordered, order = sort_by(self._ids(), len(self._table))
        starts, grad = np.flatnonzero(starts_of_runs(ordered)), self._results["grad_linear_bias"]
        ids, sums = ordered[starts], np.add.reduceat(terms[order], starts, dtype=np.float64)
        if isinstance(grad, DenseSum):
            reads, out = {"ids": ids, "sums": sums}, {"out": Shared(grad.open())}
            yield Stage(1, 64 * len(ids), lambda _: Launch(_add_at, None, reads, {}, out, len(ids), joins=False))
        else:
            grad[...] = 0
            grad[ids] = sums

    def _bags(self, of_candidates: Array, of_shared: Array | None) -> _Bags:
        """For the head's rows as factors: after their norms, that is."""
        rows, count = of_candidates.shape
        hidden = self._hidden[self._rows.places(slice(0, rows))].astype(self._rows.real, copy=False)
        upstream = normalized(np, hidden) if self._transform.cosine else hidden
        lengths = np.full(rows, count) if self._part.is_whole else count - self._by_row["left_out"][:rows].sum(axis=1)
        ones = None if of_shared is None else np.ones(len(of_shared), of_shared.dtype)
        if of_shared is not None and rows:
            upstream, lengths = np.concatenate([upstream, of_shared]), np.append(lengths, np.ones(len(of_shared), int))
        return _Bags(self._ids(), np.append(0, np.cumsum(lengths)), self._terms(of_candidates, ones), upstream)

    def _table_gradient(self, bags: _Bags) -> Stages:
        results, table = self._results, self._table
        if self._is_sparse:
            out = {SPARSE_INDICES: results[INDICES], SPARSE_VALUES: results[VALUES]}
        else:
            out = {"grad_weight": results["grad_linear_weight"]}
        if self._transform.cosine:  # which depends on each row, so their sums come first
            count = _count_distinct(bags.ids)
            ids, sums = np.empty(count, np.int64), np.empty((count, self._width), self._rows.real)
            yield from self._look_back(bags, {SPARSE_INDICES: ids, SPARSE_VALUES: sums})
            reads, shared = {"ids": ids, "sums": sums}, {"matrix": self._head["matrix"]}
            yield by_rows(self._backend, _through_norms, table.dtype, reads, {"out": sums}, shared, 4 * sums[:1].nbytes)
            bags = _Bags(ids, np.arange(count + 1), np.ones(count, sums.dtype), sums)
        yield from self._look_back(bags, out)

    def _look_back(self, bags: _Bags, results: Mapping[str, Any]) -> Stages:
        inputs = {"input": bags.ids, "offsets": bags.bounds, "per_sample_weights": bags.weights}
        lookups = Lookups(self._backend, _WEIGHTED_SUMS, inputs | {"weight": self._table, GRAD_OUTPUT: bags.upstream})
        return lookups.backward(bags.upstream, results.keys(), results)


def _count_distinct(ids: Array) -> int:
    return int(np.count_nonzero(starts_of_runs(np.sort(ids))))


def _add_at(backend: Backend, options: None, ids: DeviceArray, sums: DeviceArray, out: DeviceArray) -> None:
    out[ids] = out[ids] + sums.astype(out.dtype)


def _through_norms(
    backend: Backend, dtype: np.dtype[Any], matrix: DeviceArray, ids: DeviceArray, sums: DeviceArray, out: DeviceArray
) -> None:
    out[...] = through_norm(backend.xp, sums, matrix.take(ids, axis=0).astype(sums.dtype, copy=False), dtype)
