"""Loss and gradient in float32: lossd against NVIDIA Triton and PyTorch. `make bench` runs it."""

import argparse
import functools
import importlib
import sys
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from harness import (
    alternate,
    as_torch,
    batch,
    check_equal,
    compiled,
    describe,
    latency,
    lossd_caller,
    lossd_server,
    print_against_best,
    print_comparison,
    print_heading,
    seconds_per_call,
    secured_client,
    training_caller,
)

import lossd.client.torch as remote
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


def compare_with_pytorch(shape, clients):
    """Through the adapter, with each of the clients, against the better of PyTorch's two forms."""
    logits, target = map(as_torch, batch(shape))
    functions = {work: functools.partial(remote.cross_entropy, client=client) for work, client in clients.items()}
    peers = {"PyTorch eager": F.cross_entropy, "`torch.compile`": compiled(F.cross_entropy)}
    calls = {
        name: functools.partial(training_caller(function), logits.detach().requires_grad_(), target)
        for name, function in (functions | peers).items()
    }
    for call in calls.values():
        check_equal(call(), calls["PyTorch eager"]())
    times = dict(zip(calls, alternate(*[functools.partial(latency, call) for call in calls.values()]), strict=True))
    for work in clients:
        print_against_best(f"{describe(shape)}, {work}", times[work], {name: times[name] for name in peers})


def against_pytorch(shapes):
    with connect("inprocess") as inside, lossd_server("unix") as (address, _), connect(address) as beside:
        for shape in shapes["tiny"] + shapes["medium"]:
            compare_with_pytorch(shape, {"in process": inside})
        for shape in shapes["large"]:
            compare_with_pytorch(shape, {"in process": inside, "`unix:`": beside})
            logits, target = batch(shape)
            calls = (
                functools.partial(inside.cross_entropy, logits, target),
                functools.partial(np.copyto, logits.copy(), logits),
            )
            times = alternate(*[functools.partial(latency, call) for call in calls])
            print_comparison(f"{describe(shape)}, in process", "one copy of the array", *times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton-peer", type=Path, help="the folder of triton_peer.py")
    parser.add_argument("--triton-venv", type=Path, help="the environment that its setup-triton made")
    parser.add_argument("--nearby", action="store_true", help="also time two nearby shapes for each row")
    arguments = parser.parse_args()
    shapes = {kind: each if arguments.nearby else each[:1] for kind, each in SHAPES.items()}

    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    against_pytorch(shapes)
    if arguments.triton_peer:
        sys.path.append(str(arguments.triton_peer))
        against_triton(shapes, importlib.import_module("triton_peer"), arguments.triton_venv.absolute())


if __name__ == "__main__":
    main()
