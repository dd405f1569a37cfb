"""Makes one gradient of those that the ranks have summed, in the order of the ranks and not of their arrival."""

import functools
from collections.abc import Sequence

import numpy as np

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.stages import grouped, in_parts
from lossd.server.ops.core.sums import RowSums
from lossd.server.parameters.gradient import Gradient, Growth
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.store import Store


async def merge(store: Store, parameters: Sequence[Parameter]) -> None:
    """Afterwards each gradient is its dense array alone, or one rank's sums. Raises if one is not whole."""
    backend, scattered, targets = store.storage.backend, list[tuple[Parameter, Gradient]](), dict[RowSums, Gradient]()
    for parameter in parameters:
        parameter.check_whole()
        if (gradient := parameter.gradient) and len(gradient.by_rank) + gradient.is_dense > 1:
            if len(parts := gradient.with_rows()) + gradient.is_dense < 2:
                continue
            scattered.append((parameter, gradient))
            if not gradient.is_dense:
                parts[0].expected, targets[parts[0]] = sum(each.count for each in parts[1:]), gradient
    if not scattered:
        return
    if growth := Growth(targets):
        try:
            growth.charge(store.budget)
            await store.storage.run(growth.stage(backend))
        finally:
            growth.settle()
    for parameter, _ in scattered:
        parameter.round.is_void = True  # until all are merged
    gradients = [gradient for _, gradient in scattered]
    costs = [sum(each.values[: each.count].nbytes for each in gradient.with_rows()) for gradient in gradients]
    await store.storage.run(in_parts(functools.partial(_merge, backend), *grouped(backend, gradients, costs)))
    for parameter, _ in scattered:
        parameter.round.is_void = False


def _merge(backend: Backend, gradients: Sequence[Gradient]) -> None:
    for gradient in gradients:
        parts = gradient.with_rows()
        for sums in parts if gradient.is_dense else parts[1:]:
            rows = sums.rows[: sums.count]
            if gradient.is_dense:
                _add(backend, sums.values, rows, gradient.dense)
            else:
                _add(backend, sums.values, parts[0].assign(backend, rows), parts[0].values)
            sums.count, sums.is_indexed = 0, False


def _add(backend: Backend, source: DeviceArray, places: np.ndarray, out: DeviceArray) -> None:
    xp, count = backend.xp, len(places)
    if out.size:
        terms = {"rows": xp.arange(count), "lengths": xp.full(count, 1, np.int64)}
        backend.gather_reduce(source=source, places=xp.asarray(places), out=out, **terms)
