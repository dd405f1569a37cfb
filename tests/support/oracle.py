"""One comparison for every op: shape, type, values and gradients, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch

from lossd.client import InvalidArgument, Spec

from . import references

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]

# What arithmetic may lose, as a share of the largest value. A 16-bit result adds its one rounding.
_ARITHMETIC = {"float64": 1e-13, "float32": 4e-6, "bfloat16": 2**-7}
_LOSSES = {"nll_loss", "cross_entropy", "linear_cross_entropy", "sampled_cross_entropy"}


def arithmetic_type(dtype):
    return np.dtype("float64" if dtype == "float64" else "float32")


def normal(rng, shape, dtype="float32", scale=3):
    return np.asarray(scale * rng.standard_normal(shape)).astype(dtype)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def assert_close(actual, expected, *, arithmetic=None, at_least=0.0):
    """`arithmetic` is the type that computed the result, and `at_least` the size of the terms that it summed."""
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected)
        return
    size = np.abs(expected[np.isfinite(expected)]).max(initial=at_least)
    slack = _ARITHMETIC[(arithmetic or arithmetic_type(actual.dtype)).name] * size
    stored = ml_dtypes.finfo(actual.dtype)
    rounding = {"rtol": float(stored.eps) / 2, "atol": slack + float(stored.smallest_subnormal) / 2}
    np.testing.assert_allclose(actual.astype(np.float64), expected, **rounding)


def _as_torch(array):
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else np.float64))


def check_op(client, rng, op, *, outputs=(), factors=None, **arguments):
    """Check Forward, InferShape, and Backward for every input that has a gradient. Returns what they gave.

    `factors` is the type that the gradients' matrix products take, if it is narrower than the arithmetic's.
    """
    arguments = {name: value for name, value in arguments.items() if value is not None}
    inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    tensors = {name: _as_torch(array) for name, array in inputs.items()}
    declared = client.list_ops()[op].inputs
    leaves = {
        each.name: tensors[each.name].requires_grad_()
        for each in declared
        if each.differentiable and each.name in tensors and tensors[each.name].is_floating_point()
    }
    expected = getattr(references, op)(**arguments | tensors)

    stored = inputs[next(iter(leaves))].dtype if leaves else np.dtype("int64")
    real = arithmetic_type(stored)
    out = client.forward(op, outputs=outputs, **arguments)
    assert out.output.dtype == (real if op in _LOSSES else stored)
    assert set(outputs) <= set(out)
    for name, result in out.items():
        assert_close(result, expected[name].detach(), arithmetic=real, at_least=op in _LOSSES)
    specs = client.infer_shape(op, outputs=outputs, **arguments)
    for name, result in out.items():
        sized_by_values = op == "one_hot" and "num_classes" not in arguments
        assert specs[name] == Spec((*result.shape[:-1], None) if sized_by_values else result.shape, result.dtype)
    assert set(specs) == set(out)
    if not leaves:
        return out, None, {}

    upstream = normal(rng, out.output.shape, out.output.dtype, scale=1)
    grads = client.backward(op, upstream, gradients=leaves, **arguments)
    wanted = torch.autograd.grad(expected["output"], list(leaves.values()), _as_torch(upstream))
    assert set(grads) == set(leaves)
    for name, gradient in zip(leaves, wanted, strict=True):
        given = grads[name]
        if name in ("weight", "linear_weight") and arguments.get("sparse"):
            assert (np.diff(given.indices) > 0).all()
            given = np.zeros(inputs[name].shape, given.values.dtype)
            given[grads[name].indices] = grads[name].values
        assert given.dtype == inputs[name].dtype
        assert_close(given, gradient, arithmetic=factors or real)
    return out, upstream, grads


def refusal(call, *arguments, **keywords):
    with pytest.raises(InvalidArgument) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def check_refused(client, op, words, *, by_values=False, **arguments):
    """Forward and Backward say `words`, as does InferShape unless only the tensors' values are wrong."""
    assert words in refusal(client.forward, op, **arguments)
    if by_values:
        upstream = np.ones(client.infer_shape(op, **arguments).output.shape)
    else:
        upstream = 1.0
        assert words in refusal(client.infer_shape, op, **arguments)
    assert words in refusal(client.backward, op, upstream, **arguments)
