"""What happens to parameters once all ranks have come: measuring their gradients, and ending their round."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lossd.server.kernels import Backend, DeviceArray, Launch
from lossd.server.ops.core.stages import grouped
from lossd.server.parameters.locks import RWLock
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.revisions import NO_STATE, new_revision
from lossd.server.parameters.storage import Storage, chunks
from lossd.server.parameters.store import Store, lock_current
from lossd.server.scheduling.task import Stage

from .merging import merge
from .optimizers import Rule, Scaling
from .updates import ParameterUpdate, Pieces, apply, run, set_to_zero


def _parts(backend: Backend, parameter: Parameter) -> list[DeviceArray]:
    """The elements of a merged gradient that need not be zero, as matrices of one row."""
    gradient = parameter.gradient
    if gradient and gradient.is_dense:
        flat = gradient.dense.reshape(1, -1)
    elif gradient and (sums := gradient.merged_rows()):
        flat = sums.values[: sums.count].reshape(1, -1)
    else:
        return []
    return [flat[:, part] for part in chunks(flat, backend.slice_bytes)]


def _squared_norms(backend: Backend, options: None, parts: list[tuple[int, DeviceArray]], out: DeviceArray) -> None:
    for place, (_, part) in enumerate(parts):
        backend.squared_norm(source=part, out=out[place : place + 1])


def _largest_magnitudes(
    backend: Backend, options: None, parts: list[tuple[int, DeviceArray]], out: DeviceArray
) -> None:
    for place, (_, part) in enumerate(parts):
        out[place : place + 1] = abs(part).max()


def _scale(backend: Backend, scaling: Scaling, array: DeviceArray) -> None:
    (factor, low, high), where = scaling, backend.xp.where
    array *= factor
    if (low, high) != (-math.inf, math.inf):
        array[...] = where(array < low, low, where(array > high, high, array))


async def measure(store: Store, parameters: Sequence[Parameter], *, maximum: bool) -> list[float]:
    """The squared norm of each gradient's mean over the ranks, or its largest magnitude."""
    await merge(store, parameters)
    backend, kernel = store.storage.backend, _largest_magnitudes if maximum else _squared_norms
    parts = [(number, part) for number, each in enumerate(parameters) for part in _parts(backend, each)]
    groups, cost = grouped(backend, parts, [part.nbytes for _, part in parts])
    outs = [np.empty(len(group)) for group in groups]

    def launch(index: int) -> Launch:
        return Launch(
            functools.partial(kernel, parts=groups[index]), None, {}, {"out": outs[index]}, {}, 0, joins=False
        )

    await store.storage.run(Stage(len(groups), cost, launch))
    sizes = np.zeros(len(parameters))
    for group, out in zip(groups, outs, strict=True):
        with np.errstate(all="ignore"):
            (np.maximum if maximum else np.add).at(sizes, [number for number, _ in group], out)
    for parameter in parameters:
        parameter.round.is_synced = True
    return [size / each.divisor ** (1 if maximum else 2) for size, each in zip(sizes.tolist(), parameters, strict=True)]


async def scale(store: Store, parameters: Sequence[Parameter], scalings: Sequence[Scaling]) -> None:
    """Multiply and clamp their gradients, which may then be added to and measured again."""
    await merge(store, parameters)
    backend, pieces = store.storage.backend, Pieces()
    for parameter, (factor, low, high) in zip(parameters, scalings, strict=True):
        parameter.round.is_void = True  # until all are scaled
        of_sum = Scaling(factor, low * parameter.divisor, high * parameter.divisor)
        for part in _parts(backend, parameter) if of_sum != Scaling(1) else ():
            pieces.add(functools.partial(_scale, backend, of_sum, part), part.nbytes)
    await run(store.storage, pieces)
    for parameter in parameters:
        parameter.round.is_void = parameter.round.is_synced = False
        parameter.round.scalings += 1


async def end_round(storage: Storage, parameters: Sequence[Parameter]) -> None:
    """Drops whatever gradient they have."""
    pieces = Pieces()
    for parameter in parameters:
        if parameter.gradient and parameter.gradient.is_dense:
            parameter.round.is_void = True  # until the gradient is zero
            set_to_zero(storage.backend, parameter.gradient.dense, pieces)
    await run(storage, pieces)
    for parameter in parameters:
        parameter.start_next_round()


async def reserve_state(store: Store, names: Sequence[Name], rules: Sequence[Rule]) -> None:
    """Set memory aside for the state that these rules will need, in place of any that was set aside before."""
    with contextlib.ExitStack() as locks:
        parameters = await lock_current(lambda: list(map(store.find, names)), locks, exclusive=True)
        needs = {}
        for parameter, rule in zip(parameters, rules, strict=True):
            parameter.check_trainable()
            needs[parameter] = max(parameter.needed_bytes(), parameter.needed_bytes(rule.state_names, rule.algorithm))
        with _memory_for(store, needs):
            for parameter, rule in zip(parameters, rules, strict=True):
                parameter.initial_state = rule.initial


@contextlib.contextmanager
def _memory_for(store: Store, needs: Mapping[Parameter, int]) -> Iterator[None]:
    """Sets aside what the parameters lack of these bytes. Unless the block fails, each then has just those."""
    with Reservation(store.budget) as memory:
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
    return rule.restart or not rule.is_local or parameter.gradient.is_dense


async def prepare_step(store: Store, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> None:
    """Refuse what `step` would, and set aside the memory that it will need."""
    await merge(store, parameters)
    needs = {}
    for parameter, rule in zip(parameters, rules, strict=True):
        if (gradient := parameter.gradient) and (gradient.openings or rule.zero_if_missing):
            state_names = ParameterUpdate(parameter, gradient, rule).state_names
            if (needed := parameter.needed_bytes(state_names, rule.algorithm)) > parameter.memory.nbytes:
                needs[parameter] = needed
    with _memory_for(store, needs):
        pass


async def step(store: Store, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> int:
    """All that can be refused is refused, and all memory is found, before any parameter changes.

    Returns the number of rows that had a gradient from lookups.
    """
    await merge(store, parameters)
    updates, needs, clearing, updating = [], {}, Pieces(), Pieces()
    for parameter, rule in zip(parameters, rules, strict=True):
        if (gradient := parameter.gradient) and (gradient.openings or rule.zero_if_missing):
            updates.append(update := ParameterUpdate(parameter, gradient, rule))
            if (needed := parameter.needed_bytes(update.state_names, rule.algorithm)) != parameter.memory.nbytes:
                needs[parameter] = needed
    with _memory_for(store, needs) if needs else contextlib.nullcontext():
        for update in updates:
            await update.prepare(store.storage, clearing, updating)
        await apply(store, updates, clearing, updating)
        for parameter, rule in zip(parameters, rules, strict=True):
            if rule.restart:
                parameter.state, parameter.algorithm, parameter.steps = {}, "", 0
                parameter.state_history.change(NO_STATE)
                parameter.memory.shrink_to(parameter.needed_bytes(rule.state_names, rule.algorithm))
        revision = new_revision() // 2  # and those after it, since drawing one takes a system call
        for number, update in enumerate(updates):
            update.record(store.epochs[-1], revision + 2 * number)
    await end_round(store.storage, parameters)
    return sum([len(update.rows) for update in updates])
