"""A head's gradients, given the merged state. Their `of_…` arguments are each row's factors in d loss / d z."""

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.loss.reduction import weighted

from .tiles import Head, Span, cuts


def hidden_gradient(
    backend: Backend,
    options: None,
    *,
    matrix: DeviceArray,
    labels: DeviceArray,
    sum_exp_row: DeviceArray,
    of_exp: DeviceArray,
    of_label: DeviceArray,
    of_soft: DeviceArray,
    grad: DeviceArray,
    sum_soft_row: DeviceArray | None = None,
) -> None:
    """The sums and `grad` are (rows, width), and the factors (rows, 1)."""
    gradient = of_exp * sum_exp_row - of_label * matrix[labels].astype(sum_exp_row.dtype)
    grad[...] = (gradient if sum_soft_row is None else gradient - of_soft * sum_soft_row).astype(grad.dtype, copy=False)


def head_gradient(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    labels: DeviceArray,
    by_row: DeviceArray,
    matrix: DeviceArray,
    bias: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    **grads: DeviceArray,
) -> None:
    """The second pass: `grad_matrix` (span, width), `grad_bias` (span) and `grad_probabilities` (rows, span).

    `by_row` (5, rows) holds a shift, lse − shift, and the factors of exp(z − shift), the label and the soft target.
    """
    xp, real, scale = backend.xp, by_row.dtype, span.transform.scale
    head = Head(backend, span, matrix, bias, hidden.dtype)
    for classes in cuts(span.classes, backend.tile_rows):
        columns, size = head.within(classes), classes.stop - classes.start
        sums = {"grad_matrix": xp.zeros((size, matrix.shape[1]), real), "grad_bias": xp.zeros(size, real)}
        for rows in cuts(range(len(hidden)), backend.tile_elements // size):
            states, (shift, log_sum_exp, of_exp, of_label, of_soft) = head.as_factor(hidden[rows]), by_row[:, rows]
            tile = head.tile(states, classes)
            if "grad_probabilities" in grads:
                of_log = (span.smoothing - 1) * of_soft[:, None] * (1 if weight is None else weight[classes])
                part = weighted(xp, of_log, tile.logits - shift[:, None] - log_sum_exp[:, None])
                grads["grad_probabilities"][rows, columns] = part.astype(grads["grad_probabilities"].dtype)

            soft = head.soft_target(tile, weight, None if probabilities is None else probabilities[rows])
            slope = span.transform.slope(xp, tile.logits)
            is_final = soft is None and slope is None and scale == 1 and "grad_bias" not in grads
            grad = head.factor_like(tile.logits, over=True) if is_final else tile.logits
            backend.softmax_gradient(
                classes.start,
                logits=tile.logits,
                labels=labels[rows],
                shift=shift,
                factor=of_exp,
                target_weight=of_label,
                out=grad,
            )
            if soft is not None:
                grad -= of_soft[:, None] * soft
            if slope is not None:
                grad *= slope
            if scale != 1:
                grad *= scale
            if "grad_bias" in grads:
                sums["grad_bias"] += grad.sum(axis=0)
            if "grad_matrix" in grads:
                backend.matmul(head.as_factor(grad).T, states, sums["grad_matrix"], add=rows.start > 0)

        for name in sums.keys() & grads.keys():
            part = sums[name].astype(grads[name].dtype, copy=False)
            if span.adds:
                grads[name][columns] += part
            else:
                grads[name][columns] = part
