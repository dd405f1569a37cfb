"""What the benchmarks share: servers, inputs, and timing that alternates between contenders."""

import contextlib
import ctypes
import functools
import json
import os
import platform
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import trustme

import lossd.client.torch as remote
from lossd.client import TLS, connect
from lossd.server.app.settings import usable_cpus

ROUNDS = 7
SECONDS_A_TURN = 0.4

# With glibc's defaults most of PyTorch's time on large tensors is page faults, which its tuning guide removes.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_peers():
    """Give this process and the peers that it starts that allocator. lossd's servers keep their defaults."""
    libc = ctypes.CDLL(None)
    assert libc.mallopt(_M_MMAP_MAX, 0) == libc.mallopt(_M_TRIM_THRESHOLD, -1) == 1
    os.environ.update(TUNED_ALLOCATOR)


tune_peers()


def compiled(function):
    """For fixed shapes, which is its fastest form."""
    torch.compiler.reset()  # or after a few shapes it would fall back to eager mode
    return torch.compile(function, dynamic=False)


@contextlib.contextmanager
def lossd_server(transport, device="cpu", options=(), prelude=""):
    """A fresh server with default settings on "tcp" or "unix". Yields its address and process id."""
    with tempfile.TemporaryDirectory() as folder:
        listen = f"unix:{folder}/socket" if transport == "unix" else "127.0.0.1:0"
        flags = [
            "--state-dir",
            folder,
            "--listen",
            listen,
            "--metrics",
            "127.0.0.1:0",
            "--log-level",
            "warning",
            "--device",
            device,
        ]
        with subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"{prelude}\nfrom lossd.cli.__main__ import main\nmain()",
                "serve",
                *flags,
                *options,
            ],
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name not in TUNED_ALLOCATOR},
        ) as process:
            try:
                yield json.loads(process.stdout.readline())["listen"], process.pid
            finally:
                process.kill()  # or it would save what was trained


@contextlib.contextmanager
def secured_client():
    """A client of a fresh server, with TLS and a token between them."""
    authority, token = trustme.CA(), secrets.token_urlsafe()
    identity = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    with (
        authority.cert_pem.tempfile() as ca,
        identity.tempfile() as both,
        trustme.Blob(token.encode()).tempfile() as tokens,
    ):
        options = ["--tls-cert", both, "--tls-key", both, "--token-file", tokens]
        with (
            lossd_server("tcp", options=options) as (address, _),
            connect(address, tls=TLS(ca=ca), token=token) as client,
        ):
            yield client


def resident_bytes(pid, field):
    (line,) = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)]
    return 1024 * int(line.split()[1])


def batch(shape, dtype="float32"):
    """Logits with their classes on axis 1, and labels."""
    rng = np.random.default_rng(0)
    logits = (3 * rng.standard_normal(shape, np.float32)).astype(dtype)
    return logits, rng.integers(shape[1], size=(shape[0], *shape[2:]))


def as_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def lossd_caller(client, **options):
    """Each row's loss and the gradient of their sum, which is the job that the Triton peer does."""

    def call(logits, target):
        out = client.cross_entropy(logits, target, reduction="none", **options)
        return out["loss"], out["grad"]

    return call


def training_caller(loss_function):
    """The mean loss and its gradient, as a training script asks for them."""

    def call(logits, target):
        logits.grad = None
        loss = loss_function(logits, target)
        loss.backward()
        return loss, logits.grad

    return call


def check_equal(ours, theirs, tolerance=1e-4):
    for mine, other in zip(ours, theirs, strict=True):
        mine, other = (
            each.detach().float().numpy() if isinstance(each, torch.Tensor) else each for each in (mine, other)
        )
        slack = tolerance / 10 * max(1, np.abs(other).max())
        np.testing.assert_allclose(mine.astype(np.float32), other, rtol=tolerance, atol=slack)


def latency(call, turn=SECONDS_A_TURN):
    """The median seconds of calls made one after another for a turn."""
    seconds, ends = [], time.perf_counter() + turn
    while len(seconds) < 2 or time.perf_counter() < ends:
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def seconds_per_call(calls):
    """The inverse of the throughput of one thread for each of `calls`."""

    def work(call):
        count = 0
        while time.perf_counter() < started + 2 * SECONDS_A_TURN:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as pool:
        started = time.perf_counter()
        total = sum(pool.map(work, calls))
        return (time.perf_counter() - started) / total


def alternate(*measures, rounds=ROUNDS):
    """Each measure's results over rounds in which they take turns, after one round to warm up."""
    results = [[] for _ in measures]
    for _ in range(1 + rounds):
        for each, measure in zip(results, measures, strict=True):
            time.sleep(0.1)  # lets the last contender's spinning threads go to sleep
            each.append(measure())
    return [each[1:] for each in results]


def print_heading(*columns):
    cpu = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    print(f"\n{usable_cpus()} cores of {cpu[0] if cpu else platform.machine()}, PyTorch {torch.__version__}\n")
    print_row(*columns)
    print(f"{'|---' * len(columns)}|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds):
    return f"{float(f'{1000 * seconds:.3g}'):,g} ms"


def print_comparison(work, peer, ours, theirs):
    ratios = [other / mine for mine, other in zip(ours, theirs, strict=True)]
    times = [milliseconds(statistics.median(seconds)) for seconds in (ours, theirs)]
    print_row(work, peer, *times, f"{statistics.median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})")


def print_against_best(work, ours, peers):
    """`peers` has the times of each form of the peer, by name."""
    best = min(peers, key=lambda name: statistics.median(peers[name]))
    print_comparison(work, best, ours, peers[best])


def once(call):
    """For calls that take long, or that change what the next one finds."""
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def compare_steps(client, work, initial, ours, peers, kind, **options):
    """`ours` is a loss of the parameter. Each peer has one, and the further options of its optimizer."""

    def stepper(loss, parameter, optimizer):
        def step():
            loss(parameter).backward()
            optimizer.step()
            optimizer.zero_grad()

        return functools.partial(once, step)

    resident = remote.Parameter("trained", initial, exists="replace", client=client)
    steps = [stepper(ours, resident, remote.Optimizer(None, [{"params": resident, "algorithm": kind, **options}]))]
    for loss, further in peers.values():
        local = initial.clone().requires_grad_()
        steps.append(stepper(loss, local, kind([local], **options, **further)))
    with torch.sparse.check_sparse_tensor_invariants(False):
        mine, *others = alternate(*steps, rounds=5)
    check_equal([client.get("trained")], [local], tolerance=1e-3)
    resident.delete()
    print_against_best(work, mine, dict(zip(peers, others, strict=True)))


def describe(shape):
    return "×".join(map(str, shape))
