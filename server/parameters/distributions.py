"""Elements that the server draws, each of which depends on the seed and its position alone."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.shards import Shard
from lossd.protos.tensors import Array
from lossd.server.kernels import DeviceArray, Launch, arithmetic_type
from lossd.server.ops.core.stages import in_waves
from lossd.server.scheduling.task import Stage

from .storage import assignment
from .store import Store

_DRAWN_AT_ONCE = 2**18  # from one generator. To change it would change what a seed gives.


def checked_distribution(given: messages.Distribution, name: str) -> dict[str, Any]:
    """As a checkpoint holds it, for the parameter with this name."""
    if given.kind.lower() not in ("normal", "uniform"):
        raise InvalidArgument(f"the distribution is {quoted(given.kind)}, but must be 'normal' or 'uniform'.")
    if given.spread and not (math.isfinite(given.center) and 0 < given.spread < math.inf):
        raise InvalidArgument(
            f"the distribution has center {given.center} and spread {given.spread}, but needs finite ones, "
            "and a spread of 0 or more."
        )
    of_name = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    seed = given.seed if given.HasField("seed") else of_name
    return {"kind": given.kind.lower(), "center": given.center, "spread": given.spread, "seed": seed}


async def draw(store: Store, array: DeviceArray, distribution: Mapping[str, Any], first: int = 0) -> None:
    """Set this shard's rows from `first` on. It runs in waves, so that it ends with its caller."""
    if array.size:
        stage = _drawing(array, store.shard, first, **distribution)
        for wave in in_waves(store.storage.backend, stage, lambda *_: None):
            await store.storage.run(wave)


def _drawing(array: DeviceArray, shard: Shard, first: int, kind: str, center: float, spread: float, seed: int) -> Stage:
    """Drawn on the host, so that every device gets the same elements. A shard draws the others' too, and drops them."""
    width, real = math.prod(array.shape[1:]), arithmetic_type(array.dtype)
    begin, end = shard.whole_ids(first) * width, (shard.whole_ids(array.size // width - 1) + 1) * width
    starts = range(begin - begin % _DRAWN_AT_ONCE, end, _DRAWN_AT_ONCE)

    def launch(index: int) -> Launch:
        start = starts[index]
        size, skipped = min(_DRAWN_AT_ONCE, end - start), max(0, begin - start)
        rng = np.random.default_rng([seed, start // _DRAWN_AT_ONCE])
        if not spread:
            return assignment(array, *_held(shard, width, start + skipped, np.full(size - skipped, center, real)))
        units = rng.standard_normal(size, real) if kind == "normal" else 2 * rng.random(size, real) - 1
        place, units = _held(shard, width, start + skipped, units[skipped:])
        return assignment(array, place, center + spread * units)

    return Stage(len(starts), 32 * min(_DRAWN_AT_ONCE, end), launch)


def _held(shard: Shard, width: int, start: int, elements: Array) -> tuple[int, Array]:
    """Of a parameter's elements from `start` on, the shard's own and where they begin among its elements."""
    if shard.count == 1:
        return start, elements
    row, column = divmod(start, width)
    rows = np.arange(row, (start + len(elements) - 1) // width + 2)
    is_held, edges = shard.holds(rows[:-1]), np.clip(rows * width - start, 0, len(elements))
    return shard.rows(row) * width + (column if is_held[0] else 0), elements[np.repeat(is_held, np.diff(edges))]
