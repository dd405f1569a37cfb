"""linear_cross_entropy, sampled_cross_entropy and linear_top_k across shards.

Each shard gets the whole call with its own part of the head. For a loss it gives each position's softmax state over
its classes, and one shard then merges those as it would its threads'. So the client knows nothing of the loss: it only
weighs the shards' terms of the gradient by the shares that the merge gives.
"""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from lossd.client._headers import call_request
from lossd.client._results import Results
from lossd.client._transports.base import Request
from lossd.protos import lossd_pb2 as pb
from lossd.protos.tensors import Array, Slot

from .calls import Call

_TOP_K = "linear_top_k"
OPS = "linear_cross_entropy", "sampled_cross_entropy", _TOP_K

_HEAD = "linear_weight", "linear_bias"
_OF_SHARDS = {"shard", "states", "state", "softmax_rows", "target_rows", "shares"}
_OF_STATE = {"lse", "argmax", "entropy", "normalizer"}  # outputs that change what a shard computes or saves
_WEIGHTS = "target", "weight", "sample_weight"  # all that a merge reads beside the states


def split_inputs(call: Call) -> Sequence[str]:
    is_plain = _OF_SHARDS.isdisjoint([*call.attributes, *call.specs, *call.wanted])
    return _HEAD if "linear_weight" in call.residents and is_plain else ()


def compute(call: Call) -> Results[Array]:
    if call.op == _TOP_K:
        return _best_of(call.compute(_requests(call, pb.METHOD_FORWARD, call.arrays, ())))
    outputs, gradients = _wanted(call)
    found: dict[str, Any] = {}
    inputs = dict(call.arrays)
    if outputs or (gradients and "normalizer" not in inputs):
        comes_along = "input" in gradients and "normalizer" not in inputs
        later = gradients.keys() - {"input"} if comes_along else gradients.keys()
        parts, merged = _first_pass(call, [*outputs, *["normalizer"] * bool(later)], has_rows=comes_along)
        found = {alias: merged[name] for name, alias in outputs.items()}
        if comes_along:
            found[gradients.pop("input")] = _hidden_gradient(call, parts, merged.shares)
        if later:
            inputs = {"normalizer": merged.normalizer, "grad_output": np.ones(merged.output.shape), **inputs}
    if gradients:
        parts = call.compute(_requests(call, pb.METHOD_BACKWARD, inputs, list(gradients)))
        found |= {alias: _joined(call, name, [each[name] for each in parts]) for name, alias in gradients.items()}
    return Results(found)


def backward(call: Call) -> Sequence[Request]:
    inputs = dict(call.arrays)
    if "normalizer" not in inputs:
        inputs["normalizer"] = _first_pass(call, ["normalizer"], has_rows=False)[1].normalizer
    return _requests(call, pb.METHOD_BACKWARD, inputs, call.wanted, trains=True)


def _wanted(call: Call) -> tuple[dict[str, str], dict[str, str]]:
    """The op's outputs, and the inputs that get a gradient, each with the caller's name for that result."""
    names = dict.fromkeys(name.partition(".")[0] for name in call.results)
    if call.method == pb.METHOD_BACKWARD:
        return {}, {name: name for name in names}
    own = {{"loss": "output", "grad": "grad_input"}.get(name, name): name for name in names}
    gradients = {name.removeprefix("grad_"): own.pop(name) for name in list(own) if name.startswith("grad_")}
    return own, gradients


def _attributes(call: Call, index: int) -> dict[str, Any]:
    return {**call.attributes, "shard": (index, call.shards.count, call.specs["linear_weight"].shape[0])}


def _requests(
    call: Call, method: pb.Method, inputs: Mapping[str, Array], wanted: Sequence[str], *, trains: bool = False
) -> list[Request]:
    requests = []
    for index, shard in enumerate(call.shards.all):
        head = {name: shard.part(inputs[name]) if name in inputs else call.parts[index].get(name) for name in _HEAD}
        own = {**inputs, **{name: part for name, part in head.items() if part is not None}}
        requests.append(call.for_shard(index, method, call.op, own, _attributes(call, index), wanted, trains=trains))
    return requests


def _first_pass(call: Call, outputs: Collection[str], *, has_rows: bool) -> tuple[list[Results[Array]], Results[Array]]:
    """Each shard's results, and the outputs of the whole head."""
    inputs = {name: array for name, array in call.arrays.items() if name not in ("normalizer", "grad_output")}
    further = sorted(_OF_STATE.intersection(outputs))
    wanted = ["state", *further, *["softmax_rows", "target_rows"] * has_rows]
    parts = call.compute(_requests(call, pb.METHOD_FORWARD, inputs, wanted))

    hidden = inputs["input"]
    stand_ins = {"input": np.zeros((*hidden.shape[:-1], 1), hidden.dtype), "linear_weight": np.zeros((0, 1))}
    stand_ins |= {"negatives": np.zeros(0, np.int64)} if "negatives" in inputs else {}
    inputs = {name: inputs[name] for name in _WEIGHTS if name in inputs} | stand_ins
    inputs["states"] = np.stack([each.state for each in parts])
    request = call_request(pb.METHOD_FORWARD, call.op, inputs, _attributes(call, 0), ("shares", *further))
    return parts, call.shards.on_any(lambda to, left: to.compute(request, left), call.deadline.left())


@np.errstate(all="ignore")  # NaN and inf are results
def _hidden_gradient(call: Call, parts: Sequence[Results[Array]], shares: Array) -> Array:
    if (upstream := call.arrays.get("grad_output")) is not None:
        factors = upstream.astype(np.float64).reshape(() if upstream.size == 1 else (*upstream.shape, 1))
        shares = np.where(shares == 0, 0, shares * factors)  # an ignored position's gradient stays 0
    shares = shares.astype(parts[0].target_rows.dtype)
    grad = sum((each.target_rows for each in parts[1:]), parts[0].target_rows) * -shares[..., -1:]
    for index, each in enumerate(parts):
        grad += shares[..., index, None] * each.softmax_rows
    return _in_its_type(call, "input", grad)


def _in_its_type(call: Call, name: str, grad: Array) -> Array:
    """As on one server, a cosine's gradient for a row of zeros stays within float16."""
    dtype = call.specs[name].dtype
    if name == "input" and dtype == np.float16 and call.attributes.get("cosine"):
        largest = float(np.finfo(dtype).max)
        grad = np.where(call.arrays[name].any(axis=-1, keepdims=True), grad, grad.clip(-largest, largest))
    return grad.astype(dtype, copy=False)


@np.errstate(all="ignore")
def _joined(call: Call, name: str, parts: Sequence[Any]) -> Any:
    """An input's gradient from the shards' rows of it, or else from their terms."""
    if name not in _HEAD:
        return _in_its_type(call, name, np.sum(parts, axis=0, dtype=np.float64))
    if isinstance(parts[0], SimpleNamespace):
        indices = np.concatenate(
            [shard.whole_ids(each.indices) for shard, each in zip(call.shards.all, parts, strict=True)]
        )
        order = np.argsort(indices, kind="stable")
        return SimpleNamespace(indices=indices[order], values=np.concatenate([each.values for each in parts])[order])
    whole = Slot.of(name, call.specs[name])
    grad = np.empty(whole.shape, whole.dtype)
    for shard, each in zip(call.shards.all, parts, strict=True):
        shard.part(grad)[...] = each
    return grad


def _best_of(parts: Sequence[Results[Array]]) -> Results[Array]:
    """The shards' lists are in order, so a stable sort only merges them. Ties then go by class, and −1 comes last."""
    shape, k = parts[0].output.shape, parts[0].output.shape[-1]
    scores, classes = (np.hstack([each[name].reshape(-1, k) for each in parts]) for name in ("output", "indices"))
    keys = np.where(np.isnan(scores), -np.inf, -scores)
    order = np.argsort(keys, kind="stable")
    first = np.take_along_axis(keys, order[:, : k + 1], axis=1)
    tied = np.flatnonzero((first[:, 1:] == first[:, :-1]).any(axis=1))
    order[tied] = np.lexsort([classes[tied].view(np.uint64), keys[tied]])
    best = {"output": scores, "indices": classes}
    return Results({name: np.take_along_axis(each, order[:, :k], 1).reshape(shape) for name, each in best.items()})
