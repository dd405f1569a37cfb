"""The second pass over a head's logits, which gives the gradients of the head and of the probabilities."""

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.loss.reduction import weighted

from .tiles import Head, Span, cuts


def head_gradient(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    labels: DeviceArray,
    terms: DeviceArray,
    matrix: DeviceArray,
    bias: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    **grads: DeviceArray,
) -> None:
    """The span's part of `grad_matrix`, `grad_bias` and `grad_probabilities`, over all rows.

    The rows of `terms` are each position's shift, lse − shift, scale, and the factors of exp(z − shift) and
    of its label in d loss / d z.
    """
    xp, options, real = backend.xp, span.softmax, terms.dtype
    head = Head(backend, span, matrix, bias, hidden.dtype)
    for classes in cuts(span.classes, backend.tile_rows):
        columns, size = head.within(classes), classes.stop - classes.start
        sums = {"grad_matrix": xp.zeros((size, matrix.shape[1]), real), "grad_bias": xp.zeros(size, real)}
        for rows in cuts(range(len(hidden)), backend.tile_elements // size):
            states, (shift, rest, scale, factor, share) = head.as_factor(hidden[rows]), terms[:, rows]
            tile = head.tile(states, classes)
            if "grad_probabilities" in grads:
                of_log = -(1 - options.smoothing) * scale[:, None] * (1 if weight is None else weight[classes])
                part = weighted(xp, of_log, tile.logits - shift[:, None] - rest[:, None])
                grads["grad_probabilities"][rows, columns] = part.astype(grads["grad_probabilities"].dtype)

            dense = head.dense_part(tile, weight, None if probabilities is None else probabilities[rows])
            is_plain = dense is None and tile.slope is None and options.logit_scale == 1 and "grad_bias" not in grads
            slopes = head.factor_like(tile.logits, over=True) if is_plain else tile.logits
            backend.softmax_gradient(
                classes.start,
                logits=tile.logits,
                labels=labels[rows],
                shift=shift,
                factor=factor,
                share=share,
                out=slopes,
            )
            if dense is not None:
                slopes -= scale[:, None] * dense
            if tile.slope is not None:
                slopes *= tile.slope
            if options.logit_scale != 1:
                slopes *= options.logit_scale
            if "grad_bias" in grads:
                sums["grad_bias"] += slopes.sum(axis=0)
            if "grad_matrix" in grads:
                backend.matmul(head.as_factor(slopes).T, states, sums["grad_matrix"], add=rows.start > 0)

        for name in sums.keys() & grads.keys():
            part = sums[name].astype(grads[name].dtype, copy=False)
            if span.adds:
                grads[name][columns] += part
            else:
                grads[name][columns] = part
