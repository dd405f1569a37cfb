"""Compares a function of the adapter with its namesake in `torch.nn.functional`."""

import functools

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lossd.client.torch as remote


def both(name, client):
    return functools.partial(getattr(remote, name), client=client), getattr(F, name)


def labelled(rows=6, classes=5, dtype=torch.float32):
    """Logits that require a gradient, and labels of which the first is ignored."""
    target = torch.randint(classes, (rows,))
    target[0] = -100
    return (2 * torch.randn(rows, classes)).to(dtype).requires_grad_(), target


def check_parity(client, name, *arguments, **options):
    """The same type as PyTorch's, and the values and gradients that PyTorch has in float64, rounded."""
    ours, theirs = both(name, client)
    wide = functools.partial(_each_float, lambda x: x.detach().double().requires_grad_(x.requires_grad))
    exact_arguments, exact_options = wide(arguments), dict(zip(options, wide(options.values()), strict=True))
    expected, output = theirs(*exact_arguments, **exact_options), ours(*arguments, **options)
    assert output.dtype == theirs(*arguments, **options).dtype
    assert_close(output, expected.to(output.dtype), equal_nan=True)

    leaves, exact_leaves = _leaves(*arguments, *options.values()), _leaves(*exact_arguments, *exact_options.values())
    upstream = torch.randn_like(output)
    wanted = torch.autograd.grad(expected, exact_leaves, upstream.double())
    for leaf, gradient, exact in zip(leaves, torch.autograd.grad(output, leaves, upstream), wanted, strict=True):
        assert gradient.layout == exact.layout
        assert_close(gradient.to_dense(), exact.to_dense().to(leaf.dtype))


def _each_float(change, values):
    return [change(each) if torch.is_tensor(each) and each.is_floating_point() else each for each in values]


def _leaves(*values):
    return [each for each in values if torch.is_tensor(each) and each.requires_grad]
