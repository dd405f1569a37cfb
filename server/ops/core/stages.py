"""Helpers that cut an op's work into stages."""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence

import numpy as np

from lossd.protos.tensors import FLOATS, Array, Spec
from lossd.server.kernels import Backend, Launch, Shared
from lossd.server.scheduling.task import NO_WORK, Stage, Stages

from .declaration import GRAD_OUTPUT, Arrays, Program, Specs

_LEAST_ROW_BYTES = 64  # a shorter row costs a cache line all the same


def with_float_upstream(inputs: Specs, program: Program) -> Program:
    """For a program that needs an upstream gradient of a float type, whatever the caller sent."""
    if GRAD_OUTPUT not in inputs or inputs[GRAD_OUTPUT].dtype in FLOATS:
        return program

    def stages(arrays: Arrays, results: Arrays) -> Stages:
        yield from program.stages({**arrays, GRAD_OUTPUT: arrays[GRAD_OUTPUT].astype(np.float64)}, results)

    return Program(stages, program.scratch_bytes + 8 * count(inputs[GRAD_OUTPUT]), program.shared_bytes)


def sized(late_results: Mapping[str, Spec]) -> Stage:
    """A first stage without work, after which these results have their arrays."""
    return dataclasses.replace(NO_WORK, late_results=late_results)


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
    """A kernel over arrays that are cut on their first axis. `extra_bytes` is a row's work beside its own.

    Its `prefix_bytes` are those of the first of `reads`, if that is contiguous.
    """
    arrays = [*reads.values(), *writes.values()]
    rows = len(arrays[0]) if any(array.size for array in writes.values()) else 0
    row_bytes = extra_bytes + max(array[:1].nbytes for array in arrays)
    step = rows_at_once(backend, rows, row_bytes)

    def launch(index: int) -> Launch:
        part = slice(index * step, min(rows, (index + 1) * step))
        return Launch(kernel, options, cut(reads, part), cut(writes, part), shared or {}, part.stop - part.start)

    def prefix_bytes(index: int) -> int:
        return arrays[0][: (index + 1) * step].nbytes

    return Stage(math.ceil(rows / step), step * row_bytes, launch, prefix_bytes=prefix_bytes)


def cut(arrays: Mapping[str, Array], part: slice | tuple[slice, ...]) -> dict[str, Array]:
    return {name: array[part] for name, array in arrays.items()}


def row_cost(row_bytes: int) -> int:
    """The measure of the work on a row that lies by itself in memory."""
    return max(_LEAST_ROW_BYTES, row_bytes)


def grouped[Item](backend: Backend, items: Sequence[Item], costs: Sequence[int]) -> tuple[list[list[Item]], int]:
    """Neighbours in groups of a slice each, the costliest first so that threads end together; and the mean cost."""
    total = sum(costs)
    if total <= backend.slice_bytes:
        return [list(items)] * bool(items), total
    slices = -(-total // backend.slice_bytes)
    share, groups, sums = total / (slices + slices % 2), list[list[Item]](), list[int]()
    for item, cost in zip(items, costs, strict=True):
        if not groups or sums[-1] + cost / 2 > share:
            groups.append([])
            sums.append(0)
        groups[-1].append(item)
        sums[-1] += cost
    return [groups[number] for number in sorted(range(len(sums)), key=sums.__getitem__, reverse=True)], total // len(
        sums
    )


def _call(backend: Backend, work: Callable[[], object]) -> None:
    work()


def in_parts[Item](work: Callable[[Item], object], parts: Sequence[Item], cost: int) -> Stage:
    """A slice for each part, in which `work` acts on the host's arrays and on those that are on the device already."""

    def launch(index: int) -> Launch:
        return Launch(_call, functools.partial(work, parts[index]), {}, {}, {}, 0, joins=False)

    return Stage(len(parts), cost, launch, is_even=True)


def in_one_piece[Item](work: Callable[[], Item], cost: int) -> Generator[Stage, None, Item]:
    """What `work` returns when it has run as a slice, which keeps much work off the event loop."""
    returned = []
    yield in_parts(lambda _: returned.append(work()), [None], cost)
    return returned[0]


def on_device[Item](backend: Backend, work: Callable[[], Item]) -> Generator[Stage, None, Item]:
    """What a little `work` on the device's arrays returns. Only a device of its own needs a slice for that."""
    return work() if backend.xp is np else (yield from in_one_piece(work, 0))


def in_waves(backend: Backend, stage: Stage, add: Callable[[int, Launch], None]) -> Stages:
    """Run a stage a few slices at a time, and pass their launches to `add` in order.

    This is how slices contribute to a sum: it rounds the same way every time, and few terms are held at once.
    """
    launches: dict[int, Launch] = {}
    keeping = dataclasses.replace(stage, launch=lambda index: launches.setdefault(index, stage.launch(index)))
    for indices, wave in waves(backend, keeping):
        yield wave
        for index in indices:
            add(index, launches.pop(index))


def waves(backend: Backend, stage: Stage) -> Iterator[tuple[range, Stage]]:
    """A few of a stage's slices at a time: their numbers, and a stage of them."""
    for start in range(0, stage.slices, wave_length(backend)):
        indices = range(start, min(start + wave_length(backend), stage.slices))

        def launch(index: int, start: int = start) -> Launch:
            return stage.launch(start + index)

        batch_group = stage.batch_group and stage.batch_group._replace(key=(stage.batch_group.key, start))
        yield indices, Stage(len(indices), stage.slice_bytes, launch, batch_group=batch_group)


def wave_length(backend: Backend) -> int:
    return 8 * backend.workers
