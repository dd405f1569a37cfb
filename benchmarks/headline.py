"""Loss and gradient in float32: lossd against NVIDIA Triton and PyTorch. `make bench` runs it."""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    alternate,
    batch,
    check_equal,
    describe,
    latency,
    lossd_caller,
    lossd_server,
    print_comparison,
    print_heading,
    seconds_per_call,
    secured_client,
    torch_caller,
)
from in_process import Kernels

from lossd.client import connect

# The first shape of each kind is the headline's; `--nearby` adds the others.
SHAPES = {
    "tiny": [(32, 10), (17, 7), (64, 21)],
    "medium": [(256, 1000), (190, 1203), (384, 777)],
    "large": [(512, 32000), (300, 50257), (1000, 21128)],
    "crowd": [(32, 100), (24, 151), (50, 64)],
}
CALLERS = 16


def compare(work, peer, shape, ours, theirs):
    inputs = batch(shape)
    check_equal(ours(*inputs), theirs(*inputs))
    times = alternate(lambda: latency(lambda: ours(*inputs)), lambda: latency(lambda: theirs(*inputs)))
    print_comparison(f"{describe(shape)}, {work}", peer, *times)


def compare_crowds(shape, client, triton, address):
    """lossd's threads share a client. Triton's have one each, since its client is not thread-safe."""
    inputs = batch(shape)
    ours = [functools.partial(lossd_caller(client), *inputs)] * CALLERS
    theirs = [functools.partial(triton.wire_caller(address), *inputs) for _ in range(CALLERS)]
    check_equal(ours[0](), theirs[0]())
    times = alternate(lambda: seconds_per_call(ours), lambda: seconds_per_call(theirs))
    print_comparison(f"{CALLERS} threads of {describe(shape)}, TCP", "Triton", *times)


def against_triton(shapes, triton, venv):
    with triton.serve(venv) as peer:
        with lossd_server("tcp") as (address, _), connect(address) as client:
            for shape in shapes["tiny"] + shapes["medium"] + shapes["large"]:
                compare("TCP", "Triton", shape, lossd_caller(client), triton.wire_caller(peer))
            for shape in shapes["crowd"]:
                compare_crowds(shape, client, triton, peer)
        with secured_client() as client:
            for shape in shapes["tiny"] + shapes["medium"] + shapes["large"]:
                compare("TLS and a token", "Triton in the clear", shape, lossd_caller(client), triton.wire_caller(peer))
        with lossd_server("unix") as (address, _), connect(address) as client:
            for shape in shapes["large"]:
                with triton.shared_memory_caller(peer, 4 * shape[0] * shape[1]) as theirs:
                    compare("`unix:`", "Triton's shared memory", shape, lossd_caller(client), theirs)


def against_eager(shapes):
    with lossd_server("unix") as (address, _), connect(address) as client:
        for shape in shapes["large"]:
            compare("`unix:`", "PyTorch eager in process", shape, lossd_caller(client), torch_caller())


def kernel_alone(shapes):
    kernel, compiled = lossd_caller(Kernels()), torch_caller(torch.compile(F.cross_entropy, dynamic=False))
    for shape in shapes["large"]:
        compare("the kernel alone", "`torch.compile`", shape, kernel, compiled)
        logits, target = batch(shape)
        contenders = functools.partial(kernel, logits, target), functools.partial(np.copyto, logits.copy(), logits)
        times = alternate(*[functools.partial(latency, call) for call in contenders])
        print_comparison(f"{describe(shape)}, the kernel alone", "one copy of the array", *times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton-peer", type=Path, help="the folder of triton_peer.py")
    parser.add_argument("--triton-venv", type=Path, help="the environment that its setup-triton made")
    parser.add_argument("--nearby", action="store_true", help="also time two nearby shapes for each row")
    arguments = parser.parse_args()
    shapes = {kind: each if arguments.nearby else each[:1] for kind, each in SHAPES.items()}

    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    if arguments.triton_peer:
        sys.path.append(str(arguments.triton_peer))
        against_triton(shapes, importlib.import_module("triton_peer"), arguments.triton_venv.absolute())
    against_eager(shapes)
    kernel_alone(shapes)


if __name__ == "__main__":
    main()
