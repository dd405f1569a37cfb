"""What a back end supplies: an array namespace, a way to run a batch, and the loops written by hand."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

type DeviceArray = Any  # an array of the back end's namespace


_MOST_BYTES_COMPARED = 1024**2
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def arithmetic_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT64 if dtype == _FLOAT64 else _FLOAT32


class Shared:
    """An array that every slice of a request reads whole, and that is moved to the device once.

    One that is on the device already stays as it is, and a kernel that joins no other may write to it.
    """

    def __init__(self, host: NDArray[Any]) -> None:
        self._host, self._moved, self._lock = host, None, threading.Lock()

    def on_device(self, move: Callable[[NDArray[Any]], DeviceArray]) -> DeviceArray:
        with self._lock:
            if self._moved is None:
                self._moved = move(self._host)
            return self._moved

    def key(self) -> Hashable:
        host = self._host
        is_comparable = isinstance(host, np.ndarray) and host.nbytes <= _MOST_BYTES_COMPARED
        return (host.dtype, host.shape, host.tobytes()) if is_comparable else id(host)


@dataclass(slots=True)
class Launch:
    """One call of `kernel(backend, options, **arrays)` on host arrays, which the back end moves as needed.

    Launches with equal keys can run as one, with each of their `reads` and `writes` joined on its first
    axis. Those arrays have any strides, and a written one may lie over one that is read. The kernel must
    write every element of `writes`, and cannot count on what they held.
    """

    kernel: Callable[..., None]
    options: Hashable
    reads: dict[str, NDArray[Any]]
    writes: dict[str, NDArray[Any]]
    shared: dict[str, Shared]
    rows: int  # as the op counts them, for the metrics
    joins: bool = True  # false for a kernel that sums over the first axis

    def key(self) -> Hashable:
        if not self.joins:
            return id(self)
        return (
            self.kernel,
            self.options,
            *[(name, array.dtype, array.shape[1:]) for name, array in (self.reads | self.writes).items()],
            *[(name, each.key()) for name, each in self.shared.items()],
        )


class SoftmaxOptions(NamedTuple):
    ignore_index: int = -100
    smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0  # 0 is no cap
    logit_scale: float = 1.0


class Window(NamedTuple):
    """How a convolution's filters move over its images, as (height, width) pairs."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


# How to transpose the arrays of `Backend.depthwise` so that their channels are last.
CHANNELS_LAST = {"images": (0, 3, 4, 2, 1), "filters": (1, 3, 4, 2, 0), "features": (0, 3, 4, 2, 1)}


class Update(NamedTuple):
    """One step of any optimizer, for a value p with gradient g and the state m, v and v̂ that it has:

        g = scale·g + decay·p
        m = first_keep·m + first_gain·g
        v = second_keep·max(v, second_floor) + second_gain·g²
        v̂ = max(v̂, v), where NaN wins; it then stands in for v
        p = shrink·p − rate·(of_grad·g + of_first·m) / (root_scale·√v + eps)

    Without m the bracket is g, and without v the divisor is 1. Terms whose `decay` or `of_grad` is 0 are left out.
    A v with one number for each row takes the mean of the row's g². It then comes without m, v̂ and `decay`.
    """

    rate: float
    scale: float = 1.0
    decay: float = 0.0
    shrink: float = 1.0
    first_keep: float = 0.0
    first_gain: float = 1.0
    of_grad: float = 0.0
    of_first: float = 1.0
    second_keep: float = 1.0
    second_gain: float = 1.0
    root_scale: float = 1.0
    eps: float = 0.0
    second_floor: float = 0.0


class Feature(NamedTuple):
    """Where the bags of one of a call's features lie. A call's `layout` is an int64 matrix of these."""

    first_id: int
    ids: int
    first_offset: int  # of those that say where its bags start among its ids; −1 for bags of one size
    bags: int
    start: int  # of its first bag's row among the pooled elements
    stride: int  # from there to the next bag's
    is_mean: bool
    padding: int  # the id that is left out, or −1


class BagLoops(Protocol):
    """Lookups in one pass over a feature's ids, for a back end whose arrays are the host's.

    The first arguments of both are a call's: its `layout`, `ids`, `offsets`, `weights` and `pooled` elements, and
    the number of a feature. Those are contiguous and checked. `weights` may be empty, and a mean leaves them out.
    They are real, of the table's type, as `pooled` is. Sums are deterministic and as accurate as pairwise ones.
    """

    pool_bags: Callable[..., None]
    """(…, table, low, high) fills the pooled rows of the bags from `low` to `high`."""

    add_bags: Callable[..., int]
    """(…, height, values, rows, index, count, is_indexed) takes `pooled` for the upstream gradient, and adds each
    id's share of it to the row of `values` that `Backend.assign_slots` finds. New slots need not be zero."""


class Backend(Hashable, Protocol):
    """Below, "real" is the type of the arithmetic: float32 or float64."""

    name: str
    xp: ModuleType
    workers: int  # threads that may be in `run` at once
    units: int  # slices that it computes side by side, each as fast as one alone
    slice_bytes: int  # the most work in a batch or in a slice of a large request
    inline_bytes: int  # work that takes less time than handing it to another thread
    helped_bytes: int  # work that the thread which submits it takes part in, and waits for
    fewest_channels_last: float  # see `depthwise`
    slice_flops: int  # the most work in a slice of matrix products
    tile_elements: int  # of a head's logits that a thread holds at a time
    tile_rows: int  # the most rows that they span
    bag_loops: BagLoops | None  # without them, lookups are made of `gather_reduce`

    resident_zeros: Callable[..., DeviceArray]
    """(shape, dtype), for a kernel that makes an array which outlives its call. Once freed, it leaves the process."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Run launches with equal keys as one. If their kernel fails, several are left as they were."""

    def row_softmax(
        self,
        options: SoftmaxOptions,
        *,
        logits: DeviceArray,
        scale: DeviceArray,
        labels: DeviceArray | None = None,
        probabilities: DeviceArray | None = None,
        weight: DeviceArray | None = None,
        loss: DeviceArray | None = None,
        grad: DeviceArray | None = None,
        grad_probabilities: DeviceArray | None = None,
        lse: DeviceArray | None = None,
        entropy: DeviceArray | None = None,
        argmax: DeviceArray | None = None,
    ) -> None:
        """Cross-entropy and its gradients at each position of (outer, classes, inner) logits.

        With z the scaled and capped logits, t the one-hot labels or the probabilities, w the class weights
        and ε the smoothing, let q = w ⊙ ((1−ε)·t + ε/C), m = Σq and s = z − max z. Then

            loss               = m·log Σexp(s) − q·s + z_loss·lse²
            grad               = scale · d loss / d logits
            grad_probabilities = −scale·(1−ε)·w ⊙ log softmax(z)

        where 0·∞ is 0. A position labelled `ignore_index` has zero loss and gradient, and all other labels
        must be in range. The logarithm is log1p of the terms beside the largest, so that a loss near 0
        keeps its digits, as does its gradient under plain labels. Outputs that are left out are not computed.

        Arrays with a class axis have any float type and strides, and a gradient may lie over its input.
        Those with a value for each position are contiguous and shaped (outer, 1, inner). They and `weight`
        are real, except that `labels` and `argmax` are int64.
        """

    def rectify(
        self,
        threshold: float,
        *,
        input: DeviceArray,
        slope: DeviceArray | None = None,
        grad_output: DeviceArray | None = None,
        out: DeviceArray | None = None,
        slope_terms: DeviceArray | None = None,
    ) -> None:
        """A rectifier on (outer, channels, inner) arrays or, given the upstream gradient g, its gradients.

                        without `slope`                     with one for each channel
            out         x ≤ threshold ? threshold : x       x > 0 ? x : slope·x
            out, for g  x ≤ threshold ? 0 : g               x > 0 ? g : slope·g
            slope_terms                                     x > 0 ? 0 : x·g

        where a zero slope times ∞ is 0. The arrays are contiguous and have any float type, but for `slope` and
        `slope_terms`, which have that of the arithmetic on `input`. `out` may lie over `input`.
        """

    def gather_reduce(
        self,
        *,
        source: DeviceArray,
        rows: DeviceArray,
        lengths: DeviceArray,
        out: DeviceArray,
        factors: DeviceArray | None = None,
        divisors: DeviceArray | None = None,
        maximum: bool = False,
        winners: DeviceArray | None = None,
        places: DeviceArray | None = None,
    ) -> None:
        """Term k is factors[k]·source[rows[k]]. Row i of `out` sums the next lengths[i] terms, over divisors[i].

        Sums are deterministic and as accurate as pairwise ones, and 0 without terms. With `maximum` a column takes
        its first NaN or else its first largest term, and `winners` gets that term's row, or −1 if there is none.
        With `places`, which are distinct, sum i is added to row places[i] of a real `out`, and other rows stay.

        All arrays are contiguous. `source` and `out` are matrices of any float type, `factors` and `divisors`
        are float64, and the others int64.
        """

    def assign_slots(
        self, rows: NDArray[Any], index: NDArray[Any], count: int, is_indexed: bool, distinct: Any, slots: Any, /
    ) -> int:
        """slots[k] = the place of distinct[k] among the first `count` of `rows`, to which it is appended if it is new.

        Returns the new count. `index` is a hash table of those rows, whose length is a power of two and at least
        twice theirs. It is first built here, unless `is_indexed` or `count` is 0. All are int64 arrays of the host.
        """

    def depthwise(
        self, window: Window, computes: str, *, images: DeviceArray, filters: DeviceArray, features: DeviceArray
    ) -> None:
        """A convolution of (N, G, 1, H, W) images with (G, O, 1, KH, KW) filters to (N, G, O, H′, W′) features.

        `computes` names the array to write: the features, or else the gradient of the images or of the filters,
        for which `features` holds the upstream gradient. Taps that fall on padding are left out. The arrays are
        real, of one type, and contiguous. With O = 1 and G of at least `fewest_channels_last`, all may instead be
        contiguous once they are transposed by CHANNELS_LAST.
        """

    def factor_type(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The type in which `matmul` best takes both factors, if both are stored as `dtype`."""

    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray, *, add: bool = False) -> None:
        """out = a·b, or out += a·b, summed in the type of `out`, which is contiguous and real.

        The factors are matrices of one type: that of `out`, or a `factor_type`. Each is contiguous or the
        transpose of a contiguous one. No size is 0.
        """

    def batched_matmul(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        """The (G, M, N) products of (G, M, K) and (G, K, N) real matrices, which have any strides."""

    def softmax_terms(
        self,
        first: int,
        *,
        logits: DeviceArray,
        labels: DeviceArray,
        max: DeviceArray,
        sum_exp: DeviceArray,
        target_logit: DeviceArray,
        out: DeviceArray,
        sum_exp_row: DeviceArray | None = None,
    ) -> None:
        """Fold a tile of (rows, classes) logits, whose first class is `first`, into each row's running softmax.

            max           (rows)           rises to the largest logit, and both sums shrink by exp(old − new max)
            out           (rows, classes)  = exp(logits − max)
            sum_exp       (rows)           += Σ out, before it is rounded
            sum_exp_row   (rows, width)    only shrinks: the caller adds its product of `out`
            target_logit  (rows)           = the label's logit, in rows whose label lies in the tile

        While a row's max is −∞ its `out` is 0. NaN or +∞ makes its `sum_exp` NaN, and NaN its max too, for good.
        All arrays are contiguous and real, but that `sum_exp` is float64, `labels` are int64, and `out` has a
        `factor_type`. It may be `logits`.
        """

    def softmax_gradient(
        self,
        first: int,
        *,
        logits: DeviceArray,
        labels: DeviceArray,
        shift: DeviceArray,
        factor: DeviceArray,
        target_weight: DeviceArray,
        out: DeviceArray,
    ) -> None:
        """out = factor·exp(logits − shift), less `target_weight` at the label, for a tile as in `softmax_terms`.

        `shift`, `factor` and `target_weight` are real and shaped (rows).
        """

    def gather_dot(
        self,
        *,
        source: DeviceArray,
        rows: DeviceArray,
        vectors: DeviceArray,
        out: DeviceArray,
        squares: DeviceArray | None = None,
    ) -> None:
        """out[i, j] = vectors[i]·source[rows[i, j]], and squares[i, j] is the squared norm of that row.

        All are contiguous matrices: `source` of any float type, `rows` int64, and the others real.
        """

    def keep_largest(
        self,
        first: int,
        k: int,
        *,
        logits: DeviceArray,
        scores: DeviceArray,
        classes: DeviceArray,
        counts: DeviceArray,
        floors: DeviceArray,
        ids: DeviceArray | None = None,
        excluded: DeviceArray | None = None,
        ends: DeviceArray | None = None,
        is_last: bool = False,
    ) -> None:
        """Offer a tile of logits, whose first class is `first`, to each row's shortlist for its k best.

            scores, classes  (rows, capacity)  a row's first counts[row] candidates, in the order in which they came
            floors           (rows)            what a logit must exceed to join them; NaN at first
            ids              like the logits   their classes, if those are not a run. One below 0 is no class
            excluded, ends                     the classes that never join: each row's rising run, and where it ends

        A full list is cut down to its k best, which raises its floor. NaN ranks with +∞, and among equals the earlier
        wins. After the tile that `is_last`, a row's first k places hold its k best, and then −∞ with the class −1.
        The capacity is a multiple of 64 above k. All arrays are contiguous, and real or int64.
        """

    def optimize(
        self,
        update: Update,
        *,
        value: DeviceArray,
        grad: DeviceArray,
        first: DeviceArray | None = None,
        second: DeviceArray | None = None,
        highest: DeviceArray | None = None,
        rows: DeviceArray | None = None,
    ) -> None:
        """Apply an update in place to contiguous real matrices of one shape, or with a `second` of one column.

        With `rows`, distinct int64, it changes only those, and row k of `grad` is the gradient of rows[k].
        Without them it sets `grad` to 0.
        """

    def squared_norm(self, *, source: DeviceArray, out: DeviceArray) -> None:
        """out[0] = Σ source² over a contiguous real array, in float64 and deterministic."""
