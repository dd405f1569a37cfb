"""An optimizer's update of parameters, whose arrays are all found before the first element changes."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from lossd.protos.errors import Conflict, InvalidArgument, LossdError, Unavailable
from lossd.server.kernels import Backend, Launch, Update
from lossd.server.parameters.parameter import Gradient, Parameter
from lossd.server.parameters.storage import Storage, set_to, sweep
from lossd.server.parameters.store import Store
from lossd.server.scheduling.task import Stage

from .optimizers import Rule

_log = logging.getLogger(__name__)

_PAUSES = 0.01, 0.1, 1.0, 5.0  # in seconds, before each further attempt at an update that is half done


def _optimize(backend: Backend, update: Update, **arrays: Any) -> None:
    backend.optimize(update, **arrays)


class ParameterUpdate:
    """Making one checks the rule against the parameter. Then come `prepare`, `apply` and `record`."""

    def __init__(self, parameter: Parameter, gradient: Gradient, rule: Rule) -> None:
        self.parameter, self._gradient, self._rule = parameter, gradient, rule
        self._number, self._state = (1, {}) if rule.restart else (parameter.steps + 1, dict(parameter.state))
        if (self._number > 1 or self._state) and parameter.algorithm != rule.algorithm:
            raise Conflict(
                f"{parameter.name} has the state of {parameter.algorithm}, but the step is {rule.algorithm}'s. Pass "
                "restart=True to drop that state."
            )
        self._step = rule.step(self._number, parameter.divisor)
        self.state_names = list(dict.fromkeys([*self._state, *self._step.state.values()]))
        self.stages: list[Stage] = []

    async def prepare(self, storage: Storage) -> None:
        """A restart uses the old state's arrays again, so that it fits wherever that did."""
        parameter, step, value = self.parameter, self._step, self.parameter.value
        rows = await asyncio.to_thread(self._gradient.rows) if step.is_local else None
        if rows is None and self._rule.algorithm == "sparseadam":
            raise InvalidArgument(
                f"sparseadam needs a gradient from lookups alone, but {parameter.name} has a dense one. Use adam."
            )
        await parameter.before_change(None if self._rule.restart else rows)
        old = list(parameter.state.values()) if self._rule.restart else []
        for name in self.state_names[len(self._state) :]:
            if old:
                self._state[name] = old.pop()
                self.stages.append(sweep(storage.backend, set_to, step.initial, {"array": self._state[name]}, None))
            else:
                self._state[name] = await storage.full(value.shape, value.dtype, step.initial)
        arrays = {"value": value, "grad": self._gradient.array}
        arrays |= {alias: self._state[name] for alias, name in step.state.items()}
        on_device = None if rows is None else await storage.upload(rows)
        self.stages.append(sweep(storage.backend, _optimize, step.update, arrays, on_device))

    def record(self, epoch: int) -> None:
        parameter = self.parameter
        parameter.state, parameter.algorithm, parameter.steps = self._state, self._rule.algorithm, self._number
        parameter.gradient, parameter.epoch, parameter.saved_in = Gradient(self._gradient.array), epoch, set()
        parameter.initial_state = self._step.initial
        parameter.value_history.change()
        parameter.state_history.change()


class _Resumable:
    """A stage that knows which of its slices have run."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self.done = stage, set[int]()

    def rest(self) -> Stage:
        left = [index for index in range(self._stage.slices) if index not in self.done]

        def launch(place: int) -> Launch:
            original = self._stage.launch(left[place])

            def kernel(*arguments: Any, **arrays: Any) -> None:
                original.kernel(*arguments, **arrays)
                self.done.add(left[place])

            return dataclasses.replace(original, kernel=kernel)

        return Stage(len(left), self._stage.slice_bytes, launch)


async def apply(store: Store, updates: Sequence[ParameterUpdate]) -> None:
    """An update cannot be undone, so after a failure it goes on with the slices that are left.

    Only a device that keeps failing loses the parameters, since half-updated weights must not be read or saved.
    """
    stages = [_Resumable(stage) for update in updates for stage in update.stages]
    pauses = list(_PAUSES)
    while True:
        try:
            return await store.storage.run(*[each.rest() for each in stages])
        except LossdError as error:
            if not any(each.done for each in stages):
                raise
            if isinstance(error, Unavailable) or not pauses:
                for update in updates:
                    if not update.parameter.is_gone:
                        _log.error("%s is lost, since its step cannot be finished", update.parameter.name)
                        store.remove(update.parameter.name)
                raise
        await asyncio.sleep(pauses.pop(0))
