"""What the PyTorch adapter adds to the plain SDK: a loss and its gradient on a Unix socket."""

import statistics

import torch
from harness import alternate, as_torch, batch, describe, latency, lossd_server, print_heading, print_row

import lossd.client.torch as remote
from lossd.client import connect

# The op, the shape and type of its input, and the upstream gradient.
WORK = [
    ("cross_entropy", (256, 32768), "float32", 1),
    ("cross_entropy", (1024, 32768), "float32", 1),
    ("cross_entropy", (256, 32768), "float32", 0.25),
    ("cross_entropy", (256, 32768), "float32", 1 / 3),
    ("cross_entropy", (512, 32768), "bfloat16", 1),
    ("cross_entropy", (512, 32768), "bfloat16", 0.25),
    ("cross_entropy", (512, 32768), "float16", 65536),
    ("nll_loss", (256, 32768), "float32", 1),
    ("cross_entropy", (32, 10), "float32", 1),
]


def compare(client, op, shape, dtype, upstream):
    logits, target = batch(shape, dtype)
    leaf, labels = as_torch(logits).requires_grad_(), as_torch(target)

    def plain():
        if op == "cross_entropy":
            return client.cross_entropy(logits, target, grad_output=upstream).grad
        client.forward(op, input=logits, target=target)
        return client.backward(op, upstream, input=logits, target=target).input

    def adapted():
        leaf.grad = None
        with torch.autocast("cpu", enabled=dtype != "float32"):
            loss = getattr(remote, op)(leaf, labels, client=client)
        (loss * upstream).backward()
        return leaf.grad

    torch.testing.assert_close(adapted(), as_torch(plain()))
    ours, theirs = alternate(lambda: latency(adapted), lambda: latency(plain), rounds=5)
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    print_row(
        f"`{op}`, {describe(shape)} {dtype}",
        f"{upstream:.5g}",
        *[f"{1000 * statistics.median(seconds):.3g} ms" for seconds in (ours, theirs)],
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    )


if __name__ == "__main__":
    print_heading("Work", "Upstream gradient", "Adapter", "SDK", "Ratio")
    with lossd_server("unix") as (address, _), connect(address) as client:
        for work in WORK:
            compare(client, *work)
