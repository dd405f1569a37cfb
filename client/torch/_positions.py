"""What the losses do locally with the upstream gradient, which has a value for each position or one for all."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._autograd import Tensors
from ._tensors import Like


def class_axis(ndim: int, axis: int | None) -> int:
    return min(1, ndim - 1) if axis is None else axis


class Positions(NamedTuple):
    """Where a loss's positions lie in its input, and which of them count. None stands for the op's default."""

    axis: int | None  # of the classes
    ignore_index: int | None

    def shape(self, input: torch.Size) -> list[int]:
        return [size for n, size in enumerate(input) if class_axis(len(input), self.axis) not in (n, n - len(input))]

    def factor(self, upstream: Tensor, saved: Tensors, input: Like) -> Tensor:
        """What to multiply the input's gradient by. An ignored position's stays 0."""
        factor, target = self._broadcast(upstream, input), saved["target"]
        if target.is_floating_point() or upstream.isfinite().all():
            return factor
        return factor.where(self._counted(self._broadcast(target.to(factor.device, torch.int64), input)), 0)

    def nll_gradient(self, divisor: float, upstream: Tensor, saved: Tensors, input: Like) -> Tensor:
        """One number for each position, whatever the input holds."""
        labels = self._broadcast(saved["target"].to(input.device, torch.int64), input)
        counted = self._counted(labels)
        labels = labels.where(counted, 0)
        values = self._broadcast(upstream, input) * (-1 / divisor if divisor else 0)
        if "weight" in saved:
            values = values * saved["weight"].to(values)[labels]
        if "sample_weight" in saved:
            values = values * self._broadcast(saved["sample_weight"].to(values), input)
        axis = class_axis(len(input.shape), self.axis)
        return _zeros(input).scatter_(axis, labels, values.where(counted, 0).to(input.dtype))

    def _broadcast(self, values: Tensor, input: Like) -> Tensor:
        """A value for each position, or one for all, shaped to broadcast over the input's classes."""
        ndim = len(input.shape)
        return values.unsqueeze(class_axis(ndim, self.axis)) if values.ndim == ndim - 1 else values.reshape([1] * ndim)

    def _counted(self, labels: Tensor) -> Tensor:
        """The server has checked that a negative label is the ignored one, whether that was given or is the default."""
        return labels >= 0 if self.ignore_index is None else labels != self.ignore_index


def _zeros(like: Like) -> Tensor:
    if like.device.type != "cpu":
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    # NumPy takes pages that the system clears, which is faster than filling them.
    return torch.from_numpy(np.zeros(like.shape, f"i{like.dtype.itemsize}")).view(like.dtype)
