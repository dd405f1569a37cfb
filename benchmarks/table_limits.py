"""The parts of a step of tables.py that no change to lossd's Python could remove, each timed alone."""

import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import fbgemm_peer
import numpy as np
from harness import alternate, latency, milliseconds, print_heading, print_row
from tables import BATCHES, SECONDS_A_TURN, THREADS, Workload, client_on, fbgemm_step, in_turn, turn_of

from lossd.cli.tables import ROWS, WIDTH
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


def main():
    work, kernels = Workload(), Kernels()
    peer = fbgemm_peer.Tables(ROWS, WIDTH, work.optimizer, work.settings())
    print_heading("Work", "FBGEMM", "Kernels", "Copy of the gradient", "Round trips, `unix:`", "Rows, TCP", "Each way")
    with client_on("unix") as unix, client_on("tcp") as tcp:
        for batch, (size, lengths) in BATCHES.items():
            inputs, upstream = work.data(size, lengths)
            kernels.prepare(inputs, upstream)
            step = in_turn(functools.partial(fbgemm_step, peer), list(map(fbgemm_peer.packed, inputs)), upstream)
            rows = filled(sum(min(size, len(ids.unique())) for ids in inputs[0]), WIDTH)
            calls = (
                functools.partial(np.copyto, filled(*upstream.shape), upstream.numpy()),
                functools.partial(two_calls, unix, rows[:1]),
                functools.partial(two_calls, tcp, rows),
            )
            times = alternate(
                *[functools.partial(turn_of, step, peer, threads) for threads in (1, THREADS)],
                kernels.seconds_a_step,
                *[functools.partial(latency, call, SECONDS_A_TURN) for call in calls],
            )
            one, several, *others = map(statistics.median, times)
            print_row(batch, *map(milliseconds, [min(one, several), *others]), f"{rows.nbytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
