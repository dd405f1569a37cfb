"""Each op in PyTorch, under lossd's names. Float tensors arrive as float64, and integer ones as int64."""

import torch
import torch.nn.functional as F


def _classes_second(tensor, axis):
    """PyTorch's layout for a loss, with a batch axis even for a single row."""
    if tensor.ndim == 1:
        return tensor[None]
    return tensor.movedim(1 if axis is None else axis, 1)


def _reduce(each, total_weight, shape, sample_weight, reduction, denominator):
    each = each.reshape(shape) * (1 if sample_weight is None else sample_weight)
    divisor = total_weight if denominator is None else denominator
    output = {"none": lambda: each, "sum": each.sum, "mean": lambda: each.sum() / divisor}[reduction]()
    return {"output": output, "total_weight": torch.tensor(total_weight, dtype=torch.float64)}


def _total_weight(labels, weight, ignore_index):
    counted = labels[labels != ignore_index]
    return float(len(counted) if weight is None else weight[counted].sum())


def nll_loss(
    input, target, weight=None, sample_weight=None, reduction="mean", ignore_index=-100, denominator=None, axis=None
):
    rows = _classes_second(input, axis)
    labels = target.reshape(rows.shape[:1] + rows.shape[2:])
    each = F.nll_loss(rows, labels, weight, ignore_index=ignore_index, reduction="none")
    shape = each.shape if input.ndim > 1 else ()
    return _reduce(each, _total_weight(labels, weight, ignore_index), shape, sample_weight, reduction, denominator)


def cross_entropy(
    input,
    target,
    weight=None,
    sample_weight=None,
    reduction="mean",
    ignore_index=-100,
    denominator=None,
    axis=None,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    logit_scale=1.0,
):
    logits = _classes_second(input, axis) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    lse = logits.logsumexp(1)
    if target.is_floating_point():
        target, counted, total_weight = _classes_second(target, axis), 1, float(lse.numel())
    else:
        target = target.reshape(lse.shape)
        counted, total_weight = target != ignore_index, _total_weight(target, weight, ignore_index)
    each = F.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    shape = each.shape if input.ndim > 1 else ()
    return _reduce(each + z_loss * lse**2 * counted, total_weight, shape, sample_weight, reduction, denominator) | {
        "lse": lse.reshape(shape),
        "argmax": logits.argmax(1).reshape(shape),
        "entropy": -(logits.softmax(1) * logits.log_softmax(1)).sum(1).reshape(shape),
    }


def log_softmax(input, axis=-1):
    return {"output": input.log_softmax(axis)}
