"""An optimizer's update of parameters, whose arrays are all found before the first element changes."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from lossd.protos.errors import Conflict, InvalidArgument, LossdError, Unavailable
from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.memory.populating import populate_soon
from lossd.server.ops.core.stages import grouped, in_parts, row_cost
from lossd.server.parameters.gradient import Gradient
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.storage import Storage, as_matrix, chunks, rows_within
from lossd.server.parameters.store import Store
from lossd.server.parameters.waiting import on_thread

from .optimizers import Rule, Step, state_shape

_log = logging.getLogger(__name__)

_PAUSES = 0.01, 0.1, 1.0, 5.0  # in seconds, before each further attempt at an update that is half done
_NO_ROWS = np.empty(0, np.int64)

type Piece = Callable[[], object]


class Pieces:
    """Work on the device that may run in any order, of which each piece is forgotten once it has run."""

    def __init__(self) -> None:
        self.work: list[Piece] = []
        self.costs: list[int] = []

    def add(self, piece: Piece, cost: int) -> None:
        self.work.append(piece)
        self.costs.append(cost)


def _run(pieces: list[Piece]) -> None:
    while pieces:
        pieces[-1]()
        pieces.pop()


def set_to_zero(backend: Backend, array: DeviceArray, pieces: Pieces) -> None:
    for part in chunks(array, backend.slice_bytes):
        view = array.reshape(-1)[part]
        pieces.add(functools.partial(view.__setitem__, ..., 0), view.nbytes)


async def run(storage: Storage, pieces: Pieces) -> None:
    if pieces.work:
        await storage.run(in_parts(_run, *grouped(storage.backend, pieces.work, pieces.costs)))


class ParameterUpdate:
    """Making one checks the rule against a merged gradient. Then come `prepare`, `apply` and `record`."""

    __slots__ = "_floor", "_gradient", "_number", "_rule", "_state", "_step", "parameter", "rows", "state_names"

    def __init__(self, parameter: Parameter, gradient: Gradient, rule: Rule) -> None:
        self.parameter, self._gradient, self._rule = parameter, gradient, rule
        self._number, self._state = (1, {}) if rule.restart else (parameter.steps + 1, parameter.state)
        if parameter.algorithm != rule.algorithm and (self._number > 1 or self._state):
            raise Conflict(
                f"{parameter.name} has the state of {parameter.algorithm}, but the step is {rule.algorithm}'s. Pass "
                "restart=True to drop that state."
            )
        if gradient.is_dense and rule.algorithm == "sparseadam":
            raise InvalidArgument(
                f"sparseadam needs a gradient from lookups alone, but {parameter.name} has a dense one. Use adam."
            )
        self._floor = parameter.state_floor if self._state else rule.initial
        self._step: Step = rule.step(self._number, parameter.divisor, self._floor)
        self.state_names = {**self._state, **rule.state_names}
        self.rows = _NO_ROWS  # those with a gradient from lookups

    async def prepare(self, storage: Storage, clearing: Pieces, updating: Pieces) -> None:
        parameter, step, gradient, backend = self.parameter, self._step, self._gradient, storage.backend
        is_sparse, sums = step.is_local and not gradient.is_dense, gradient.merged_rows()
        if sums:
            self.rows = sums.rows[: sums.count]
        if parameter.watchers:
            await parameter.before_change(self.rows if is_sparse and not self._rule.restart else None)
        if len(self._state) < len(self.state_names):
            await self._add_state(storage, clearing)
        arrays = {"value": parameter.value}
        for alias, name in step.state.items():
            arrays[alias] = self._state[name]
        if not parameter.value.size:
            return
        if not is_sparse:
            await self._on_all_rows(storage, arrays, sums and sums.values, updating)
        elif sums:
            rows = self.rows if backend.xp is np else await storage.upload(self.rows)
            if "second" in arrays and arrays["second"].ndim == 1:
                arrays["second"] = arrays["second"][:, None]
            cost = row_cost(sums.width * sums.dtype.itemsize) * (1 if step.is_by_row else len(arrays))
            at_once = max(1, backend.slice_bytes // cost)
            for start in range(0, sums.count, at_once):
                end = min(start + at_once, sums.count)
                part = {"grad": sums.values[start:end], "rows": rows[start:end]}
                updating.add(functools.partial(backend.optimize, step.update, **arrays, **part), (end - start) * cost)

    async def _add_state(self, storage: Storage, clearing: Pieces) -> None:
        """A restart uses the old state's arrays again, so that it fits wherever that did."""
        parameter, self._state = self.parameter, dict(self._state)
        shape = state_shape(self._rule.algorithm, parameter.value.shape)
        old = [each for each in parameter.state.values() if self._rule.restart and each.shape == shape]
        for name in list(self.state_names)[len(self._state) :]:
            if old:
                self._state[name] = old.pop()
                set_to_zero(storage.backend, self._state[name], clearing)
            else:
                self._state[name] = await storage.full(shape, parameter.value.dtype)
                if self._step.is_local and not self._gradient.is_dense:
                    populate_soon(self._state[name])

    async def _on_all_rows(
        self, storage: Storage, arrays: dict[str, DeviceArray], values: DeviceArray, updating: Pieces
    ) -> None:
        """Without a dense gradient, each piece makes its own part of one."""
        backend, step, is_dense = storage.backend, self._step, self._gradient.is_dense
        matrices = {name: as_matrix(each) for name, each in arrays.items()}
        if is_dense:
            matrices["grad"] = as_matrix(self._gradient.dense)
        value, at_once = matrices["value"], rows_within(backend.slice_bytes, matrices["value"])
        starts = range(0, len(value), at_once)
        order, rows, cuts = await on_thread(_in_order, self.rows, starts) if len(self.rows) else (None, None, None)

        def update(number: int) -> None:
            views = {name: each[starts[number] : starts[number] + at_once] for name, each in matrices.items()}
            if not is_dense:
                views["grad"] = backend.xp.zeros(views["value"].shape, value.dtype)
                if cuts is not None and order is not None and rows is not None:
                    part, on_device = slice(cuts[number], cuts[number + 1]), backend.xp.asarray
                    views["grad"][on_device(rows[part] - starts[number])] = values[on_device(order[part])]
            flat = views if step.is_by_row else {name: each.reshape(1, -1) for name, each in views.items()}
            backend.optimize(step.update, **flat)

        for number in range(len(starts)):
            updating.add(functools.partial(update, number), value[:at_once].nbytes * (1 + len(arrays)))

    def record(self, epoch: int, revision: int) -> None:
        """It takes the given revision and the next."""
        parameter = self.parameter
        parameter.state, parameter.algorithm, parameter.steps = self._state, self._rule.algorithm, self._number
        parameter.epoch, parameter.saved_in = epoch, set()
        parameter.initial_state, parameter.state_floor = self._step.initial, self._floor
        parameter.value_history.change(revision)
        parameter.state_history.change(revision + 1)
        self._gradient.is_dense = False  # the update has left zeros


def _in_order(rows: Array, starts: range) -> tuple[Array, Array, list[int]]:
    """The order that sorts the rows, the sorted rows, and where among them each piece starts and the last ends."""
    ordered = rows[order := np.argsort(rows)]
    return order, ordered, [*np.searchsorted(ordered, starts).tolist(), len(rows)]


async def apply(store: Store, updates: Sequence[ParameterUpdate], *phases: Pieces) -> None:
    """An update cannot be undone, so after a failure it goes on with the pieces that are left.

    Only a device that keeps failing loses the parameters, since half-updated weights must not be read or saved.
    """
    stages = [grouped(store.storage.backend, each.work, each.costs) for each in phases if each.work]
    pauses = list(_PAUSES)
    while True:
        try:
            return await store.storage.run(*[in_parts(_run, list(filter(None, parts)), cost) for parts, cost in stages])
        except LossdError as error:
            if sum(len(part) for parts, _ in stages for part in parts) == sum(len(each.work) for each in phases):
                raise
            if isinstance(error, Unavailable) or not pauses:
                for update in updates:
                    if not update.parameter.is_gone:
                        _log.error("%s is lost, since its step cannot be finished", update.parameter.name)
                        store.remove(update.parameter.name)
                raise
        await asyncio.sleep(pauses.pop(0))
