"""A call of each op at a given size, with shapes drawn from realistic ranges, and the same work in PyTorch."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F


class Work(NamedTuple):
    op: str
    inputs: dict  # whose order is that of the arguments of `peer`
    attributes: dict
    peer: Callable
    learns: tuple = ("input",)  # the inputs that get a gradient


class Draw:
    """Makes the tensors of a call whose largest has about `nbytes`, or `times` as many rows as that."""

    def __init__(self, rng, nbytes, dtype, times=1):
        self.times = times
        self.rng, self.dtype, self.elements = rng, dtype, nbytes // np.dtype(dtype).itemsize

    def between(self, least, most):
        return round(math.exp(self.rng.uniform(math.log(min(least, most)), math.log(max(1, most)))))

    def filled(self, *others):
        """The size of the axis that gives a tensor with these others its number of elements."""
        return self.times * math.ceil(self.elements / math.prod(others))

    def normal(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(self.dtype)

    def rows(self, least=100, most=130_000):
        classes = self.between(least, min(most, self.elements // 8))
        return self.filled(classes), classes

    def images(self, least_channels=16, most_channels=128, multiple=1):
        channels = self.between(least_channels, most_channels)
        side = multiple * max(2, self.between(14, min(112, math.isqrt(self.elements // channels))) // multiple)
        return self.filled(channels, side, side), channels, side, side

    def labels(self, shape):
        return self.rng.integers(shape[1], size=(shape[0], *shape[2:]))


def cross_entropy(draw, shape=Draw.rows, soft=False, weights=False, **attributes):
    inputs = {"input": draw.normal(*shape(draw), scale=3)}
    shape = inputs["input"].shape
    inputs["target"] = (
        (draw.rng.random(shape, np.float32) * (2 / shape[1])).astype(draw.dtype) if soft else draw.labels(shape)
    )
    if weights:
        inputs["weight"] = draw.rng.uniform(0.5, 2, shape[1]).astype(draw.dtype)
    attributes["reduction"] = "none"  # a sum in float16 would overflow in PyTorch
    return Work("cross_entropy", inputs, attributes, functools.partial(F.cross_entropy, **attributes))


def nll_loss(draw):
    shape = draw.rows()
    inputs, attributes = {"input": draw.normal(*shape), "target": draw.labels(shape)}, {"reduction": "none"}
    return Work("nll_loss", inputs, attributes, functools.partial(F.nll_loss, **attributes))


def log_softmax(draw):
    return Work("log_softmax", {"input": draw.normal(*draw.rows(10), scale=3)}, {}, lambda x: x.log_softmax(-1))


def _head(draw):
    """Here the size is that of the logits."""
    (rows, classes), width = draw.rows(1000), draw.between(32, 256)
    return {"input": draw.normal(rows, width), "linear_weight": draw.normal(classes, width, scale=width**-0.5)}


def linear_cross_entropy(draw):
    inputs = _head(draw)
    inputs["target"] = draw.labels((len(inputs["input"]), len(inputs["linear_weight"])))
    peer = functools.partial(F.linear_cross_entropy, reduction="none")
    return Work("linear_cross_entropy", inputs, {"reduction": "none"}, peer, ("input", "linear_weight"))


def linear_top_k(draw):
    return Work("linear_top_k", _head(draw), {"k": 10}, lambda x, head: (x @ head.T).topk(10).values, ())


def lookup(draw, op, **attributes):
    width, length = draw.between(16, 256), draw.between(2, 40)
    height = draw.filled(width)
    inputs = {
        "input": draw.rng.integers(height, size=(math.ceil(height / length / 8), length)),
        "weight": draw.normal(height, width),
    }
    return Work(op, inputs, attributes, functools.partial(getattr(F, op), **attributes), ("weight",))


def one_hot(draw):
    rows, classes = draw.rows(10, 1000)
    labels = draw.labels((math.ceil(rows * np.dtype(draw.dtype).itemsize / 8), classes))
    return Work("one_hot", {"input": labels}, {"num_classes": classes}, lambda x: F.one_hot(x, classes), ())


def activation(draw, op, peer):
    inputs = {"input": draw.normal(*draw.images())}
    if op == "prelu":
        inputs["slope"] = draw.normal(inputs["input"].shape[1])
    return Work(op, inputs, {}, peer, tuple(inputs))


def pad(draw, mode, name):
    images, border = draw.normal(*draw.images(multiple=2)), draw.between(1, 3)
    attributes = {"before": (0, 0, border, border), "mode": mode}
    return Work("pad", {"input": images}, attributes, lambda x: F.pad(x, [border] * 4, name))


def space_to_batch(images):
    count, height, width, channels = images.shape
    blocks = images.reshape(count, height // 2, 2, width // 2, 2, channels).permute(2, 4, 0, 1, 3, 5)
    return blocks.reshape(4 * count, height // 2, width // 2, channels)


def batch_to_space(images):
    count, height, width, channels = images.shape
    blocks = images.reshape(2, 2, count // 4, height, width, channels).permute(2, 3, 0, 4, 1, 5)
    return blocks.reshape(count // 4, 2 * height, 2 * width, channels)


def blocks(draw, op, peer):
    count, channels, height, width = draw.images(multiple=2)
    shape = (
        (count, height, width, channels) if peer is space_to_batch else (4 * count, height // 2, width // 2, channels)
    )
    return Work(op, {"input": draw.normal(*shape)}, {"block_shape": (2, 2)}, peer)


def convolution(draw, op):
    """The peer gets the op's own layout, as views."""
    count, channels, *pixels = draw.images(multiple=2)
    channels, taps = channels // 4 * 4, int(draw.rng.choice([3, 3, 5] if "depthwise" in op else [1, 3, 3]))
    window, kernel = {"stride": int(draw.rng.choice([1, 1, 2])), "padding": taps // 2}, (taps, taps)
    conv = functools.partial(F.conv2d, **window)
    images, filters, peer = {
        "conv2d_nchw": ((count, channels, *pixels), (channels, channels, *kernel), conv),
        "conv2d_hwcn": (
            (*pixels, channels, count),
            (*kernel, channels, channels),
            lambda x, w: conv(x.permute(3, 2, 0, 1), w.permute(3, 2, 0, 1)).permute(2, 3, 1, 0).contiguous(),
        ),
        "depthwise_conv2d_nchw": (
            (count, channels, *pixels),
            (channels, 1, *kernel),
            functools.partial(conv, groups=channels),
        ),
        "depthwise_conv2d_nhwc": (
            (count, *pixels, channels),
            (*kernel, channels, 1),
            lambda x, w: conv(x.permute(0, 3, 1, 2), w.permute(2, 3, 0, 1), groups=channels).permute(0, 2, 3, 1),
        ),
        "group_conv2d_ngchw": (
            (count, 4, channels // 4, *pixels),
            (4, channels // 4, channels // 4, *kernel),
            lambda x, w: conv(x.flatten(1, 2), w.transpose(1, 2).flatten(0, 1), groups=4).unflatten(1, (4, -1)),
        ),
    }[op]
    inputs = {"input": draw.normal(*images), "weight": draw.normal(*filters, scale=0.1)}
    return Work(op, inputs, window, peer, ("input", "weight"))


_of = functools.partial
_CONVOLUTIONS = "conv2d_nchw", "conv2d_hwcn", "depthwise_conv2d_nchw", "depthwise_conv2d_nhwc", "group_conv2d_ngchw"

WORKLOADS = {
    "cross_entropy": cross_entropy,
    "cross_entropy, smoothing": _of(cross_entropy, label_smoothing=0.1),
    "cross_entropy, weights": _of(cross_entropy, weights=True),
    "cross_entropy, probabilities": _of(cross_entropy, soft=True),
    "cross_entropy, segmentation": _of(cross_entropy, shape=lambda draw: draw.images(2, 150)),
    "cross_entropy, 2 to 20 classes": _of(cross_entropy, shape=lambda draw: draw.rows(2, 20)),
    "nll_loss": nll_loss,
    "log_softmax": log_softmax,
    "linear_cross_entropy": linear_cross_entropy,
    "linear_top_k": linear_top_k,
    "embedding": _of(lookup, op="embedding"),
    "embedding_bag": _of(lookup, op="embedding_bag", mode="mean"),
    "one_hot": one_hot,
    "relu": _of(activation, op="relu", peer=torch.relu),
    "leaky_relu": _of(activation, op="leaky_relu", peer=_of(F.leaky_relu, negative_slope=0.1)),
    "prelu": _of(activation, op="prelu", peer=F.prelu),
    "pad, constant": _of(pad, mode="constant", name="constant"),
    "pad, edge": _of(pad, mode="edge", name="replicate"),
    "pad, reflect": _of(pad, mode="reflect", name="reflect"),
    "space_to_batch_nd": _of(blocks, op="space_to_batch_nd", peer=space_to_batch),
    "batch_to_space_nd": _of(blocks, op="batch_to_space_nd", peer=batch_to_space),
    **{op: _of(convolution, op=op) for op in _CONVOLUTIONS},
}
