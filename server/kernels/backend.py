"""What a back end supplies: an array namespace, a way to run a batch, and the loops written by hand."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

DeviceArray: TypeAlias = Any  # an array of the back end's namespace


_MOST_BYTES_COMPARED = 1024**2


class Shared:
    """An array that every slice of a request reads whole, and that is moved to the device once."""

    def __init__(self, host: NDArray[Any]) -> None:
        self._host, self._moved, self._lock = host, None, threading.Lock()

    def on_device(self, move: Callable[[NDArray[Any]], DeviceArray]) -> DeviceArray:
        with self._lock:
            if self._moved is None:
                self._moved = move(self._host)
            return self._moved

    def key(self) -> Hashable:
        host = self._host
        return (host.dtype, host.shape, host.tobytes()) if host.nbytes <= _MOST_BYTES_COMPARED else self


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


class Backend(Hashable, Protocol):
    name: str
    xp: ModuleType
    workers: int  # threads that may be in `run` at once
    slice_bytes: int  # the most work in a batch or in a slice of a large request
    inline_bytes: int  # work that takes less time than handing it to another thread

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
        must be in range. The logarithm is log1p of the terms beside the peak's, so that a loss near 0
        keeps its digits, as does its gradient under plain labels. Outputs that are left out are not computed.

        Arrays with a class axis have any float type and strides, and a gradient may lie over its input.
        Those with a value for each position are contiguous and shaped (outer, 1, inner). They and `weight`
        have the type of the arithmetic, float32 or float64, except that `labels` and `argmax` are int64.
        """
