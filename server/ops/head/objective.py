"""Each row's loss as a function of its softmax state, and the factors of its gradient. For the host or the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lossd.server.kernels import DeviceArray, SoftmaxOptions
from lossd.server.ops.loss.reduction import weighted

from .state import Normalizer, SoftmaxState
from .tiles import DeviceArrays, Span, Tile


class RowLoss(NamedTuple):
    """Each row's loss, and its derivatives by the arguments of a LossFunction."""

    value: DeviceArray
    d_lse: DeviceArray | float
    d_label_nll: DeviceArray | float
    d_soft_nll: DeviceArray | float


type LossFunction = Callable[[Any, SoftmaxOptions, DeviceArray, DeviceArray, DeviceArray, DeviceArray], RowLoss]


def cross_entropy(
    xp: Any,
    options: SoftmaxOptions,
    label_weight: DeviceArray,
    lse: DeviceArray,
    label_nll: DeviceArray,
    soft_nll: DeviceArray,
) -> RowLoss:
    """All are (rows) float64: `label_nll` is −log softmax at the label, and `soft_nll` is −Σ soft·log softmax."""
    value = weighted(xp, label_weight, label_nll) + soft_nll
    if options.z_loss:
        value += options.z_loss * lse * lse
    return RowLoss(value, 2 * options.z_loss * lse, label_weight, 1.0)


class Factors(NamedTuple):
    """d loss / d z = of_softmax·softmax − of_label·one_hot(label) − of_soft·soft. All are (rows) float64."""

    of_softmax: DeviceArray
    of_label: DeviceArray
    of_soft: DeviceArray


class Objective(NamedTuple):
    """Another loss is another `function`. Its methods take each row's `label_weight`, `scale` and `soft_mass`."""

    function: LossFunction
    options: SoftmaxOptions
    classes: int

    def row_loss(self, xp: Any, state: SoftmaxState, normalizer: Normalizer, by_row: DeviceArrays) -> RowLoss:
        soft_nll = xp.zeros(len(state.max))
        if state.sum_soft is not None:
            soft_nll = state.sum_soft * normalizer.nll(state.max) - state.sum_soft_logit
        label_nll = normalizer.nll(state.target_logit)
        return self.function(xp, self.options, by_row["label_weight"], normalizer.lse(xp), label_nll, soft_nll)

    def factors(self, xp: Any, state: SoftmaxState, normalizer: Normalizer, by_row: DeviceArrays) -> Factors:
        """Without a `soft_mass`, which is Σ soft over all classes, the state must be that of them all."""
        loss, scale = self.row_loss(xp, state, normalizer, by_row), by_row["scale"]
        of_softmax = loss.d_lse + loss.d_label_nll
        if (soft_mass := by_row.get("soft_mass", state.sum_soft)) is not None:
            of_softmax = of_softmax + loss.d_soft_nll * soft_mass
        return Factors(scale * of_softmax, scale * loss.d_label_nll, scale * loss.d_soft_nll)

    def soft_target(
        self, xp: Any, span: Span, tile: Tile, weight: DeviceArray | None, probabilities: DeviceArray | None
    ) -> DeviceArray | None:
        """All but the label's term of the q in `Backend.row_softmax`, given the span's (rows, span) probabilities.

        It is (rows, classes), or (1, classes) if all rows have the same, or None if it is 0.
        """
        smoothing, real = self.options.smoothing, tile.logits.dtype
        if probabilities is None and not smoothing:
            return None
        part = xp.full((1, tile.logits.shape[1]), smoothing / self.classes, real)
        if probabilities is not None:
            part = part + (1 - smoothing) * probabilities[:, span.within(tile.classes)].astype(real)
        return part if weight is None else part * weight[tile.classes]


def normalizer_of(xp: Any, state: SoftmaxState, given: DeviceArrays | None = None) -> Normalizer:
    """The one among the `given` arrays, or else the state's own."""
    if given and "shift" in given:
        return Normalizer(given["shift"], given["log_sum_exp"])
    return Normalizer(state.max, xp.log(state.sum_exp))
