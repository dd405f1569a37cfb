"""Forward plus backward of each family of ops in float32: lossd against PyTorch, both in process."""

import functools
import sys

import numpy as np
import torch
import torch.nn.functional as F
from harness import alternate, check_equal, compiled, latency, print_against_best, print_heading
from workloads import batch_to_space, space_to_batch

from lossd.client import connect

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def moving_ops(count):
    images, size = {"input": normal(count, 64, 56, 56)}, f"{count}×64×56×56"
    yield "relu", size, images, {}, F.relu
    yield "leaky_relu", size, images, {"alpha": 0.1}, lambda x, alpha: F.leaky_relu(x, alpha)
    yield "prelu", size, images | {"slope": normal(64)}, {}, F.prelu
    for mode, name in ("constant", "constant"), ("edge", "replicate"), ("reflect", "reflect"):
        attributes = {"before": (0, 0, 2, 2), "mode": mode}
        yield "pad", f"{size}, {mode}", images, attributes, lambda x, name=name, **_: F.pad(x, (2, 2, 2, 2), name)
    last, blocks = {"input": normal(count, 56, 56, 64)}, {"block_shape": (2, 2)}
    yield "space_to_batch_nd", f"{count}×56×56×64", last, blocks, lambda x, **_: space_to_batch(x)
    yield "batch_to_space_nd", f"{count}×56×56×64", last, blocks, lambda x, **_: batch_to_space(x)


def cases():
    """The op, a few words on its size, its inputs and attributes, and the same in PyTorch."""
    lookups = {"input": rng.integers(1_000_000, size=(4096, 32)), "weight": normal(1_000_000, 64)}
    table = "4096×32 of 1,000,000×64"
    yield "embedding_bag", f"{table}, sparse", lookups, {"mode": "sum", "sparse": True}, F.embedding_bag
    yield "embedding", f"{table}, sparse", lookups, {"sparse": True}, F.embedding
    yield "embedding", f"{table}, dense", lookups, {}, F.embedding

    for count in 16, 64:  # which fits the caches, and which does not
        yield from moving_ops(count)

    images, size = {"input": normal(16, 64, 56, 56)}, "16×64×56×56"
    for attributes in {"padding": 1}, {"padding": 1, "stride": 2}:
        words = f"stride {attributes.get('stride', 1)}"
        inputs = images | {"weight": normal(64, 64, 3, 3) / 24}
        yield "conv2d_nchw", f"{size} by 64×64×3×3, {words}", inputs, attributes, F.conv2d
        inputs = images | {"weight": normal(64, 1, 3, 3)}
        yield (
            "depthwise_conv2d_nchw",
            f"{size}, 3×3, {words}",
            inputs,
            attributes,
            lambda x, w, **a: F.conv2d(x, w, groups=64, **a),
        )


def parts_of(gradients):
    """A sparse one as its indices and values."""
    return [
        part
        for each in gradients.values()
        for part in ([each] if hasattr(each, "shape") else [each.indices, each.values])
    ]


def compare(client, op, size, inputs, attributes, function):
    upstream = normal(*client.forward(op, **inputs, **attributes)["output"].shape)

    def ours():
        output = client.forward(op, **inputs, **attributes)["output"]
        return output, *parts_of(client.backward(op, upstream, **inputs, **attributes))

    def theirs(function):
        tensors = [torch.from_numpy(array).requires_grad_(array.dtype.kind == "f") for array in inputs.values()]
        output = function(*tensors, **attributes)
        grads = torch.autograd.grad(
            output, [each for each in tensors if each.requires_grad], torch.from_numpy(upstream)
        )
        if grads[0].is_sparse:
            coalesced = grads[0].coalesce()
            grads = coalesced.indices()[0], coalesced.values()
        return output.detach(), *grads

    peers = {"PyTorch eager": function} | ({} if attributes.get("sparse") else {"`torch.compile`": compiled(function)})
    calls = [ours, *[functools.partial(theirs, each) for each in peers.values()]]
    check_equal(ours(), theirs(function))
    mine, *others = alternate(*[functools.partial(latency, call) for call in calls], rounds=3)
    print_against_best(f"`{op}`, {size}", mine, dict(zip(peers, others, strict=True)))


if __name__ == "__main__":
    client = connect("inprocess")
    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    for case in cases():
        if any(word in case[0] for word in sys.argv[1:] or [""]):
            compare(client, *case)
