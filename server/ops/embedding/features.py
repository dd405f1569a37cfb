"""The work of embedding_bags. Features that the fused loops cannot take go one by one, as embedding_bag's call does."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.bags import Spans, check_sizes
from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, Feature
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays, gradient_of, numbered
from lossd.server.ops.core.stages import grouped, in_one_piece
from lossd.server.ops.core.sums import RowSums
from lossd.server.scheduling.task import Stages

from . import fused
from .lookups import Lookups

GRAD_OF_WEIGHTS = gradient_of("per_sample_weights")

_NO_OFFSETS = np.empty(0, np.int64)
_PLAIN = {"max_norm": None, "scale_grad_by_freq": False, "include_last_offset": False}


class Options(NamedTuple):
    """What a call's header says of one feature."""

    table: int
    height: int
    width: int
    mode: str
    padding: int  # or −1
    has_offsets: bool


class Layout:
    """All that follows from a call's `sizes`. Making one checks those."""

    def __init__(self, program: "Features", sizes: bytes) -> None:
        options, backend, batch_size = program.options, program.backend, program.batch_size
        bags, ids = np.frombuffer(sizes, np.int64).reshape(-1, 2).T.tolist()
        features, costs, start = [], [], 0
        check_sizes(bags, ids, program.has_offsets, batch_size)
        self.spans = spans = Spans(bags, ids, program.has_offsets, program.heights)
        for number, (_, _, width, mode, padding, has_offsets) in enumerate(options):
            first_offset, stride = spans.first_offsets[number] if has_offsets else -1, program.stride or width
            first_id, is_mean = spans.first_ids[number], mode == "mean"
            features.append((first_id, ids[number], first_offset, bags[number], start, stride, is_mean, padding))
            costs.append(max(ids[number], bags[number]) * fused.cost_of_id(width, program.dtype))
            start += width if batch_size is not None else width * bags[number]
        self.matrix, self.costs, self.end = np.array(features, np.int64), costs, start
        self._program, self._backend = program, backend

    def feature(self, number: int) -> Feature:
        return Feature(*self.matrix[number].tolist())

    @functools.cached_property
    def pooling(self) -> tuple[list[list[fused.Piece]], int]:
        """The fused features' bags in slices of about equal work."""
        options, bags = self._program.options, self.spans.bags
        whole = [(fused.Piece(n, options[n].table, 0, bags[n]), self.costs[n]) for n in self._program.fused]
        return fused.in_slices(self._backend, whole)


class Features:
    """The program of calls with one header."""

    def __init__(
        self,
        backend: Backend,
        options: Sequence[Options],
        dtype: np.dtype[Any],
        batch_size: int | None,
        wanted: Collection[str],
    ) -> None:
        self.backend, self.options, self.dtype, self.batch_size = backend, options, dtype, batch_size
        self.stride = 0 if batch_size is None else sum(each.width for each in options)
        self.has_offsets, self.heights = [each.has_offsets for each in options], [each.height for each in options]
        self._wanted, self._loops = wanted, fused.loops_for(backend, dtype)
        self._tables = [numbered("weight", table) for table in range(1 + max(each.table for each in options))]
        self._gradients = [gradient_of(self._tables[each.table]) for each in options]  # of each feature's table
        self.fused = [
            number
            for number, each in enumerate(options)
            if self._loops and each.mode != "max" and not {self._gradients[number], GRAD_OF_WEIGHTS} & set(wanted)
        ]
        self.others = sorted(set(range(len(options))).difference(self.fused))
        self._last: tuple[bytes, Layout] | None = None

    def stages(self, arrays: Arrays, results: Mapping[str, Any]) -> Stages:
        is_backward = GRAD_OUTPUT in arrays
        pooled = (arrays[GRAD_OUTPUT] if is_backward else results["output"]).reshape(-1)
        layout = self._layout(arrays, len(pooled))
        ids = arrays["input"].astype(np.int64, copy=False)
        offsets = arrays.get("offsets", _NO_OFFSETS).astype(np.int64, copy=False)
        if not layout.spans.admit(ids, offsets):
            layout.spans.explain(arrays["input"], arrays.get("offsets", offsets))
        weights = arrays.get("per_sample_weights", _NO_OFFSETS).astype(self.dtype, copy=False)
        bags = fused.Bags(layout.matrix, ids, offsets, weights, pooled)
        return (self._backward if is_backward else self._forward)(layout, bags, arrays, results)

    def _layout(self, arrays: Arrays, pooled: int) -> Layout:
        sizes, last = arrays["sizes"].astype(np.int64, copy=False).tobytes(), self._last
        if last and last[0] == sizes:
            return last[1]
        layout = Layout(self, sizes)
        flat_size = pooled if self.batch_size is None else None
        layout.spans.check_lengths(len(arrays["input"]), len(arrays.get("offsets", ())), flat_size, layout.end)
        self._last = sizes, layout
        return layout

    def _forward(self, layout: Layout, bags: fused.Bags, arrays: Arrays, results: Mapping[str, Any]) -> Stages:
        if self.batch_size is None:
            bags.pooled[layout.end :] = 0
        if self._loops:
            tables = list(map(arrays.__getitem__, self._tables))
            yield fused.pooling(self._loops, bags, tables, *layout.pooling)
        for number in self.others:
            out = self._rows_of(number, layout, bags.pooled)
            rows = out if out.flags.c_contiguous else np.empty_like(out, order="C")
            yield from self._lookups(number, layout, arrays).forward({"output": rows})
            if rows is not out:
                out[...] = rows

    def _backward(self, layout: Layout, bags: fused.Bags, arrays: Arrays, results: Mapping[str, Any]) -> Stages:
        users: dict[RowSums, list[int]] = {}
        costs: dict[RowSums, int] = {}
        for number in self.fused:
            if sums := results.get(self._gradients[number]):
                sums.expect(layout.spans.ids[number])
                users.setdefault(sums, []).append(number)
                costs[sums] = costs.get(sums, 0) + layout.costs[number]
        for number in self.others:
            if isinstance(sums := results.get(self._gradients[number]), RowSums):
                sums.expect(layout.spans.ids[number])
        if bags.pooled.dtype != self.dtype and (users or bags.pooled.dtype.kind in "iub"):
            convert = functools.partial(bags.pooled.astype, self.dtype)
            bags = bags._replace(pooled=(yield from in_one_piece(convert, bags.pooled.nbytes)))
        if self._loops and users:
            yield fused.adding(self._loops, bags, *grouped(self.backend, list(users.items()), list(costs.values())))
        if self.others or self._wanted:
            yield from self._backward_of_others(layout, bags.pooled, arrays, results)

    def _backward_of_others(self, layout: Layout, pooled: Array, arrays: Arrays, results: Mapping[str, Any]) -> Stages:
        returned = [results[name] for name in self._wanted]
        yield from in_one_piece(lambda: [each.fill(0) for each in returned], sum(each.nbytes for each in returned))
        for number in self.others:
            own, total = {}, results.get(self._gradients[number])
            if total is not None:
                own["grad_weight"] = total if isinstance(total, RowSums) else np.empty_like(total)
            if GRAD_OF_WEIGHTS in self._wanted and self.options[number].mode == "sum":
                own[GRAD_OF_WEIGHTS] = results[GRAD_OF_WEIGHTS][layout.spans.ids_of(number)]
            if own:
                upstream = np.ascontiguousarray(self._rows_of(number, layout, pooled))
                yield from self._lookups(number, layout, arrays).backward(upstream, own, own)
            if isinstance(total, np.ndarray):
                total += own["grad_weight"]

    def _inputs_of(self, number: int, layout: Layout, arrays: Arrays) -> dict[str, Array]:
        """Those of an embedding_bag."""
        options, spans = self.options[number], layout.spans
        inputs = {"input": spans.ids_in(number, arrays["input"])}
        if options.has_offsets:
            inputs["offsets"] = arrays.get("offsets", _NO_OFFSETS)[spans.offsets_of(number)]
        if "per_sample_weights" in arrays and options.mode == "sum":
            inputs["per_sample_weights"] = arrays["per_sample_weights"][spans.ids_of(number)]
        return inputs | {"weight": arrays[self._tables[options.table]]}

    def _lookups(self, number: int, layout: Layout, arrays: Arrays) -> Lookups:
        options = self.options[number]
        attributes = {**_PLAIN, "mode": options.mode, "padding_idx": None if options.padding < 0 else options.padding}
        return Lookups(self.backend, attributes, self._inputs_of(number, layout, arrays))

    def _rows_of(self, number: int, layout: Layout, pooled: Array) -> Array:
        """A feature's (bags, width) view of the pooled elements."""
        feature, width = layout.feature(number), self.options[number].width
        if self.batch_size is None:
            return pooled[feature.start : feature.start + feature.bags * width].reshape(feature.bags, width)
        return pooled.reshape(feature.bags, feature.stride)[:, feature.start : feature.start + width]
