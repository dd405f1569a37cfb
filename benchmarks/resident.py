"""A table and a head on a server, through the SDK over TCP, against PyTorch in process on the same cores."""

import functools
import sys

import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    alternate,
    compare_steps,
    latency,
    lossd_server,
    print_comparison,
    print_heading,
    resident_bytes,
    seconds_per_call,
)

import lossd.client.torch as remote
from lossd.client import Normal, connect

CALLERS = 16


def head_problem(rows, width, classes):
    torch.manual_seed(0)
    return torch.randn(rows, width), torch.randn(classes, width) / width**0.5, torch.randint(classes, (rows,))


def bags(client, height, width, count, length):
    indices, upstream = torch.randint(height, (count, length)), torch.randn(count, width)

    def loss(ops, table, sparse=True):
        return (ops.embedding_bag(indices, table, mode="sum", sparse=sparse) * upstream).sum()

    peers = {
        "PyTorch sparse": (functools.partial(loss, F), {}),
        "PyTorch dense, fused": (functools.partial(loss, F, sparse=False), {"fused": True}),
    }
    work, table = f"bags, backward and Adagrad, {count} of {length} in {height:,}×{width}", torch.randn(height, width)
    compare_steps(client, work, table, functools.partial(loss, remote), peers, torch.optim.Adagrad, lr=0.1)


def crowd(client, rows, width, classes):
    hidden, weight, target = head_problem(rows, width, classes)
    call = functools.partial(client.linear_cross_entropy, hidden, client.put("head", weight, exists="replace"), target)
    times = alternate(lambda: seconds_per_call([call] * CALLERS), lambda: latency(call), rounds=3)
    print_comparison(f"{CALLERS} callers of {rows} rows on {classes:,}×{width}", "lossd, one at a time", *times)


def scratch(rows, width, classes):
    with lossd_server("tcp") as (address, pid), connect(address) as client:
        idle = resident_bytes(pid, "VmRSS")
        head, rng = client.put("head", Normal((classes, width), std=0.1), trainable=True), np.random.default_rng(0)
        call = {"linear_weight": head, "target": rng.integers(classes, size=rows)}
        hidden = rng.standard_normal((rows, width), np.float32)
        normalizer = client.linear_cross_entropy(hidden, outputs="normalizer", **call).normalizer
        client.accumulate("linear_cross_entropy", 1.0, input=hidden, normalizer=normalizer, **call)
        client.step(head, "adamw")
        beyond = resident_bytes(pid, "VmHWM") - idle - head.nbytes
    print(
        f"\nAn AdamW step on {rows} rows against {classes:,}×{width} ({4 * rows * classes / 1e9:.0f} GB "
        "of logits) took "
        f"{beyond / 1e6:.0f} MB beyond the idle server and the head's {head.nbytes / 1e6:.0f} MB."
    )


CASES = [
    (crowd, 8, 768, 50_257),
    (bags, 1_000_000, 64, 4096, 32),
]

if __name__ == "__main__":
    chosen = sys.argv[1:] or [case.__name__ for case, *_ in CASES] + ["scratch"]
    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    with lossd_server("tcp") as (address, _), connect(address) as client:
        for case, *sizes in CASES:
            if case.__name__ in chosen:
                case(client, *sizes)
    if "scratch" in chosen:
        scratch(4096, 64, 2_000_000)
