"""The parts of a step of tables.py, each timed alone: the kernels, the bookkeeping, and moving the bytes."""

import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import fbgemm_peer
import numpy as np
from harness import alternate, latency, milliseconds, print_heading, print_row
from tables import BATCHES, SECONDS_A_TURN, THREADS, Workload, client_on, fbgemm_step, in_turn, resident, turn_of

from lossd.cli.tables import ONE_HOT, ROWS, WIDTH, capped
from lossd.client._bags import bags_of
from lossd.client._repeats import Repeats
from lossd.client.torch._segments import sum_segments
from lossd.server.kernels import Feature, Update
from lossd.server.kernels.cpu import CpuBackend
from lossd.server.memory.pages import mapped_zeros

FLOAT32, NO_INTEGERS, NO_WEIGHTS = np.dtype("float32"), np.empty(0, "int64"), np.empty(0, "float32")


def filled(*shape):
    array = mapped_zeros(shape, FLOAT32)
    array[...] = 1
    return array


class Kernels:
    """The CPU's loops without checks. Each thread has its share of the tables, and never waits for another."""

    def __init__(self):
        self._backend = CpuBackend(THREADS)
        self._tables, self._states = ([filled(height, width) for height in ROWS] for width in (WIDTH, 1))

    def prepare(self, inputs, upstream):
        size, counts = len(upstream), [each.numel() for each in inputs[0]]
        self._batches = [np.concatenate(ids, axis=None) for ids in inputs]
        self._layout = np.array(
            [
                Feature(sum(counts[:n]), counts[n], -1, size, n * WIDTH, len(ROWS) * WIDTH, 0, -1)
                for n in range(len(ROWS))
            ]
        )
        self._pooled, self._upstream = filled(upstream.numel()), upstream.numpy().reshape(-1)
        self._sums = [(filled(count, WIDTH), np.empty(count, "int64")) for count in counts]
        self._shares, costs = [[] for _ in range(THREADS)], [len(ids.unique()) + ids.numel() for ids in inputs[0]]
        for number in np.argsort(costs)[::-1].tolist():
            min(self._shares, key=lambda share: sum(costs[each] for each in share)).append(number)

    def seconds_a_step(self):
        with ThreadPoolExecutor(THREADS) as pool:
            return statistics.mean(pool.map(self._run, self._shares))

    def _run(self, share):
        cycle = itertools.cycle(self._batches)
        started, steps = time.perf_counter(), 0
        while time.perf_counter() < started + SECONDS_A_TURN:
            self._step(share, next(cycle))
            steps += 1
        return (time.perf_counter() - started) / steps

    def _step(self, share, ids):
        loops, call, update = self._backend.bag_loops, (self._layout, ids, NO_INTEGERS, NO_WEIGHTS), Update(0.01)
        for n in share:
            loops.pool_bags(*call, self._pooled, n, self._tables[n], 0, Feature(*self._layout[n]).bags)
        counts = [
            loops.add_bags(*call, self._upstream, n, ROWS[n], *self._sums[n], NO_INTEGERS, 0, False) for n in share
        ]
        for n, count in zip(share, counts, strict=True):
            grad, rows = (each[:count] for each in self._sums[n])
            self._backend.optimize(update, value=self._tables[n], second=self._states[n], grad=grad, rows=rows)


def two_calls(client, rows):
    """A step's two round trips, with these rows in each direction and next to no work."""
    client.forward("relu", input=rows)
    client.forward("relu", input=rows[:1])


def grouping(ids, upstream):
    """What the client does so that each distinct row travels once."""
    bags = bags_of(ids, [np.broadcast_to(np.float32(0), (height, WIDTH)) for height in ROWS])
    bags.sum_segments = sum_segments
    repeats = Repeats.of(bags)
    repeats.sum_by_row(upstream, rows := np.empty(repeats.bags.shape, FLOAT32))
    repeats.pool(rows, np.empty_like(upstream))


def main():
    work, kernels, times, sizes = Workload(), Kernels(), {}, []
    peer = fbgemm_peer.Tables(ROWS, WIDTH, work.optimizer, work.settings())
    with client_on("inprocess") as own, client_on("unix") as unix, client_on("tcp") as tcp:
        small = Workload(rows=capped(10))
        empty_step = in_turn(resident(small, own).step, *small.data(1, ONE_HOT))
        for size, lengths in BATCHES.values():
            inputs, upstream = work.data(size, lengths)
            kernels.prepare(inputs, upstream)
            step = in_turn(functools.partial(fbgemm_step, peer), list(map(fbgemm_peer.packed, inputs)), upstream)
            rows = filled(sum(min(size, len(ids.unique())) for ids in inputs[0]), WIDTH)
            sizes.append(f"{rows.nbytes / 1e6:.1f} MB")
            calls = {
                "a step of batch 1, in process": empty_step,
                "one copy of the upstream gradient": functools.partial(
                    np.copyto, filled(*upstream.shape), upstream.numpy()
                ),
                "two empty round trips, `unix:`": functools.partial(two_calls, unix, rows[:1]),
                "two round trips with the rows, TCP": functools.partial(two_calls, tcp, rows),
                "grouping, pooling and summing on the client": in_turn(grouping, inputs, upstream.numpy()),
            }
            one, several, *others = alternate(
                *[functools.partial(turn_of, step, peer, threads) for threads in (1, THREADS)],
                kernels.seconds_a_step,
                *[functools.partial(latency, call, SECONDS_A_TURN) for call in calls.values()],
                rounds=5,
            )
            fastest = min(one, several, key=statistics.median)
            for part, seconds in zip(
                ["FBGEMM's whole step", "lossd's kernels", *calls], [fastest, *others], strict=True
            ):
                times.setdefault(part, []).append(milliseconds(statistics.median(seconds)))
    print_heading("Part", *BATCHES)
    for part, cells in (times | {"the rows that travel each way on TCP": sizes}).items():
        print_row(part, *cells)


if __name__ == "__main__":
    main()
