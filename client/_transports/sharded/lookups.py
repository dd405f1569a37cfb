"""embedding, embedding_bag and embedding_bags across shards.

Sums and means are pooled on the shards. For anything else, such as a maximum or a gradient that is returned, the
client fetches the distinct rows, and one shard runs the op on that small table.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lossd.client._bags import OP, table_name
from lossd.client._results import Results
from lossd.client._transports.base import Request, expand
from lossd.protos import lossd_pb2 as pb
from lossd.protos.tensors import Array, Slot

from .calls import Call
from .features import Features, Layout, features_of, single_rows
from .partial_bags import PartialBags, partial_bags

OPS = "embedding", "embedding_bag", OP


def split_inputs(call: Call) -> Sequence[str]:
    return [name for name in call.residents if name.startswith("weight") and call.specs[name].shape[1]]


def compute(call: Call) -> Results[Array]:
    features = features_of(call)
    if call.method == pb.METHOD_FORWARD and _is_pooled_on_shards(call, features.layout):
        return Results({"output": _pool(call, features, Slot.of("output", call.results["output"]).shape)})
    fetched = _Fetched(call, features)
    results: dict[str, Any] = dict(fetched.results(call.attributes))
    for name in results.keys() & fetched.rows.keys():
        if isinstance(gradient := results[name], np.ndarray):
            results[name] = expand(call.specs[name], fetched.rows[name], gradient)
        else:
            gradient.indices = fetched.rows[name][gradient.indices]
    return Results(results)


def backward(call: Call) -> Sequence[Request]:
    features = features_of(call)
    if _is_pooled_on_shards(call, features.layout) and not call.attributes.get("scale_grad_by_freq"):
        return _adding(call, features, call.arrays["grad_output"])
    fetched, looked_up, gradients = _Fetched(call, features), {}, []
    for name, gradient in fetched.results({**call.attributes, "sparse": None}).items():
        places = fetched.counted(name)  # since a sparse optimizer steps any row that it is given
        looked_up[name] = gradient.shape[1], fetched.rows[name][places]
        gradients.append(gradient[places])
    return _adding(call, single_rows(looked_up), np.concatenate(gradients, axis=None))


def _is_pooled_on_shards(call: Call, layout: Layout) -> bool:
    has_all = call.residents.keys() >= set(layout.tables) >= set(call.wanted if call.trains else ())
    return has_all and "max" not in layout.modes


def _pool(call: Call, features: Features, shape: tuple[int, ...]) -> Array:
    bags, empty = partial_bags(features, call.shards.count), call.shards.transports[0].empty
    busy = [index for index, part in enumerate(bags.parts) if part.flat_size] or [0]
    requests = [_request(call, features.layout, bags, n) if n in busy else None for n in range(call.shards.count)]
    outputs = [each.get("output") for each in call.compute(requests)]
    bags.pool(outputs, out := empty(shape, call.specs[features.layout.tables[0]].dtype), empty)
    return out


def _adding(call: Call, features: Features, upstream: Array) -> list[Request]:
    bags, dtype = partial_bags(features, call.shards.count), call.specs[features.layout.tables[0]].dtype
    upstreams = bags.upstreams(upstream, dtype, [each.empty_input for each in call.shards.transports])
    return [_request(call, features.layout, bags, index, each) for index, each in enumerate(upstreams)]


def _request(call: Call, layout: Layout, bags: PartialBags, index: int, upstream: Array | None = None) -> Request:
    numbers = {table: number for number, table in enumerate(dict.fromkeys(layout.tables))}
    part, own = bags.parts[index], call.parts[index]
    inputs: dict[str, Any] = {**part.inputs, **{table_name(number): own[table] for table, number in numbers.items()}}
    attributes = {
        "tables": None if len(numbers) == len(layout.tables) else tuple(map(numbers.get, layout.tables)),
        "mode": ",".join(layout.modes),
        "has_offsets": bags.has_offsets,
        "flat_size": part.flat_size,
    }
    if upstream is None:
        return call.for_shard(index, pb.METHOD_FORWARD, OP, inputs, attributes)
    inputs["grad_output"], wanted = upstream, [table_name(numbers[table]) for table in call.wanted]
    return call.for_shard(index, pb.METHOD_BACKWARD, OP, inputs, attributes, wanted, trains=True)


class _Fetched:
    """The distinct `rows` that a call names in each resident table, as small tables."""

    def __init__(self, call: Call, features: Features) -> None:
        self._call, self._features, layout = call, features, features.layout
        self._ids = call.arrays["input"].astype(np.int64, order="C")
        self._by_feature = features.by_feature(self._ids.reshape(-1)[: len(features.ids)])
        self._paddings = list(layout.paddings)
        self.rows: dict[str, Array] = {}
        for table in split_inputs(call):
            users = [number for number, each in enumerate(layout.tables) if each == table]
            paddings = np.array([layout.paddings[n] for n in users if layout.paddings[n] >= 0], np.int64)
            self.rows[table] = rows = np.unique(np.concatenate([paddings, *[self._by_feature[n] for n in users]]))
            for number in users:
                self._by_feature[number][...] = np.searchsorted(rows, self._by_feature[number])
                if self._paddings[number] >= 0:
                    self._paddings[number] = int(np.searchsorted(rows, self._paddings[number]))

    def results(self, attributes: Mapping[str, Any]) -> Results[Any]:
        """The call's own on those tables."""
        call, widths = self._call, {table: self._call.parts[0][table].shape[1] for table in self.rows}
        fetching = single_rows({table: (widths[table], rows) for table, rows in self.rows.items()})
        flat, tables = _pool(call, fetching, (fetching.layout.pooled_size,)), {}
        for table, rows in self.rows.items():
            size = len(rows) * widths[table]
            tables[table], flat = flat[:size].reshape(len(rows), widths[table]), flat[size:]
        padding = tuple(self._paddings) if call.op == OP else None if self._paddings[0] < 0 else self._paddings[0]
        return call.without_parameters({**tables, "input": self._ids}, {**attributes, "padding_idx": padding})

    def counted(self, table: str) -> Array:
        """The places among its `rows` of those that are in some bag, and not as its padding."""
        features, (_, counts) = self._features, self._features.owners()
        counted = features.by_feature(np.ones(len(features.ids), bool) if counts is None else counts)
        each = zip(features.layout.tables, self._by_feature, counted, strict=True)
        return np.unique(np.concatenate([features.ids[:0], *[ids[own] for name, ids, own in each if name == table]]))
