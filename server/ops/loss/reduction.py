"""What turns each position's loss into a request's, and the upstream gradient into each position's scale."""

import math
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS, Array
from lossd.server.kernels import DeviceArray, SoftmaxOptions
from lossd.server.ops.core.attributes import Attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, Arrays

from .checks import weigh_labels


def weighted(xp: Any, weight: DeviceArray, value: DeviceArray) -> DeviceArray:
    """weight·value, where 0·∞ is 0."""
    return xp.where((weight == 0) & ~xp.isnan(value), 0, weight * value)


def softmax_options(attributes: Attributes) -> SoftmaxOptions:
    return SoftmaxOptions(
        attributes["ignore_index"],
        attributes.get("label_smoothing", 0.0),
        attributes.get("z_loss", 0.0),
        attributes.get("softcap") or 0.0,
        attributes.get("logit_scale", 1.0),
    )


class Reduction:
    """Making one checks the labels. Its divisor is the whole request's, however that is sliced."""

    def __init__(
        self, attributes: Attributes, inputs: Arrays, classes: int, positions: int, weight: Array | None
    ) -> None:
        target, reduction = inputs["target"], attributes["reduction"]
        self._total_weight = float(positions)
        if target.dtype not in FLOATS:
            self._total_weight = weigh_labels(target, classes, attributes["ignore_index"], weight)
        divisor = attributes["denominator"] if reduction == "mean" else 1.0
        self._divisor = self._total_weight if divisor is None else divisor
        upstream = float(inputs[GRAD_OUTPUT].item()) if reduction != "none" and GRAD_OUTPUT in inputs else 1.0
        self._scale = upstream / self._divisor if self._divisor else 0.0

    def scale(self, by_position: dict[str, Array]) -> float | Array:
        """What multiplies some positions' gradients. Takes their sample weights and upstream gradients out."""
        scale: float | Array = self._scale
        for name in "sample_weight", GRAD_OUTPUT:
            if name in by_position:
                scale = scale * by_position.pop(name).astype(np.float64)
        return scale

    def finish(self, results: Arrays, total: float | None) -> None:
        """`total` is the sum of the positions' losses, if a reduced loss is wanted."""
        if total is not None:
            results["output"][()] = total / self._divisor if self._divisor else math.nan
        if "total_weight" in results:
            results["total_weight"][()] = self._total_weight
