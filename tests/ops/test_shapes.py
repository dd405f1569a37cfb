"""For every op, InferShape agrees with Forward, whichever size it is not told."""

import numpy as np
import pytest
import torch
from support.cases import BAGS, CASES, HEAD
from support.oracle import normal

from lossd.client import Spec

CALLS = [*CASES, ("one_hot", {}, {"input": BAGS, "num_classes": 4}), ("linear_top_k", HEAD, {"k": 2})]


def test_every_op_has_a_call(client):
    assert {op for op, *_ in CALLS} == set(client.list_ops())


@pytest.mark.parametrize(("op", "shapes", "others"), CALLS, ids=[op for op, *_ in CALLS])
def test_infer_shape_agrees_with_forward(client, rng, op, shapes, others):
    inputs = {name: normal(rng, shape, "float16") for name, shape in shapes.items()}
    inputs |= {name: value.numpy() for name, value in others.items() if torch.is_tensor(value)}
    arguments = others | inputs
    actual = {name: Spec(array.shape, array.dtype) for name, array in client.forward(op, **arguments).items()}
    assert dict(client.infer_shape(op, **arguments)) == actual

    for name, array in inputs.items():
        for axis in range(array.ndim):
            unknown = Spec(np.where(np.arange(array.ndim) == axis, None, array.shape), array.dtype)
            for result, spec in client.infer_shape(op, **arguments | {name: unknown}).items():
                sizes = [
                    real if size is None else size for size, real in zip(spec.shape, actual[result].shape, strict=True)
                ]
                assert Spec(sizes, spec.dtype) == actual[result]
