"""Each op in PyTorch, under lossd's names. Float tensors arrive as float64, and integer ones as int64."""

import math

import numpy as np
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


def _head_logits(input, rows, bias, is_label, cosine=False, margin=0.0, angular_margin=0.0):
    """`rows` are (…, classes, width), or the same for all positions."""
    if cosine:
        input, rows = F.normalize(input, dim=-1), F.normalize(rows, dim=-1)
    products = F.linear(input, rows) if rows.ndim == 2 else (rows @ input[..., None])[..., 0]
    logits = products if bias is None else products + bias
    if not (margin or angular_margin):
        return logits
    angles = torch.where(is_label, logits, 0).acos() + angular_margin
    widened = torch.where(angles > math.pi, logits - angular_margin * math.sin(angular_margin), angles.cos())
    return torch.where(is_label, widened - margin, logits)


def _head_options(arguments):
    return {name: arguments.pop(name) for name in ("cosine", "margin", "angular_margin") if name in arguments}


def linear_cross_entropy(input, linear_weight, target, linear_bias=None, **arguments):
    is_label = None
    if not target.is_floating_point():
        is_label = target[..., None] == torch.arange(len(linear_weight))
    logits = _head_logits(input, linear_weight, linear_bias, is_label, **_head_options(arguments))
    return cross_entropy(logits, target, axis=-1, **arguments)


def sampled_cross_entropy(
    input,
    linear_weight,
    target,
    negatives,
    linear_bias=None,
    log_q=None,
    target_log_q=None,
    logit_scale=1.0,
    ignore_index=-100,
    sparse=False,
    **arguments,
):
    labels = torch.where(target == ignore_index, 0, target)[..., None]
    ids = torch.cat([labels, negatives.expand(*target.shape, negatives.shape[-1])], dim=-1)
    is_label, bias = torch.arange(ids.shape[-1]) == 0, None if linear_bias is None else linear_bias[ids]
    logits = logit_scale * _head_logits(input, linear_weight[ids], bias, is_label, **_head_options(arguments))
    logits = logits - (0 if log_q is None else F.pad(log_q, (1, 0)))
    logits = logits - (0 if target_log_q is None else target_log_q[..., None] * is_label)
    logits = logits.masked_fill((ids == labels) & ~is_label, -math.inf)
    return cross_entropy(logits, torch.where(target == ignore_index, -100, 0), axis=-1, **arguments)


def log_softmax(input, axis=-1):
    return {"output": input.log_softmax(axis)}


def _renormed(weight, max_norm, norm_type):
    """PyTorch rescales the table itself, and then differentiates with respect to the rescaled table."""
    if max_norm is None:
        return weight
    rescaled = weight.detach().clone()
    F.embedding(torch.arange(len(weight)), rescaled, max_norm=max_norm, norm_type=norm_type)
    return weight - weight.detach() + rescaled


def embedding(input, weight, max_norm=None, norm_type=2.0, sparse=False, **options):
    return {"output": F.embedding(input, _renormed(weight, max_norm, norm_type), **options)}


def embedding_bag(input, weight, max_norm=None, norm_type=2.0, sparse=False, scale_grad_by_freq=False, **options):
    if scale_grad_by_freq:  # which PyTorch gets wrong for bags
        counts = torch.bincount(input.flatten(), minlength=len(weight)).clamp(min=1)[:, None]
        weight.register_hook(lambda gradient: gradient / counts)
    if input.ndim == 2:
        options.pop("include_last_offset", None)
    return {"output": F.embedding_bag(input, _renormed(weight, max_norm, norm_type), **options)}


def one_hot(input, num_classes=-1):
    return {"output": F.one_hot(input, num_classes)}


def relu(input, threshold=0.0):
    return {"output": F.threshold(input, threshold, threshold)}


def leaky_relu(input, alpha=0.1):
    return {"output": F.leaky_relu(input, alpha)}


def prelu(input, slope, axis=1):
    if slope.numel() == 1:
        return {"output": F.prelu(input, slope)}
    return {"output": F.prelu(input.movedim(axis, 0)[None], slope)[0].movedim(0, axis)}


def pad(input, before, after=(), value=0.0, mode="constant"):
    """numpy.pad says where each element comes from, and PyTorch differentiates the lookup."""
    margins = [[0, 0] for _ in input.shape]
    for axis, size in enumerate(before):
        margins[axis] = [size, size]
    for axis, size in enumerate(after):
        margins[axis][1] = size
    places = np.pad(np.arange(1, input.numel() + 1).reshape(input.shape), margins, mode)
    return {"output": torch.cat([input.new_tensor([value]), input.flatten()])[places]}


def conv2d_nchw(input, weight, **options):
    return {"output": F.conv2d(input, weight, **options)}


def conv2d_hwcn(input, weight, **options):
    return {"output": F.conv2d(input.permute(3, 2, 0, 1), weight.permute(3, 2, 0, 1), **options).permute(2, 3, 1, 0)}


def depthwise_conv2d_nchw(input, weight, **options):
    return {"output": F.conv2d(input, weight.flatten(0, 1)[:, None], groups=len(weight), **options)}


def depthwise_conv2d_nhwc(input, weight, **options):
    output = depthwise_conv2d_nchw(input.permute(0, 3, 1, 2), weight.permute(2, 3, 0, 1), **options)["output"]
    return {"output": output.permute(0, 2, 3, 1)}


def group_conv2d_ngchw(input, weight, **options):
    output = F.conv2d(input.flatten(1, 2), weight.transpose(1, 2).flatten(0, 1), groups=len(weight), **options)
    return {"output": output.unflatten(1, (len(weight), -1))}


def _strided_parts(block_shape):
    return [
        (slice(None), *map(slice, offset, [None] * len(offset), block_shape)) for offset in np.ndindex(*block_shape)
    ]


def space_to_batch_nd(input, block_shape, pad_before=None, pad_after=None, pad_value=0.0):
    before, after = ([0, *(each or [0] * len(block_shape))] for each in (pad_before, pad_after))
    padded = pad(input, before, after, pad_value)["output"]
    return {"output": torch.cat([padded[part] for part in _strided_parts(block_shape)])}


def batch_to_space_nd(input, block_shape, crop_begin=None, crop_end=None):
    rank, zeros = len(block_shape), [0] * len(block_shape)
    space = [size * block for size, block in zip(input.shape[1 : 1 + rank], block_shape, strict=True)]
    whole = input.new_empty(len(input) // math.prod(block_shape), *space, *input.shape[1 + rank :])
    for part, values in zip(_strided_parts(block_shape), input.split(len(whole)), strict=True):
        whole[part] = values
    crops = [
        slice(begin, size - end) for size, begin, end in zip(space, crop_begin or zeros, crop_end or zeros, strict=True)
    ]
    return {"output": whole[:, *crops]}
