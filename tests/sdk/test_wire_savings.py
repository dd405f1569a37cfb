"""Backward sends no input that it does not read, and gets no gradient that is mostly zeros in full."""

import numpy as np
import pytest
from support.oracle import check_op, normal, refusal

from lossd.client import Spec, TooLarge


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((700, 1000), 1), ((2, 20, 40_000), 1), ((3, 50, 2000), -1), ((70_000,), 0)]
)
def test_a_compact_gradient_of_nll_loss_is_the_dense_one(client, rng, shape, axis, dtype):
    target = np.asarray(rng.integers(shape[axis], size=np.delete(shape, axis)))
    target.reshape(-1)[1::3] = -100
    call = {"input": normal(rng, shape, dtype), "target": target, "weight": rng.random(shape[axis])}
    check_op(client, rng, "nll_loss", axis=axis, reduction="none", **call)


@pytest.mark.parametrize(("op", "options"), [("embedding", {"padding_idx": 0}), ("embedding_bag", {"mode": "max"})])
@pytest.mark.parametrize("bags", [0, 30])
def test_a_compact_gradient_of_a_table_is_the_dense_one(client, rng, op, options, bags):
    check_op(client, rng, op, input=rng.integers(50, size=(bags, 4)), weight=normal(rng, (5000, 9)), **options)


def test_neither_logits_nor_zeros_travel_for_nll_loss(gated_client):
    """Its 256 MiB would not fit this server's 64."""
    target = np.arange(1024) * 7
    grad = gated_client.backward(
        "nll_loss", 2.0, input=Spec((1024, 65536), "float32"), target=target, reduction="sum"
    ).input
    assert grad.shape == (1024, 65536)
    assert (grad[np.arange(1024), target] == -2).all()
    assert np.count_nonzero(grad) == 1024


def test_an_omitted_input_of_any_size_costs_the_server_no_work(client):
    with pytest.raises(TooLarge):
        client.backward("nll_loss", 1.0, input=Spec((1, 2**40), "float32"), target=[0])
    call = {"input": [2**49], "weight": Spec((2**50, 2), "float64")}
    with pytest.raises(TooLarge, match="the client has no memory"):
        client.backward("embedding", [[1.0, 2.0]], **call)
    grad = client.futures.backward("embedding", [[1.0, 2.0]], sparse=True, **call).result().weight
    assert (grad.indices.tolist(), grad.values.tolist()) == ([2**49], [[1, 2]])


def test_an_input_that_backward_reads_cannot_be_left_out(client):
    assert "is a Spec" in refusal(client.backward, "relu", [1.0], input=Spec((1,), "float64"))
