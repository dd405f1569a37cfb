"""Elements that the server draws, each of which depends on the seed and its position alone."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, quoted
from lossd.server.kernels import DeviceArray, Launch, arithmetic_type
from lossd.server.ops.core.stages import in_waves
from lossd.server.scheduling.task import Stage

from .storage import Storage, assignment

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


async def draw(storage: Storage, array: DeviceArray, distribution: Mapping[str, Any], first: int = 0) -> None:
    """Set the elements from `first` on. It runs in waves, so that it ends with its caller."""
    for wave in in_waves(storage.backend, _drawing(array, first, **distribution), lambda *_: None):
        await storage.run(wave)


def _drawing(array: DeviceArray, first: int, kind: str, center: float, spread: float, seed: int) -> Stage:
    """Drawn on the host, so that every device gets the same elements."""
    starts, real = range(first - first % _DRAWN_AT_ONCE, array.size, _DRAWN_AT_ONCE), arithmetic_type(array.dtype)

    def launch(index: int) -> Launch:
        start = starts[index]
        size, kept = min(_DRAWN_AT_ONCE, array.size - start), max(0, first - start)
        if not spread:
            return assignment(array, start + kept, np.full(size - kept, center, real))
        rng = np.random.default_rng([seed, start // _DRAWN_AT_ONCE])
        units = rng.standard_normal(size, real) if kind == "normal" else 2 * rng.random(size, real) - 1
        return assignment(array, start + kept, center + spread * units[kept:])

    return Stage(len(starts), 32 * min(_DRAWN_AT_ONCE, array.size), launch)
