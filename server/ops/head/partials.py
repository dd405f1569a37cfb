"""The first pass over a head's logits: each row's state over a span of classes."""

import numpy as np

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.loss.reduction import weighted

from .state import SoftmaxState, origin
from .tiles import Head, Span, Tile


def partial_state(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    labels: DeviceArray,
    matrix: DeviceArray,
    bias: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    **members: DeviceArray,
) -> None:
    """Write the `members` of a SoftmaxState.

    hidden (rows, width), labels (rows), matrix (classes, width), bias and weight (classes), probabilities (rows, span).
    """
    xp, head, state = backend.xp, Head(backend, span, matrix, bias, hidden.dtype), SoftmaxState(**members).clear()
    if state.argmax is None and state.sum_exp_logit is None and state.sum_soft is None:
        for tile in head.tiles(hidden):
            _add_exponentials(backend, head, tile, labels, state, head.factor_like(tile.logits, over=True))
        return

    part = SoftmaxState(**{name: xp.empty(array.shape, array.dtype) for name, array in members.items()})
    for tile in head.tiles(hidden):
        slope = _add_exponentials(backend, head, tile, labels, part.clear(), head.factor_like(tile.logits, over=False))
        logits, shifted = tile.logits, tile.logits - origin(xp, part.max)[:, None]
        if part.argmax is not None:
            first_nan = xp.argmax(xp.isnan(logits), axis=1)
            part.argmax[...] = xp.where(xp.isnan(part.max), first_nan, xp.argmax(logits, axis=1)) + tile.classes.start
        if part.sum_exp_logit is not None:
            part.sum_exp_logit[...] = weighted(xp, xp.exp(shifted), shifted).sum(axis=1)
        if (soft := head.soft_target(tile, weight, probabilities)) is not None:
            has_zeros = weight is not None or probabilities is not None
            part.sum_soft[...] = soft.sum(axis=1, dtype=np.float64)
            part.sum_soft_logit[...] = (weighted(xp, soft, shifted) if has_zeros else soft * shifted).sum(axis=1)
            if part.sum_soft_row is not None:
                soft = head.as_factor(soft if slope is None else soft * slope)
                backend.matmul(soft, tile.matrix, product := part.sum_soft_row[: len(soft)])
                part.sum_soft_row[len(soft) :] = product[:1]  # if all rows have the same
        state.merge(xp, part)


def _add_exponentials(
    backend: Backend, head: Head, tile: Tile, labels: DeviceArray, state: SoftmaxState, exps: DeviceArray
) -> DeviceArray | None:
    """Merge a tile into the members that the back end's fused loop knows. Returns z′, if that was needed."""
    slope = None if state.sum_exp_row is None else head.transform.slope(backend.xp, tile.logits)
    backend.softmax_terms(
        tile.classes.start,
        logits=tile.logits,
        labels=labels,
        max=state.max,
        sum_exp=state.sum_exp,
        target_logit=state.target_logit,
        out=exps,
        sum_exp_row=state.sum_exp_row,
    )
    if state.sum_exp_row is not None:
        factor = exps if slope is None else head.as_factor(exps.astype(slope.dtype, copy=False) * slope)
        backend.matmul(factor, tile.matrix, state.sum_exp_row, add=True)
    return slope
