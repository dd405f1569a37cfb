"""Every op, forward and backward, in every float type, through each interface, at sizes drawn at random.

It prints PyTorch's time in process over lossd's, worst first, and then a summary. From the medium size on, PyTorch's
is the better of eager mode and `torch.compile`.
"""

import argparse
import contextlib
import itertools
import re
import secrets
import statistics
import sys
import time
import zlib

import grpc
import interfaces
import numpy as np
from harness import compiled, describe, lossd_server, milliseconds, print_heading, print_row
from workloads import WORKLOADS, Draw

from lossd.client import connect

SIZES = {"small": (4e3, 64e3), "medium": (0.5e6, 4e6), "large": (32 * 2**20, 80e6)}  # bytes of the largest tensor
TYPES = "float32", "float64", "float16", "bfloat16"
INTERFACES = "inprocess", "unix", "tcp", "adapter", "stubs"
FAMILIES = {
    **{f"`{op}`": op for op in ("cross_entropy", "log_softmax", "nll_loss", "linear_cross_entropy", "linear_top_k")},
    "`embedding` and `embedding_bag`": "embedding",
    "`one_hot`": "one_hot",
    "activations, padding and blocks": r"\w*relu|pad|\w+_nd",
    "convolutions": r"\w*conv2d",
}
ROUNDS, SECONDS_A_TURN, SECONDS_A_CONTENDER = 3, 0.04, 1.0


def race(calls, dtype):
    """The median seconds of each call, in turns. The first call is the peer, whose results the others must match."""
    seconds, expected = {name: [] for name in calls}, None
    for turn in range(1 + ROUNDS):
        for name, call in calls.items():
            if sum(seconds[name]) > SECONDS_A_CONTENDER:
                continue
            time.sleep(0.02)  # lets PyTorch's spinning threads go to sleep
            ends = time.perf_counter() + SECONDS_A_TURN
            while (started := time.perf_counter()) < ends:
                results = None  # so that their memory can be used again
                results = call()
                taken = time.perf_counter() - started
                if turn or taken > SECONDS_A_CONTENDER:  # beside which a warm-up does not matter
                    seconds[name].append(taken)
            if not turn:
                expected = expected or results
                interfaces.check_alike(results, expected, dtype)
    return {name: statistics.median(each) for name, each in seconds.items()}


@contextlib.contextmanager
def contenders():
    """Yields the client on the Unix socket, and what makes each interface's call of a workload."""
    with (
        lossd_server("tcp") as (address, _),
        lossd_server("unix") as (socket, _),
        connect(address) as by_tcp,
        connect(socket) as by_socket,
        connect("inprocess") as inside,
        grpc.insecure_channel(
            address, [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        yield (
            by_socket,
            {
                "inprocess": lambda *work: interfaces.sdk(inside, *work),
                "unix": lambda *work: interfaces.sdk(by_socket, *work),
                "tcp": lambda *work: interfaces.sdk(by_tcp, *work),
                "adapter": lambda *work: interfaces.adapter(by_socket, *work),
                "stubs": lambda *work: interfaces.stubs(channel, *work),
            },
        )


def draw_work(client, name, rng, nbytes, dtype, times=1):
    draw = Draw(rng, int(nbytes), dtype, times)
    work = WORKLOADS[name](draw)
    output = client.infer_shape(work.op, **work.inputs, **work.attributes).output
    return work, np.ones(output.shape) if "reduction" in work.attributes else draw.normal(*output.shape)


def measure(arguments):
    """Yields a ratio, a size and a row of the table for each interface."""
    with contenders() as (client, makers):
        names = [name for name in WORKLOADS if re.search(arguments.only, name)]
        for name, size, dtype in itertools.product(names, arguments.sizes, arguments.types):
            rng = np.random.default_rng([arguments.seed, zlib.crc32(f"{name} {size} {dtype}".encode())])
            work, upstream = draw_work(client, name, rng, np.exp(rng.uniform(*np.log(SIZES[size]))), dtype)
            calls = {each: makers[each](work, upstream) for each in arguments.interfaces}
            peers = {"eager": work.peer} | ({} if size == "small" else {"compiled": compiled(work.peer)})
            peer_calls = {form: interfaces.pytorch(work, upstream, peer) for form, peer in peers.items()}
            for call in peer_calls.values():
                call()  # which compiles
            seconds = race(peer_calls | calls, dtype)
            seconds["peer"] = min(seconds[form] for form in peers)
            shapes = " by ".join(describe(work.inputs[each].shape) for each in work.learns or ["input"])
            stride = ", stride 2" * (work.attributes.get("stride") == 2)
            for interface in calls:
                ratio = seconds["peer"] / seconds[interface]
                times = map(milliseconds, (seconds[interface], seconds["peer"]))
                row = name, shapes + stride, dtype, interface, *times, f"{ratio:.2f}×"
                print(*row, sep="  ", file=sys.stderr)
                yield ratio, size, row


def print_summary(results, arguments):
    def cells(chosen, statistic):
        by_interface = [[ratio for ratio, _, row in chosen if row[3] == each] for each in arguments.interfaces]
        return map(statistic, by_interface)

    print_heading("Median", *arguments.interfaces)
    for size in arguments.sizes:
        print_row(
            size,
            *cells([each for each in results if each[1] == size], lambda ratios: f"{statistics.median(ratios):.2f}×"),
        )
    print_heading("Large, worst and median", *arguments.interfaces)
    for family, pattern in FAMILIES.items():
        if chosen := [each for each in results if each[1] == "large" and re.match(pattern, each[2][0])]:
            print_row(family, *cells(chosen, lambda ratios: f"{min(ratios):.2f}× and {statistics.median(ratios):.2f}×"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="new sizes are drawn by default")
    for flag, choices in ("--sizes", list(SIZES)), ("--types", TYPES), ("--interfaces", INTERFACES):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}", flush=True)
    rows = sorted(measure(arguments))
    print_heading("Work", "Shape", "Type", "Interface", "lossd", "PyTorch", "Ratio")
    for _, _, row in rows:
        print_row(*row)
    print_summary(rows, arguments)
