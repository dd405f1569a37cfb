"""From the products of hidden states and a head's rows to the logits that the softmax sees."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from lossd.server.kernels import DeviceArray
from lossd.server.ops.core.attributes import Attributes

_LEAST_NORM = 1e-12  # as in PyTorch's `normalize`


class LogitTransform(NamedTuple):
    """x is hidden·matrixᵀ + bias, or their `cosine`. The label's x gets the margins, and then z = cap(scale·x).

    dz/dx is `scale` times z′, which is the cap's `slope`, and at the label also that of the margins.
    """

    scale: float = 1.0
    softcap: float = 0.0  # 0 is no cap
    cosine: bool = False
    margin: float = 0.0
    angular_margin: float = 0.0

    @classmethod
    def of(cls, attributes: Attributes) -> Self:
        others = {name: attributes[name] for name in cls._fields if attributes.get(name)}
        return cls(attributes.get("logit_scale", 1.0), **others)

    def with_margins(self, xp: Any, cosines: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """The labels' cosines after both margins, and the derivatives of those."""
        if not self.angular_margin:
            return cosines - self.margin, xp.full(len(cosines), 1, cosines.dtype)
        cos_m, sin_m = math.cos(self.angular_margin), math.sin(self.angular_margin)
        sines = xp.sqrt(xp.maximum((1 - cosines) * (1 + cosines), 0))
        cotangents = cosines / xp.where(sines > 0, sines, np.inf)  # 0 at θ = 0, where the sine has a kink
        is_beyond = cosines < -cos_m  # θ + m > π, where cos(θ + m) would rise again
        value = xp.where(is_beyond, cosines - self.angular_margin * sin_m, cosines * cos_m - sines * sin_m)
        return value - self.margin, xp.where(is_beyond, 1, cos_m + sin_m * cotangents)

    def apply(self, xp: Any, x: DeviceArray) -> DeviceArray:
        """z, which may be written over x."""
        if self.scale != 1:
            x *= self.scale
        return xp.where(x == -np.inf, x, self.softcap * xp.tanh(x / self.softcap)) if self.softcap else x

    def slope(self, xp: Any, z: DeviceArray) -> DeviceArray | None:
        """None if it is 1 throughout."""
        return xp.maximum(1 - (z / self.softcap) ** 2, 0) if self.softcap else None


def norms_from(xp: Any, squares: DeviceArray) -> DeviceArray:
    """What divides rows with these squared norms."""
    return xp.maximum(xp.sqrt(squares), _LEAST_NORM)


def normalized(xp: Any, rows: DeviceArray) -> DeviceArray:
    return rows / norms_from(xp, (rows * rows).sum(axis=1, keepdims=True))


def through_norm(xp: Any, grad: DeviceArray, rows: DeviceArray, dtype: np.dtype[Any]) -> DeviceArray:
    """The gradient of real `rows`, given that of the `normalized` ones. It is to be stored as `dtype`."""
    norms = norms_from(xp, (rows * rows).sum(axis=1, keepdims=True))
    units, is_zero = rows / norms, norms <= _LEAST_NORM
    grad = (grad - xp.where(is_zero, 0, (grad * units).sum(axis=1, keepdims=True)) * units) / norms
    if dtype == np.float16:  # in which a zero row's would overflow at any loss scale
        largest = float(np.finfo(dtype).max)
        grad = xp.where(is_zero, xp.clip(grad, -largest, largest), grad)
    return grad
