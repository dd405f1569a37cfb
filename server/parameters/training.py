"""What happens to parameters once all ranks have met: measuring their gradients, and ending their round."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...protos.errors import Conflict, InvalidArgument
from ...protos.tensors import Array
from ..kernels import Backend, DeviceArray, Update
from .optimizers import Rule, Step
from .parameter import Gradient, Parameter, Round
from .storage import Storage, sweep
from .store import Store


def _squared_norm(backend: Backend, options: None, **arrays: Any) -> None:
    backend.squared_norm(**arrays)


def _optimize(backend: Backend, update: Update, **arrays: Any) -> None:
    backend.optimize(update, **arrays)


def _clear(backend: Backend, options: None, grad: DeviceArray, rows: DeviceArray | None = None) -> None:
    grad[... if rows is None else rows] = 0


def _with_gradient(parameter: Parameter) -> Gradient | None:
    return parameter.gradient if parameter.gradient and parameter.gradient.openings else None


async def squared_norm(storage: Storage, parameter: Parameter) -> float:
    parts: list[Array] = []
    if gradient := _with_gradient(parameter):
        rows = await asyncio.to_thread(gradient.rows)
        await storage.run(sweep(storage.backend, _squared_norm, None, {"source": gradient.array}, rows, parts))
    return float(sum(part[0] for part in parts)) / parameter.round.world_size**2


async def end_round(storage: Storage, parameters: Sequence[Parameter]) -> None:
    """Drops whatever gradient they have."""
    for parameter in parameters:
        parameter.round.is_void = True  # until the gradient is zero
        if gradient := _with_gradient(parameter):
            await storage.run(sweep(storage.backend, _clear, None, {"grad": gradient.array}, gradient.rows()))
            parameter.gradient = Gradient(gradient.array)
        parameter.round = Round(parameter.round.number + 1)


class _Change(NamedTuple):
    parameter: Parameter
    gradient: Gradient
    algorithm: str
    number: int
    step: Step
    rows: Array | None
    kept: dict[str, DeviceArray]  # of its state


async def _plan(parameter: Parameter, gradient: Gradient, rule: Rule) -> _Change:
    number, kept = (1, {}) if rule.restart else (parameter.steps + 1, parameter.state)
    if number > 1 and parameter.algorithm != rule.algorithm:
        raise Conflict(
            f"{parameter.name} has the state of {parameter.algorithm}, but the step is {rule.algorithm}'s. Pass "
            "restart=True to drop that state."
        )
    step = rule.step(number, parameter.round.world_size)
    rows = await asyncio.to_thread(gradient.rows) if step.is_local else None
    if rows is None and rule.algorithm == "sparseadam":
        raise InvalidArgument(
            f"sparseadam needs a gradient from lookups alone, but {parameter.name} has a dense one. Use adam."
        )
    return _Change(parameter, gradient, rule.algorithm, number, step, rows, kept)


async def _new_state(store: Store, changes: Sequence[_Change]) -> list[dict[str, DeviceArray]]:
    lacking = [[name for name in each.step.state.values() if name not in each.kept] for each in changes]
    nbytes = sum(len(names) * each.parameter.value.nbytes for each, names in zip(changes, lacking))
    with store.room(nbytes, "the optimizer's state"):
        return [
            {name: await store.storage.full(value.shape, value.dtype, each.step.initial) for name in names}
            for each, names in zip(changes, lacking)
            for value in [each.parameter.value]
        ]


async def step(store: Store, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> None:
    """All that can be refused is refused before any parameter changes."""
    for parameter in parameters:
        parameter.check_whole()
    changes = [
        await _plan(parameter, gradient, rule)
        for parameter, rule in zip(parameters, rules)
        if (gradient := _with_gradient(parameter))
    ]
    added = await _new_state(store, changes)
    for parameter, rule in zip(parameters, rules):
        if rule.restart:
            store.set_state(parameter, {})
            parameter.steps = 0
    sweeps = []
    for change, state in zip(changes, added):
        parameter = change.parameter
        store.set_state(parameter, change.kept | state, paid_for=len(state))
        parameter.algorithm, parameter.steps = change.algorithm, change.number
        arrays = {"value": parameter.value, "grad": change.gradient.array}
        arrays |= {alias: parameter.state[name] for alias, name in change.step.state.items()}
        sweeps.append(sweep(store.storage.backend, _optimize, change.step.update, arrays, change.rows))
    try:
        await store.storage.run(*sweeps)
    except Exception:  # which only a failing device causes. Half-updated weights must not be read or saved.
        for change in changes:
            if not change.parameter.is_gone:
                store.remove(change.parameter.name)
        raise
    for change in changes:
        change.parameter.gradient = Gradient(change.gradient.array)
    await end_round(store.storage, parameters)
