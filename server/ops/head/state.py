"""What each row keeps of its logits over some classes, and how the states of disjoint classes merge."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple, Self

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import DeviceArray
from lossd.server.ops.loss.reduction import weighted

WIDE_MEMBERS = frozenset(["sum_exp_row", "sum_soft_row"])
SENT_MEMBERS = "max", "sum_exp", "target_logit", "argmax", "sum_exp_logit", "sum_soft", "sum_soft_logit"  # by a shard


@dataclass
class SoftmaxState:
    """Sums over classes, with z a row's transformed logits, z′ their slope, and W the rows of the head.

    `soft` is the part of the target that smoothing and probabilities spread over the classes. Members that no
    wanted result needs are None. Sums over z − max keep their digits where all logits are large.
    """

    max: DeviceArray  # (rows) real: the largest z, or NaN if any is
    sum_exp: DeviceArray  # (rows) float64: Σ exp(z − max)
    target_logit: DeviceArray  # (rows) real: the label's z, or 0 if the label is not among these classes
    target_slope: DeviceArray = None  # (rows) real: the slope of the label's margins, or 0 likewise
    argmax: DeviceArray = None  # (rows) int64: the first class whose z is `max`
    sum_exp_logit: DeviceArray = None  # (rows) float64: Σ exp(z − max)·(z − max), for the entropy
    sum_exp_row: DeviceArray = None  # (rows, width) real: Σ exp(z − max)·z′·W, for the hidden states' gradient
    sum_soft: DeviceArray = None  # (rows) float64: Σ soft
    sum_soft_logit: DeviceArray = None  # (rows) float64: Σ soft·(z − max)
    sum_soft_row: DeviceArray = None  # (rows, width) real: Σ soft·z′·W

    @classmethod
    def empty(cls, xp: Any, members: Collection[str], rows: int, width: int, real: np.dtype[Any]) -> Self:
        types = {"max": real, "target_logit": real, "target_slope": real, "argmax": np.dtype(np.int64)}
        vectors = {name: xp.empty(rows, types.get(name, np.float64)) for name in members if name not in WIDE_MEMBERS}
        return cls(**vectors, **{name: xp.empty((rows, width), real) for name in members if name in WIDE_MEMBERS})

    def arrays(self) -> dict[str, DeviceArray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(**{name: array[rows] for name, array in self.arrays().items()})

    def clear(self) -> Self:
        """Make this the state of no classes."""
        for array in self.arrays().values():
            array[...] = 0
        self.max[...] = -np.inf
        return self

    def merge(self, xp: Any, later: Self) -> None:
        """Take in the state of other classes, which stays as it is. Both are arrays of `xp`."""
        highest = xp.maximum(self.max, later.max)
        shift = origin(xp, highest).astype(np.float64)
        ours, theirs = xp.exp(self.max - shift), xp.exp(later.max - shift)

        def rebased(state: Self, sum_logit: DeviceArray, sum_weight: DeviceArray) -> DeviceArray:
            """From Σ weight·(z − that state's max) to Σ weight·(z − highest)."""
            return sum_logit + weighted(xp, sum_weight, origin(xp, state.max) - shift)

        if self.argmax is not None:
            wins, loses = ((a > b) | (xp.isnan(a) & ~xp.isnan(b)) for a, b in permutations([later.max, self.max]))
            self.argmax[...] = xp.where(~loses & (wins | (later.argmax < self.argmax)), later.argmax, self.argmax)
        if self.sum_exp_logit is not None:
            self.sum_exp_logit[...] = ours * rebased(self, self.sum_exp_logit, self.sum_exp)
            self.sum_exp_logit += theirs * rebased(later, later.sum_exp_logit, later.sum_exp)
        if self.sum_exp_row is not None:
            self.sum_exp_row *= ours.astype(highest.dtype)[:, None]
            self.sum_exp_row += theirs.astype(highest.dtype)[:, None] * later.sum_exp_row
        if self.sum_soft is not None:
            self.sum_soft_logit[...] = rebased(self, self.sum_soft_logit, self.sum_soft)
            self.sum_soft_logit += rebased(later, later.sum_soft_logit, later.sum_soft)
            self.sum_soft += later.sum_soft
        if self.sum_soft_row is not None:
            self.sum_soft_row += later.sum_soft_row
        if self.target_slope is not None:
            self.target_slope += later.target_slope
        self.sum_exp[...] = ours * self.sum_exp + theirs * later.sum_exp
        self.target_logit += later.target_logit
        self.max[...] = highest


def origin(xp: Any, highest: DeviceArray) -> DeviceArray:
    """What stands for max in z − max: 0 in a row whose classes are all masked."""
    return xp.where(highest > -np.inf, highest, 0)


class Normalizer(NamedTuple):
    """Each row's lse in two parts, so that the small one keeps its digits beside the largest logits."""

    shift: Array  # (rows) real: near the largest logit
    log_sum_exp: Array  # (rows) float64: log Σ exp(z − shift)

    def lse(self, xp: Any = np) -> DeviceArray:
        return xp.where(self.shift == np.inf, np.inf, self.shift + self.log_sum_exp)

    def nll(self, logits: Array) -> Array:
        """−log softmax at one logit of each row, in float64."""
        nll: Array = self.shift.astype(np.float64) - logits + self.log_sum_exp
        return nll

    def packed(self) -> Array:
        """The output "normalizer": lse in one float64, from which `unpack` gets both parts back."""
        packed: Array = Normalizer(self.shift, self.log_sum_exp * _magnification(self.shift)).lse()
        return packed

    @classmethod
    def unpack(cls, packed: Array, real: np.dtype[Any]) -> Self:
        shift = packed.astype(real)
        return cls(shift, (packed - shift) / _magnification(shift))


def _magnification(shift: Array) -> Array:
    """1 below 2³¹. Beside a larger float32 shift, a float64 sum would round `log_sum_exp` away.

    It is then scaled up into the bits that float32 lacks. Being below 32 it stays under half of the shift's last
    place, so the sum is still lse to float32's precision. A float64 shift has no such bits to spare.
    """
    _, exponent = np.frexp(shift)
    factor: Array = np.ldexp(1.0, np.maximum(exponent - 31, 0) * (shift.dtype == np.float32))
    return factor
