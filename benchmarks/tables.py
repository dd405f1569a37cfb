"""A training step of 26 embedding tables through the adapter, against FBGEMM and PyTorch on the same cores.

A step is the lookup, the backward pass from a given upstream gradient, and the update.
The first argument names one of SECTIONS, and further ones choose among its rows by the start of their labels.
"""

import contextlib
import functools
import itertools
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import fbgemm_peer
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from harness import (
    alternate,
    check_equal,
    latency,
    lossd_server,
    milliseconds,
    print_comparison,
    print_heading,
    print_row,
)

import lossd.client.torch as remote
from lossd.cli.tables import MULTI_HOT, ONE_HOT, ROWS, WIDTH, batches, capped
from lossd.client import Uniform, connect

DISTINCT_BATCHES = 16  # in turn, so that a step does not find its rows in the caches
CHECKED_STEPS = 3
SECONDS_A_TURN = 0.15
THREADS = torch.get_num_threads()
KINDS = {
    each.__name__: each
    for each in (remote.RowWiseAdagrad, torch.optim.Adagrad, torch.optim.SGD, torch.optim.SparseAdam)
}
BATCHES = {"batch 256": (256, ONE_HOT), "2048": (2048, ONE_HOT), "2048, multi-hot": (2048, MULTI_HOT)}
TRANSPORTS = {"inprocess": "in process", "unix": "`unix:`", "tcp": "TCP"}


class Workload(NamedTuple):
    rows: list[int] = ROWS
    width: int = WIDTH
    uniform: bool = False
    optimizer: str = "RowWiseAdagrad"
    one_by_one: bool = False  # as modules look their tables up after `offload`
    against_pytorch: bool = False  # and its sparse gradients, in place of FBGEMM

    def settings(self):
        return {"lr": 0.01} | ({} if self.optimizer == "SGD" else {"eps": 1e-3})

    def data(self, size, lengths, seed=0):
        drawn = itertools.islice(batches(size, self.rows, lengths, uniform=self.uniform, seed=seed), DISTINCT_BATCHES)
        return [list(map(torch.from_numpy, ids)) for ids in drawn], torch.randn(size, len(self.rows) * self.width)


class PyTorchTables:
    """Resident or local."""

    def __init__(self, work, tables):
        self.tables, self._optimizer = tables, KINDS[work.optimizer](tables, **work.settings())
        self._one_by_one = work.one_by_one or not isinstance(tables[0], remote.Parameter)

    use_threads = staticmethod(torch.set_num_threads)

    def write(self, table, ids, values):
        self.tables[table].data[ids] = values

    def step(self, ids, upstream):
        if self._one_by_one:
            bags = [F.embedding_bag(*pair, mode="sum", sparse=True) for pair in zip(ids, self.tables, strict=True)]
            pooled = torch.cat(bags, 1)
        else:
            pooled = remote.embedding_bags(ids, self.tables)
        pooled.backward(upstream)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return pooled


def fbgemm_step(tables, batch, upstream):
    pooled = tables.forward(*batch)
    tables.backward(upstream)
    return pooled


def resident(work, client):
    drawn = [Uniform((height, work.width), -0.01, 0.01) for height in work.rows]
    return PyTorchTables(work, [remote.Parameter(str(n), each, client=client) for n, each in enumerate(drawn)])


def peer_for(work, transport):
    """Its name, its tables, its step, and how it wants a batch."""
    if work.against_pytorch:
        tables = PyTorchTables(work, [torch.rand(height, work.width).requires_grad_() for height in work.rows])
        return "PyTorch sparse", tables, tables.step, list
    name, kind = (
        ("FBGEMM behind RPC", fbgemm_peer.RemoteTables) if transport == "tcp" else ("FBGEMM", fbgemm_peer.Tables)
    )
    tables = kind(work.rows, work.width, work.optimizer, work.settings())
    return name, tables, functools.partial(fbgemm_step, tables), fbgemm_peer.packed


@contextlib.contextmanager
def client_on(transport):
    with contextlib.ExitStack() as stack:
        if transport == "inprocess":
            yield stack.enter_context(connect(transport, state_dir=stack.enter_context(tempfile.TemporaryDirectory())))
        else:
            yield stack.enter_context(connect(stack.enter_context(lossd_server(transport))[0]))


def in_turn(step, inputs, upstream):
    cycle = itertools.cycle(inputs)
    return lambda: step(next(cycle), upstream)


def turn_of(step, tables, threads):
    tables.use_threads(threads)
    return latency(step, SECONDS_A_TURN)


def compare(work, transport, label, rounds):
    with client_on(transport) as client:
        ours, (name, theirs, their_step, pack) = resident(work, client), peer_for(work, transport)
        for number, (batch, shape) in enumerate(BATCHES.items()):
            inputs, upstream = work.data(*shape)
            steps = in_turn(ours.step, inputs, upstream), in_turn(their_step, list(map(pack, inputs)), upstream)
            if not number:  # while neither has optimizer state
                for table, *ids in zip(itertools.count(), *inputs[:CHECKED_STEPS]):
                    theirs.write(table, rows := torch.cat(ids).unique(), ours.tables[table].get(rows=rows))
                for _ in range(CHECKED_STEPS):
                    check_equal(*[[step()] for step in steps])
            for step in steps * DISTINCT_BATCHES:
                step()
            own, *peers = alternate(
                functools.partial(turn_of, steps[0], ours, THREADS),
                *[functools.partial(turn_of, steps[1], theirs, threads) for threads in (1, THREADS)],
                rounds=rounds,
            )
            print_comparison(f"{label}{batch}, {TRANSPORTS[transport]}", name, own, min(peers, key=statistics.median))


def compare_all(variants, chosen, rounds=3):
    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    with fbgemm_peer.rpc_server(), torch.sparse.check_sparse_tensor_invariants(False):
        for (label, work), transport in itertools.product(variants.items(), TRANSPORTS):
            if label.startswith(chosen or ""):
                compare(work, transport, label and f"{label}, ", rounds)


def headline():
    compare_all({"": Workload()}, (), rounds=7)


def nearby(*chosen):
    variants = {
        "50,000 rows": Workload(rows=capped(50_000)),
        "3,000,000 rows": Workload(rows=capped(3_000_000)),
        "width 16": Workload(width=16),
        "width 128": Workload(width=128),
        "uniform ids": Workload(uniform=True),
    }
    compare_all(variants, chosen)


def others(*chosen):
    variants = {
        "Adagrad": Workload(optimizer="Adagrad"),
        "SGD": Workload(optimizer="SGD"),
        "SparseAdam": Workload(optimizer="SparseAdam", against_pytorch=True),  # FBGEMM has no Adam on the CPU
        "one by one": Workload(one_by_one=True),
        "offloaded Adagrad": Workload(optimizer="Adagrad", one_by_one=True, against_pytorch=True),
    }
    compare_all(variants, chosen)


def _rank(rank, world_size, port, address, results):
    torch.set_num_threads(1)  # as torchrun does
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    with connect(address) as client:
        tables = resident(work := Workload(), client)
        for shape in BATCHES.values():
            step, seconds = in_turn(tables.step, *work.data(*shape, seed=rank)), []
            for _ in range(4 * DISTINCT_BATCHES):
                started = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - started)
            if not rank:
                results.put(statistics.median(seconds[DISTINCT_BATCHES:]))
    distributed.destroy_process_group()


def ranks():
    print_heading("Work", "One rank", "Four ranks", "Four over one")
    for transport in "unix", "tcp":
        times = []
        for world_size in 1, 4:
            results = torch.multiprocessing.get_context("spawn").SimpleQueue()
            with lossd_server(transport) as (address, _):
                torch.multiprocessing.spawn(_rank, (world_size, fbgemm_peer.free_port(), address, results), world_size)
            times.append([results.get() for _ in BATCHES])
        for batch, one, four in zip(BATCHES, *times, strict=True):
            print_row(f"{batch}, {TRANSPORTS[transport]}", milliseconds(one), milliseconds(four), f"{four / one:.1f}")


SECTIONS = {each.__name__: each for each in (headline, nearby, others, ranks)}

if __name__ == "__main__":
    section, *labels = sys.argv[1:] or ["headline"]
    SECTIONS[section](*labels)
