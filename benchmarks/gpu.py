"""The CUDA back end against its targets, on GPU 0. Exits with 1 if one is missed. `make gpu-check` runs it."""

import statistics
import sys
import time

import cupy
import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    alternate,
    as_torch,
    batch,
    check_equal,
    describe,
    lossd_caller,
    lossd_server,
    print_heading,
    print_row,
)

from lossd.client import connect
from lossd.server import Settings
from lossd.server.kernels import Launch, SoftmaxOptions
from lossd.server.kernels.cuda import CudaBackend
from lossd.server.ops.loss.softmax import row_softmax

DEVICE = "cuda"
KERNEL_SHAPES = (8192, 128_256), (16_384, 50_257)
REQUESTS, REQUEST_SHAPE = 256, (32, 1000)
CALL_SHAPE = 2048, 50_257
HEAD_ROWS, HEAD_SHAPE = 8192, (128_256, 4096)
CALLS_A_TURN = 5

NUMPY_TYPES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float32: np.float32, torch.int64: np.int64}
missed = []


def as_cupy(tensor):
    """The memory of a contiguous tensor, as the kernel's (outer, classes, inner)."""
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor)
    shape = len(tensor), tensor[0].numel(), 1
    return cupy.ndarray(shape, NUMPY_TYPES[tensor.dtype], cupy.cuda.MemoryPointer(memory, 0))


def timed(call):
    """A measure for `alternate`. The first call wakes the device, which has idled since the last contender."""

    def measure():
        call()
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS_A_TURN):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / CALLS_A_TURN

    return measure


def compare(work, ours, peers):
    """`peers` maps a name to a call, and to the least that its time over ours may be, if there is a target."""
    mine, *others = alternate(timed(ours), *[timed(call) for call, _ in peers.values()], rounds=5)
    for (peer, (_, target)), theirs in zip(peers.items(), others, strict=True):
        ratio = statistics.median(other / own for own, other in zip(mine, theirs, strict=True))
        verdict = "" if target is None else f"{target:.2f}×, {'met' if ratio >= target else 'MISSED'}"
        if target is not None and ratio < target:
            missed.append(f"{work} against {peer}")
        times = [f"{1000 * statistics.median(seconds):.3g} ms" for seconds in (mine, theirs)]
        print_row(work, peer, *times, f"{ratio:.2f}×", verdict)


def device_problem(shape, dtype):
    """The kernel's arrays for the mean loss and its gradient, as tensors."""
    rows, classes = shape
    logits = torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE).mul_(3)
    return {
        "logits": logits,
        "labels": torch.randint(classes, (rows,), device=DEVICE),
        "scale": torch.full((rows,), 1 / rows, device=DEVICE),
        "loss": torch.empty(rows, device=DEVICE),
        "grad": torch.empty_like(logits),
    }


def kernel_call(backend, tensors):
    arrays = {name: as_cupy(tensor) for name, tensor in tensors.items()}
    return lambda: backend.row_softmax(SoftmaxOptions(), **arrays)


def autograd_call(loss_function, logits, labels):
    def call():
        leaf = logits.detach().requires_grad_()
        return torch.autograd.grad(loss_function(leaf, labels), leaf)

    return call


def check_kernel(tensors):
    """On the first rows and the last, whose offsets pass 32 bits."""
    for rows in np.s_[:64], np.s_[-64:]:
        leaf = tensors["logits"][rows].double().requires_grad_()
        loss = F.cross_entropy(leaf, tensors["labels"][rows], reduction="none")
        loss.backward(tensors["scale"][rows].double())
        torch.testing.assert_close(tensors["loss"][rows].double(), loss.detach(), rtol=1e-5, atol=1e-6)
        rounding = torch.finfo(tensors["grad"].dtype).eps / 2
        torch.testing.assert_close(tensors["grad"][rows].double(), leaf.grad, rtol=rounding + 1e-5, atol=1e-30)


def mean_loss(logits, labels):
    return F.cross_entropy(logits, labels)


def working_peers(work, logits, labels):
    """The fused kernels. One that cannot run here counts as a miss, and leaves the other rows to be measured."""

    def compiled():
        return autograd_call(torch.compile(mean_loss, dynamic=False), logits, labels)

    def liger():
        from liger_kernel.transformers import LigerCrossEntropyLoss

        return autograd_call(LigerCrossEntropyLoss(), logits.clone(), labels)  # it writes over its input

    for name, make in ("torch.compile", compiled), ("Liger", liger):
        try:
            call = make()
            call()
        except Exception as error:
            missed.append(f"{work} against {name}, which does not run: {error!r}")
        else:
            yield name, (call, 1.0)


def kernel(backend, shape, dtype):
    work, tensors = f"the kernel, {describe(shape)} {dtype}", device_problem(shape, dtype)
    logits, labels, ours = tensors["logits"], tensors["labels"], kernel_call(backend, tensors)
    ours()
    check_kernel(tensors)
    peers = {
        "a device copy": (lambda: tensors["grad"].copy_(logits), 0.85),
        "PyTorch eager": (autograd_call(mean_loss, logits, labels), 2.0),
    }
    compare(work, ours, peers | dict(working_peers(work, logits, labels)))


def small_requests(backend, dtype):
    work, (rows, classes) = f"{REQUESTS} requests of {describe(REQUEST_SHAPE)} {dtype}", REQUEST_SHAPE
    tensors = device_problem((REQUESTS * rows, classes), dtype)
    parts = [{name: each[at : at + rows] for name, each in tensors.items()} for at in range(0, REQUESTS * rows, rows)]
    calls = [kernel_call(backend, part) for part in parts]
    compare(work, kernel_call(backend, tensors), {"a launch each": (lambda: [call() for call in calls], 5.0)})
    check_kernel(tensors)

    def launch():
        logits, labels = batch((rows, classes, 1), dtype)
        reads = {"logits": logits, "labels": labels[:, None], "scale": np.ones((rows, 1, 1), "float32")}
        writes = {"grad": np.empty_like(logits), "loss": np.empty_like(reads["scale"])}
        return Launch(row_softmax, SoftmaxOptions(), reads, writes, {}, rows)

    launches = [launch() for _ in range(REQUESTS)]
    one_by_one = {"a run each": (lambda: [backend.run([each]) for each in launches], None)}
    compare(f"{work}, with their copies", lambda: backend.run(launches), one_by_one)


def round_trip(host):
    on_device, back = torch.empty_like(host, device=DEVICE), torch.empty_like(host, pin_memory=host.is_pinned())
    return lambda: back.copy_(on_device.copy_(host))


def whole_call(client, dtype):
    logits, target = batch(CALL_SHAPE, dtype)
    call, host = lossd_caller(client), as_torch(logits)
    expected = F.cross_entropy(host[-64:].double(), as_torch(target)[-64:], reduction="none")
    check_equal([call(logits, target)[0][-64:]], [expected])
    peers = {
        "copying the caller's array in and out": (round_trip(host), 1 / 1.5),
        "copying pinned memory in and out": (round_trip(host.pin_memory()), None),
    }
    compare(f"a call on unix:, {describe(CALL_SHAPE)} {dtype}", lambda: call(logits, target), peers)


def on_host(tensor):
    return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def frozen_head(client):
    """The loss and the hidden states' gradient, against their two matrix products alone."""
    classes, width = HEAD_SHAPE
    weight = torch.randn(HEAD_SHAPE, dtype=torch.bfloat16, device=DEVICE).mul_(width**-0.5)
    hidden = torch.randn(HEAD_ROWS, width, dtype=torch.bfloat16, device=DEVICE)
    labels = torch.randint(classes, (HEAD_ROWS,), device=DEVICE)
    arguments = on_host(hidden), client.put("head", on_host(weight)), labels.cpu().numpy()

    def call():
        return client.linear_cross_entropy(*arguments, reduction="none")

    out, leaf = call(), hidden[-64:].float().requires_grad_()
    loss = F.cross_entropy(leaf @ weight.float().T, labels[-64:], reduction="none")
    loss.sum().backward()
    check_equal([out.loss[-64:]], [loss.detach().cpu()])
    check_equal([out.grad[-64:]], [leaf.grad.cpu()], tolerance=torch.finfo(torch.bfloat16).eps)
    peers = {"its two matrix products": (lambda: hidden @ weight.T @ weight, 0.85)}
    compare(f"a frozen head on unix:, {HEAD_ROWS}×{width} by {classes} bfloat16", call, peers)


def main():
    backend = CudaBackend(cupy, 0, threads=Settings().threads, most_pinned_bytes=2**30)
    print(f"\n{backend.gpu.model}, CuPy {cupy.__version__}")
    print_heading("Work", "Peer", "lossd", "The peer", "Speed", "Target")
    with lossd_server("unix", "cuda") as (address, _), connect(address) as client:
        for dtype in "bfloat16", "float32":
            for shape in KERNEL_SHAPES:
                kernel(backend, shape, dtype)
                torch.cuda.empty_cache()
            small_requests(backend, dtype)
            whole_call(client, dtype)
        frozen_head(client)
    if missed:
        sys.exit("\n".join(["\nMissed:", *missed]))


if __name__ == "__main__":
    main()
