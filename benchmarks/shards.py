"""What shards gain and cost. They share this machine's cores, so each one's CPU time stands for a host of its own.

The first argument names one of SECTIONS. After `torchrec`, further ones choose among BATCHES.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import fbgemm_peer
import numpy as np
import psutil
import torch
import torch.distributed as distributed
import torch.nn.functional as F
import torchrec_peer
from harness import (
    alternate,
    check_equal,
    lossd_server,
    milliseconds,
    print_against_best,
    print_heading,
    print_row,
    resident_bytes,
)
from tables import BATCHES, CHECKED_STEPS, DISTINCT_BATCHES, Workload, in_turn, resident

import lossd.client.torch as remote
from lossd.cli.tables import MULTI_HOT, ROWS, WIDTH, batches, put_tables, train_step
from lossd.client import Normal, connect

COUNTS = 1, 2, 4, 8
BATCH = 2048
GIB = 2**30


@contextlib.contextmanager
def sharded(count, *options):
    """Fresh servers on TCP, with one compute thread each. Yields their addresses and processes."""
    flags = [("--shard", f"{index}/{count}", "--threads", "1", *options) for index in range(count)]
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        started = pool.map(stack.enter_context, [lossd_server("tcp", options=each) for each in flags])
        addresses, pids = zip(*started, strict=True)
        yield addresses, list(map(psutil.Process, pids))


def capacity():
    """The rows that it has trained must equal those of local training."""
    print_heading("Servers", "Table", "A server's peak memory")
    rows, upstream = int(3.4 * GIB) // (4 * WIDTH), np.random.default_rng(0).standard_normal((BATCH, WIDTH), np.float32)
    inputs = list(itertools.islice(batches(BATCH, [rows], [20]), 4 * DISTINCT_BATCHES))
    used = np.unique(inputs)
    with sharded(4, "--memory-limit", "1GiB") as (addresses, servers), connect(shards=addresses) as client:
        tables = put_tables(client, [rows], WIDTH)
        local = torch.tensor(client.get(tables[0], rows=used), requires_grad=True)
        for ids in inputs:
            train_step(client, tables, ids, upstream)
        optimizer = remote.RowWiseAdagrad([local])
        for (ids,) in inputs:
            places = torch.from_numpy(np.searchsorted(used, ids))
            F.embedding_bag(places, local, mode="sum", sparse=True).backward(torch.from_numpy(upstream))
            optimizer.step()
            optimizer.zero_grad()
        check_equal([client.get(tables[0], rows=used)], [local])
        peak = max(resident_bytes(each.pid, "VmHWM") for each in servers)
    print_row("4 of 1 GiB", f"{rows:,}×{WIDTH}, 3.4 GiB", f"{peak / GIB:.2f} GiB")


class Cost(NamedTuple):
    """Of a step, in CPU time."""

    busiest: float
    event_loop: float  # of the busiest shard
    client: float
    nbytes: float  # both ways, with TCP's own


def cost_of(step, servers, steps):
    def cpu_times(server):
        (main,) = [each for each in server.threads() if each.id == server.pid]
        return sum(server.cpu_times()[:2]), main.user_time + main.system_time

    def readings():
        loopback = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([*map(cpu_times, servers), (time.process_time(), loopback)])

    for _ in range(max(1, steps // 3)):
        step()
    before = readings()
    for _ in range(steps):
        step()
    *shards, others = ((readings() - before) / steps).tolist()
    return Cost(*max(shards), *others)


def table_step(client):
    drawn = itertools.islice(batches(BATCH, ROWS, MULTI_HOT, by_frequency=True), DISTINCT_BATCHES)
    inputs = [list(map(torch.from_numpy, ids)) for ids in drawn]
    return in_turn(resident(Workload(), client).step, inputs, torch.randn(BATCH, len(ROWS) * WIDTH))


def head_step(classes, client):
    weight = remote.Parameter(f"head of {classes}", Normal((classes, 128), std=0.02), client=client)
    hidden, target = torch.randn(512, 128, requires_grad=True), torch.randint(classes, (512,))
    optimizer = torch.optim.AdamW([weight])

    def step():
        remote.linear_cross_entropy(hidden, weight, target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


WORKS = {  # what makes each one's step for a client, and how many of those to measure
    f"26 tables, {BATCH} multi-hot": (table_step, 3 * DISTINCT_BATCHES),
    "head, 512×128 by 25,000": (functools.partial(head_step, 25_000), 12),
    "head, 512×128 by 100,000": (functools.partial(head_step, 100_000), 6),
}


def scaling():
    print_heading("Work", "Shards", "Busiest shard", "Of one server's", "Its event loop", "Client", "Bytes")
    torch.set_num_threads(1)  # or idle threads would spin
    alone = {}
    for count in COUNTS:
        with sharded(count) as (addresses, servers), connect(shards=addresses) as client:
            for work, (prepare, steps) in WORKS.items():
                cost = cost_of(prepare(client), servers, steps)
                busiest, event_loop, own = map(milliseconds, cost[:3])
                share = cost.busiest / alone.setdefault(work, cost.busiest)
                print_row(work, str(count), busiest, f"{share:.2f}", event_loop, own, f"{cost.nbytes / 1e6:.1f} MB")


def timed_by_all_ranks(step, steps):
    distributed.barrier()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    distributed.barrier()
    return (time.perf_counter() - started) / steps


def compare(work, clients, batch, size, lengths):
    """TorchRec's plan depends on the bags' lengths, so each batch has new tables."""
    ours = {transport: resident(work, client) for transport, client in clients.items()}
    peers = {
        name: torchrec_peer.Tables(ROWS, WIDTH, lengths, name, work.settings()) for name in torchrec_peer.SHARDINGS
    }
    of_ranks = [work.data(size, lengths, seed=rank) for rank in range(2)]
    inputs, upstream = of_ranks[distributed.get_rank()]
    packed = list(map(torchrec_peer.packed, inputs))
    steps = [in_turn(each.step, inputs, upstream) for each in ours.values()]
    steps += [in_turn(each.step, packed, each.in_own_order(upstream)) for each in peers.values()]

    for table, *ids in zip(itertools.count(), *[ids for each, _ in of_ranks for ids in each[:CHECKED_STEPS]]):
        for peer in peers.values():
            peer.write(table, rows := torch.cat(ids).unique(), ours["TCP"].tables[table].get(rows=rows))
    for _ in range(CHECKED_STEPS):
        near, *others = [step() for step in steps]
        check_equal([near, *[peer.in_own_order(near) for peer in peers.values()]], others)

    times = alternate(*[functools.partial(timed_by_all_ranks, step, DISTINCT_BATCHES) for step in steps], rounds=5)
    theirs = {f"TorchRec, {name}": each for name, each in zip(peers, times[len(ours) :], strict=True)}
    for transport, mine in zip(ours, times, strict=False):
        if not distributed.get_rank():
            print_against_best(f"{batch}, {transport}", mine, theirs)


def _rank(rank, port, addresses, chosen):
    torch.set_num_threads(1)  # as torchrun does
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    with (
        tempfile.TemporaryDirectory() as folder,
        remote.start_shards(per_node=2, state_dir=folder) as near,
        connect(shards=addresses) as far,
    ):
        for batch in chosen or BATCHES:
            compare(Workload(), {"`unix:`": near, "TCP": far}, batch, *BATCHES[batch])
            distributed.barrier()
            for client in (near, far) if not rank else ():
                for table in client.list_parameters().values():
                    client.delete(table)
            distributed.barrier()
    distributed.destroy_process_group()


def torchrec(*chosen):
    print_heading("Each of two ranks", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    with sharded(2) as (addresses, _):
        torch.multiprocessing.spawn(_rank, (fbgemm_peer.free_port(), addresses, chosen), 2)


SECTIONS = {each.__name__: each for each in (capacity, scaling, torchrec)}

if __name__ == "__main__":
    with torch.sparse.check_sparse_tensor_invariants(False):
        for section in sys.argv[1:2] or SECTIONS:
            SECTIONS[section](*sys.argv[2:])
