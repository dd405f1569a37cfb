"""A head's gradients, given the merged state. Their `of_…` arguments are each row's factors in d loss / d z."""

from typing import NamedTuple

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.conversions import convert, converted
from lossd.server.ops.loss.reduction import weighted

from .candidates import CandidateTile
from .objective import Objective
from .state import SoftmaxState
from .tiles import DeviceArrays, Head, Span, Tile, as_factor, cuts
from .transform import LogitTransform, through_norm


def hidden_gradient(
    backend: Backend,
    transform: LogitTransform,
    state: SoftmaxState,
    arrays: DeviceArrays,
    of_exp: DeviceArray | None,
    of_label: DeviceArray | None,
    of_soft: DeviceArray | None,
    *,
    out: DeviceArray,
) -> None:
    """The factors are (rows) float64, or None for 0, and `out` is (rows, width)."""
    xp, real, labels = backend.xp, state.max.dtype, arrays["labels"]

    def column(factor: DeviceArray) -> DeviceArray:
        return (transform.scale * factor).astype(real)[:, None]

    grad = xp.zeros(out.shape, real) if of_exp is None else column(of_exp) * state.sum_exp_row
    if of_label is not None:
        for slope in transform.slope(xp, state.target_logit), state.target_slope:
            of_label = of_label if slope is None else of_label * slope
        label_rows = as_factor(backend, transform, arrays["matrix"].take(xp.maximum(labels, 0), axis=0), real)
        grad -= column(xp.where(labels < 0, 0, of_label)) * label_rows
    if of_soft is not None and state.sum_soft_row is not None:
        grad -= column(of_soft) * state.sum_soft_row
    if transform.cosine:
        grad = through_norm(xp, grad, converted(backend, arrays["hidden"], real), out.dtype)
    convert(backend, grad, out)


class SecondPass(NamedTuple):
    """Its kernels read `factors` (rows, 5), which are real: a shift, lse − shift, and the factors in d loss / d x of
    exp(z − shift)·z′, the label's z′ and soft·z′."""

    objective: Objective
    transform: LogitTransform
    span: Span
    adds: bool = False  # to the head's gradient, in place of writing it


def head_gradient(backend: Backend, options: SecondPass, **arrays: DeviceArray) -> None:
    """Any of `grad_matrix` (span, width), `grad_bias` (span) and `grad_probabilities` (rows, span), of a Head.

    The gradient of its `negatives` is that of their rows as factors, and so has yet to go through their norms.
    """
    (objective, transform, span, adds), xp = options, backend.xp
    head, weight, probabilities = Head(backend, transform, arrays), arrays.get("weight"), arrays.get("probabilities")
    factors = xp.ascontiguousarray(arrays["factors"].T)
    for classes in cuts(span.classes, span.saved.panel if span.saved else backend.tile_rows):
        matrix, columns = head.rows(classes), span.within(classes)
        sums = {"grad_matrix": xp.zeros(matrix.shape, head.real), "grad_bias": xp.zeros(len(matrix), head.real)}
        for rows in cuts(range(factors.shape[1]), max(1, backend.tile_elements // len(matrix))):
            hidden = head.hidden(rows)
            tile = head.tile(rows, hidden, classes, matrix, span.saved and span.saved.from_row(rows.start))
            if "grad_probabilities" in arrays:
                shift, log_sum_exp, *_, of_soft = factors[:, rows, None]
                of_log = (objective.options.smoothing - 1) / transform.scale * of_soft
                of_log = of_log if weight is None else of_log * weight[classes]
                part = weighted(xp, of_log, tile.logits - shift - log_sum_exp)
                arrays["grad_probabilities"][rows, columns] = part.astype(arrays["grad_probabilities"].dtype)
            soft = objective.soft_target(xp, span, tile, weight, None if probabilities is None else probabilities[rows])
            grad = _tile_gradient(backend, tile, factors[:, rows], soft, may_be_narrow="grad_bias" not in arrays)
            if "grad_bias" in arrays:
                sums["grad_bias"] += grad.sum(axis=0)
            if "grad_matrix" in arrays:
                factor = converted(backend, grad, head.factor_type).T
                backend.matmul(factor, hidden, sums["grad_matrix"], add=rows.start > 0)

        if transform.cosine and "negatives" not in arrays and "grad_matrix" in arrays:
            own = converted(backend, arrays["matrix"][classes], head.real)
            sums["grad_matrix"] = through_norm(xp, sums["grad_matrix"], own, arrays["grad_matrix"].dtype)
        for name in sums.keys() & arrays.keys():
            part = sums[name].astype(arrays[name].dtype, copy=False)
            if adds:
                arrays[name][columns] += part
            else:
                arrays[name][columns] = part


def candidate_gradient(backend: Backend, options: SecondPass, *, out: DeviceArray, **arrays: DeviceArray) -> None:
    """d loss / d x for each logit of a CandidateTile."""
    tile = CandidateTile(backend, options.transform, arrays, options.span.saved, adds_rows=False)
    out[...] = _tile_gradient(backend, tile, backend.xp.ascontiguousarray(arrays["factors"].T), None)


def _tile_gradient(
    backend: Backend, tile: Tile, factors: DeviceArray, soft: DeviceArray | None, *, may_be_narrow: bool = False
) -> DeviceArray:
    """d loss / d x: real, or in the factors' type if it `may_be_narrow` and needs no further arithmetic."""
    (shift, _, of_exp, of_label, of_soft), cap_slope = factors, tile.cap_slope()
    is_narrow = may_be_narrow and soft is None and cap_slope is None
    grad = tile.room_for_factor(over=True, dtype=None if is_narrow else tile.logits.dtype)
    backend.softmax_gradient(
        tile.classes.start,
        logits=tile.logits,
        labels=tile.labels,
        shift=shift,
        factor=of_exp,
        target_weight=of_label,
        out=grad,
    )
    if soft is not None:
        grad -= of_soft[:, None] * soft
    return tile.times_slope(grad, cap_slope)
