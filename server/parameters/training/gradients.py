"""What happens to parameters once all ranks have come: measuring their gradients, and ending their round."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.parameters.parameter import Gradient, Name, Parameter
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.storage import Storage, set_to, sweep
from lossd.server.parameters.store import Store, lock_current

from .optimizers import Rule
from .updates import ParameterUpdate, apply


def _squared_norm(backend: Backend, options: None, **arrays: Any) -> None:
    backend.squared_norm(**arrays)


def _multiply(backend: Backend, factor: float, array: DeviceArray, rows: DeviceArray | None = None) -> None:
    array[... if rows is None else rows] *= factor


def _with_gradient(parameter: Parameter) -> Gradient | None:
    return parameter.gradient if parameter.gradient and parameter.gradient.openings else None


async def measure(store: Store, parameters: Sequence[Parameter]) -> list[float]:
    """The squared norm of each gradient's mean over the ranks."""
    norms = []
    for parameter in parameters:
        parameter.check_whole()
        parts: list[Array] = []
        if gradient := _with_gradient(parameter):
            rows = await asyncio.to_thread(gradient.rows)
            arrays = {"source": gradient.array}
            await store.storage.run(sweep(store.storage.backend, _squared_norm, None, arrays, rows, parts))
        norms.append(sum(part.item() for part in parts) / parameter.round.world_size**2)
    for parameter in parameters:
        parameter.round.is_synced = True
    return norms


async def scale(store: Store, parameters: Sequence[Parameter], factors: Sequence[float]) -> None:
    """Multiply their gradients, which may then be added to and measured again."""
    for parameter in parameters:
        parameter.check_whole()
    for parameter in parameters:
        parameter.round.is_void = True  # until all are scaled
    for parameter, factor in zip(parameters, factors, strict=True):
        if factor != 1 and (gradient := _with_gradient(parameter)):
            arrays = {"array": gradient.array}
            await store.storage.run(sweep(store.storage.backend, _multiply, factor, arrays, gradient.rows()))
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
            pass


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


async def step(store: Store, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> None:
    """All that can be refused is refused, and all memory is found, before any parameter changes."""
    for parameter in parameters:
        parameter.check_whole()
    ruled = dict(zip(parameters, rules, strict=True))
    updates = [
        ParameterUpdate(each, gradient, rule) for each, rule in ruled.items() if (gradient := _with_gradient(each))
    ]
    with _memory_for(store, {update.parameter: update.state_names for update in updates}):
        for update in updates:
            await update.prepare(store.storage)
        await apply(store, updates)
        for parameter, rule in ruled.items():
            if rule.restart:
                parameter.state, parameter.steps = {}, 0
                parameter.memory.shrink_to(parameter.needed_bytes(rule.state_names()))
        for update in updates:
            update.record(store.epochs[-1])
    await end_round(store.storage, parameters)
