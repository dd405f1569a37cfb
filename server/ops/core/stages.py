"""Ops written as generators: each `yield` hands the scheduler a stage, and returns once all of it has run.

What comes before the first `yield` is the place to check values.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from lossd.protos.tensors import FLOATS, Array, Spec
from lossd.server.kernels import Backend, Launch, Shared
from lossd.server.scheduling.task import BatchGroup, Task

from .declaration import GRAD_OUTPUT, Arrays, Program, Specs


@dataclass(frozen=True)
class Stage:
    """Slices that may run in any order. The members are those of a Task."""

    slices: int
    slice_bytes: int
    launch: Callable[[int], Launch]
    late_results: Mapping[str, Spec] = field(default_factory=dict)
    batch_group: BatchGroup | None = None


Stages: TypeAlias = Iterator[Stage]


class Staged(Program):
    """`stages(inputs, results)` gets an upstream gradient that is a float, whatever the caller sent."""

    def __init__(
        self, stages: Callable[[Arrays, Arrays], Stages], inputs: Specs, scratch_bytes: int, shared_bytes: int = 0
    ) -> None:
        self._stages, self.shared_bytes = stages, shared_bytes
        self._converts = GRAD_OUTPUT in inputs and inputs[GRAD_OUTPUT].dtype not in FLOATS
        self.scratch_bytes = scratch_bytes + (8 * count(inputs[GRAD_OUTPUT]) if self._converts else 0)

    def task(self, inputs: Arrays, results: Arrays) -> Task:
        if self._converts:
            inputs = {**inputs, GRAD_OUTPUT: inputs[GRAD_OUTPUT].astype(np.float64)}
        return task_of(self._stages(inputs, results))


class _Task(Task):
    def __init__(self, stage: Stage) -> None:
        self.slices, self.slice_bytes, self.late_results = stage.slices, stage.slice_bytes, stage.late_results
        self.batch_group, self._stage = stage.batch_group, stage

    def launch(self, index: int) -> Launch:
        return self._stage.launch(index)


class Followed(Task):
    """A task, and then some stages."""

    def __init__(self, first: Task, rest: Stages) -> None:
        self.slices, self.slice_bytes, self.late_results = first.slices, first.slice_bytes, first.late_results
        self.batch_group, self._first, self._rest = first.batch_group, first, rest

    def launch(self, index: int) -> Launch:
        return self._first.launch(index)

    def collect(self, index: int, launch: Launch) -> None:
        self._first.collect(index, launch)

    def finish(self) -> Task | None:
        if task := self._first.finish():
            return Followed(task, self._rest)
        stage = next(self._rest, None)
        return Followed(_Task(stage), self._rest) if stage else None


def task_of(stages: Stages) -> Task:
    """Runs what comes before the first stage."""
    return Followed(_Task(next(stages, None) or sized({})), stages)


def sized(late_results: Mapping[str, Spec]) -> Stage:
    """A first stage without work, after which these results have their arrays."""

    def launch(index: int) -> Launch:
        raise IndexError(index)

    return Stage(0, 0, launch, late_results)


def sizes(spec: Spec) -> tuple[int, ...]:
    """The shape of a call's tensor, which has no unknown size."""
    return tuple(size or 0 for size in spec.shape)


def count(spec: Spec) -> int:
    return math.prod(sizes(spec))


def byte_count(spec: Spec) -> int:
    return count(spec) * spec.dtype.itemsize


def rows_at_once(backend: Backend, rows: int, row_bytes: int) -> int:
    """How many rows make a slice. Slices are about equal and come in pairs, so that threads end together."""
    slices = math.ceil(rows / max(1, backend.slice_bytes // max(1, row_bytes)))
    return math.ceil(rows / (slices + slices % 2)) if slices > 1 else max(1, rows)


def running_bytes(backend: Backend, rows: int, row_bytes: int) -> int:
    """The bytes of the slices that can run at once."""
    return min(rows, rows_at_once(backend, rows, row_bytes) * backend.workers) * row_bytes


def by_rows(
    backend: Backend,
    kernel: Callable[..., None],
    options: Hashable,
    reads: dict[str, Array],
    writes: dict[str, Array],
    shared: dict[str, Shared] | None = None,
    extra_bytes: int = 0,
) -> Stage:
    """A kernel over arrays that are cut on their first axis. `extra_bytes` is a row's work beside its own."""
    arrays = [*reads.values(), *writes.values()]
    rows = len(arrays[0]) if any(array.size for array in writes.values()) else 0
    row_bytes = extra_bytes + max(array[:1].nbytes for array in arrays)
    step = rows_at_once(backend, rows, row_bytes)

    def launch(index: int) -> Launch:
        part = slice(index * step, min(rows, (index + 1) * step))
        return Launch(kernel, options, cut(reads, part), cut(writes, part), shared or {}, part.stop - part.start)

    return Stage(math.ceil(rows / step), step * row_bytes, launch)


def cut(arrays: Mapping[str, Array], part: slice | tuple[slice, ...]) -> dict[str, Array]:
    return {name: array[part] for name, array in arrays.items()}


def in_waves(backend: Backend, stage: Stage, add: Callable[[int, Launch], None]) -> Stages:
    """Run a stage a few slices at a time, and pass their launches to `add` in order.

    This is how slices contribute to a sum: it rounds the same way every time, and few terms are held at once.
    """
    for start in range(0, max(1, stage.slices), wave_length(backend)):
        launches: dict[int, Launch] = {}

        def launch(index: int, start: int = start, launches: dict[int, Launch] = launches) -> Launch:
            return launches.setdefault(start + index, stage.launch(start + index))

        batch_group = stage.batch_group and stage.batch_group._replace(key=(stage.batch_group.key, start))
        yield Stage(min(wave_length(backend), stage.slices - start), stage.slice_bytes, launch, batch_group=batch_group)
        for index in sorted(launches):
            add(index, launches.pop(index))


def wave_length(backend: Backend) -> int:
    return 8 * backend.workers
