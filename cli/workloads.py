"""Random arguments for each op, in a size that `lossd bench` is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.tensors import Array

Arguments = dict[str, Any]

TABLES = "embedding_bags"  # whose workload is in `tables.py`


class Draw:
    """Makes seeded arrays."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype, self._rng = dtype, np.random.default_rng(0)

    def floats(self, *shape: int, deviation: float = 1.0) -> Array:
        return np.asarray(deviation * self._rng.standard_normal(shape, np.float32), self._dtype)

    def indices(self, below: int, *shape: int) -> Array:
        return self._rng.integers(below, size=shape)


class Workload(NamedTuple):
    axes: str  # what each size of a shape means
    default: str
    arguments: Callable[..., Arguments]  # of a Draw and those sizes


def _loss(draw: Draw, rows: int, classes: int) -> Arguments:
    return {"input": draw.floats(rows, classes), "target": draw.indices(classes, rows)}


def _head(draw: Draw, rows: int, width: int, classes: int) -> Arguments:
    return {"input": draw.floats(rows, width), "linear_weight": draw.floats(classes, width, deviation=width**-0.5)}


def _head_loss(draw: Draw, rows: int, width: int, classes: int) -> Arguments:
    return {**_head(draw, rows, width, classes), "target": draw.indices(classes, rows)}


def _sampled_loss(draw: Draw, rows: int, width: int, classes: int, negatives: int) -> Arguments:
    return {**_head_loss(draw, rows, width, classes), "negatives": draw.indices(classes, rows, negatives)}


def _top_k(draw: Draw, rows: int, width: int, classes: int) -> Arguments:
    return {**_head(draw, rows, width, classes), "k": min(10, classes)}


def _lookup(draw: Draw, bags: int, length: int, rows: int, width: int) -> Arguments:
    return {"input": draw.indices(rows, bags, length), "weight": draw.floats(rows, width)}


def _one_hot(draw: Draw, rows: int, classes: int) -> Arguments:
    return {"input": draw.indices(classes, rows), "num_classes": classes}


def _prelu(draw: Draw, rows: int, channels: int) -> Arguments:
    return {"input": draw.floats(rows, channels), "slope": draw.floats(channels)}


def _matrix(**attributes: Any) -> Workload:
    return Workload("rows x columns", "256x1000", lambda draw, *shape: {"input": draw.floats(*shape), **attributes})


def _blocks() -> Workload:
    def arguments(draw: Draw, *shape: int) -> Arguments:
        return {"input": draw.floats(*shape), "block_shape": [2, 2]}

    return Workload("batch x height x width x channels", "8x32x32x16", arguments)


def _convolution(input_axes: str, weight_axes: str) -> Workload:
    """3×3 filters that keep the number of channels. Axes are N, C, H and W, K for the filter's, and 1."""

    def arguments(draw: Draw, *shape: int) -> Arguments:
        sizes = {**dict(zip("NCHW", shape, strict=False)), "K": 3, "1": 1}
        image, filters = (draw.floats(*[sizes[axis] for axis in axes]) for axes in (input_axes, weight_axes))
        return {"input": image, "weight": filters, "padding": 1}

    return Workload("batch x channels x height x width", "8x16x32x32", arguments)


WORKLOADS = {
    **dict.fromkeys(["cross_entropy", "nll_loss"], Workload("rows x classes", "256x1000", _loss)),
    **dict.fromkeys(["log_softmax", "relu", "leaky_relu"], _matrix()),
    **dict.fromkeys(["embedding", "embedding_bag"], Workload("bags x length x rows x width", "64x16x4096x64", _lookup)),
    **dict.fromkeys(["space_to_batch_nd", "batch_to_space_nd"], _blocks()),
    TABLES: Workload("batch x most rows x width", "2048x1000000x64", dict),
    "linear_cross_entropy": Workload("rows x width x classes", "64x64x4096", _head_loss),
    "sampled_cross_entropy": Workload("rows x width x classes x negatives", "64x64x4096x32", _sampled_loss),
    "linear_top_k": Workload("rows x width x classes", "64x64x4096", _top_k),
    "one_hot": Workload("rows x classes", "256x1000", _one_hot),
    "prelu": Workload("rows x channels", "256x1000", _prelu),
    "pad": _matrix(before=[1, 1]),
    "conv2d_nchw": _convolution("NCHW", "CCKK"),
    "conv2d_hwcn": _convolution("HWCN", "KKCC"),
    "depthwise_conv2d_nchw": _convolution("NCHW", "C1KK"),
    "depthwise_conv2d_nhwc": _convolution("NHWC", "KKC1"),
    "group_conv2d_ngchw": _convolution("N1CHW", "1CCKK"),
}
