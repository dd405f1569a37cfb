"""What happens to parameters once all ranks have come: measuring their gradients, and ending their round."""

import asyncio
import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.parameters.locks import RWLock
from lossd.server.parameters.parameter import Gradient, Name, Parameter
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.revisions import NO_STATE
from lossd.server.parameters.storage import Storage, set_to, sweep
from lossd.server.parameters.store import Store, lock_current

from .optimizers import Rule, Scaling
from .updates import ParameterUpdate, apply


def _squared_norm(backend: Backend, options: None, **arrays: Any) -> None:
    backend.squared_norm(**arrays)


def _largest_magnitude(
    backend: Backend, options: None, source: DeviceArray, out: DeviceArray, rows: DeviceArray | None = None
) -> None:
    out[...] = abs(source if rows is None else source[rows]).max()


def _scale(backend: Backend, scaling: Scaling, array: DeviceArray, rows: DeviceArray | None = None) -> None:
    (factor, low, high), part, where = scaling, ... if rows is None else rows, backend.xp.where
    array[part] *= factor
    if (low, high) != (-math.inf, math.inf):
        scaled = array[part]
        array[part] = where(scaled < low, low, where(scaled > high, high, scaled))


def _with_gradient(parameter: Parameter) -> Gradient | None:
    return parameter.gradient if parameter.has_gradient else None


async def measure(store: Store, parameters: Sequence[Parameter], *, maximum: bool) -> list[float]:
    """The squared norm of each gradient's mean over the ranks, or its largest magnitude."""
    sizes, kernel = [], _largest_magnitude if maximum else _squared_norm
    for parameter in parameters:
        parameter.check_whole()
        parts: list[Array] = []
        if gradient := _with_gradient(parameter):
            rows = await asyncio.to_thread(gradient.rows)
            await store.storage.run(sweep(store.storage.backend, kernel, None, {"source": gradient.array}, rows, parts))
        if maximum:
            sizes.append(float(np.max(parts, initial=0)) / parameter.divisor)
        else:
            sizes.append(sum(part.item() for part in parts) / parameter.divisor**2)
    for parameter in parameters:
        parameter.round.is_synced = True
    return sizes


async def scale(store: Store, parameters: Sequence[Parameter], scalings: Sequence[Scaling]) -> None:
    """Multiply and clamp their gradients, which may then be added to and measured again."""
    for parameter in parameters:
        parameter.check_whole()
    for parameter in parameters:
        parameter.round.is_void = True  # until all are scaled
    for parameter, (factor, low, high) in zip(parameters, scalings, strict=True):
        of_sum = Scaling(factor, low * parameter.divisor, high * parameter.divisor)
        if of_sum != Scaling(1) and (gradient := _with_gradient(parameter)):
            arrays = {"array": gradient.array}
            await store.storage.run(sweep(store.storage.backend, _scale, of_sum, arrays, gradient.rows()))
    for parameter in parameters:
        parameter.round.is_void = parameter.round.is_synced = False
        parameter.round.scalings += 1


async def end_round(storage: Storage, parameters: Sequence[Parameter]) -> None:
    """Drops whatever gradient they have."""
    for parameter in parameters:
        if gradient := _with_gradient(parameter):
            parameter.round.is_void = True  # until the gradient is zero
            await storage.run(sweep(storage.backend, set_to, 0, {"array": gradient.array}, gradient.rows()))
            parameter.gradient = Gradient(gradient.array)
    for parameter in parameters:
        parameter.start_next_round()


async def reserve_state(store: Store, names: Sequence[Name], rules: Sequence[Rule]) -> None:
    """Set memory aside for the state that these rules will need, in place of any that was set aside before."""
    with contextlib.ExitStack() as locks:
        parameters = await lock_current(lambda: list(map(store.find, names)), locks, exclusive=True)
        states = {}
        for parameter, rule in zip(parameters, rules, strict=True):
            parameter.check_trainable()
            states[parameter] = max(list(parameter.state), rule.state_names(), key=len)
        with _memory_for(store, states):
            for parameter, rule in zip(parameters, rules, strict=True):
                parameter.initial_state = rule.step(1, 1).initial


@contextlib.contextmanager
def _memory_for(store: Store, states: Mapping[Parameter, Collection[str]]) -> Iterator[None]:
    """Sets aside what the parameters lack to hold such state. Unless the block fails, each then has just that."""
    with Reservation(store.budget) as memory:
        needs = {parameter: parameter.needed_bytes(state) for parameter, state in states.items()}
        lacking = sum(max(0, nbytes - parameter.memory.nbytes) for parameter, nbytes in needs.items())
        memory.grow_to(lacking, "the optimizer's state")
        yield
        for parameter, nbytes in needs.items():
            if not parameter.is_gone:
                parameter.memory.shrink_to(nbytes)
                parameter.memory.take(memory, nbytes - parameter.memory.nbytes)


def step_locks(parameters: Sequence[Parameter], rules: Sequence[Rule]) -> list[RWLock]:
    """Beside those of the gradients. A step that changes every row waits for gets and saves."""
    dense = [each.snapshot_lock for each, rule in zip(parameters, rules, strict=True) if _changes_every_row(each, rule)]
    return [*dense, *[each.value_lock for each in parameters]]


def _changes_every_row(parameter: Parameter, rule: Rule) -> bool:
    if not parameter.gradient or not (parameter.has_gradient or rule.zero_if_missing):
        return rule.restart
    return rule.restart or not rule.step(1, 1).is_local or parameter.gradient.is_dense


async def step(store: Store, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> None:
    """All that can be refused is refused, and all memory is found, before any parameter changes."""
    for parameter in parameters:
        parameter.check_whole()
    ruled = dict(zip(parameters, rules, strict=True))
    updates = [
        ParameterUpdate(each, each.gradient, rule)
        for each, rule in ruled.items()
        if each.gradient and (each.has_gradient or rule.zero_if_missing)
    ]
    with _memory_for(store, {update.parameter: update.state_names for update in updates}):
        for update in updates:
            await update.prepare(store.storage)
        await apply(store, updates)
        for parameter, rule in ruled.items():
            if rule.restart:
                parameter.state, parameter.algorithm, parameter.steps = {}, "", 0
                parameter.state_history.change(NO_STATE)
                parameter.memory.shrink_to(parameter.needed_bytes(rule.state_names()))
        for update in updates:
            update.record(store.epochs[-1])
    await end_round(store.storage, parameters)
