"""sampled_cross_entropy against PyTorch."""

import numpy as np
import pytest
from support.heads import draw_sampled
from support.oracle import FLOATS, INTEGERS, assert_close, check_op, check_refused, normal

OP = "sampled_cross_entropy"

# Positions, width, classes and negatives.
REGIMES = {
    "one row": ((), 5, 7, 4),
    "many repeats": ((3, 4), 16, 9, 12),
    "few repeats": ((5,), 37, 300, 3),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("regime", REGIMES)
def test_random_options(client, device, rng, regime, dtype):
    factors = np.dtype(dtype) if dtype == "bfloat16" and device != "cpu" else None
    for _ in range(6):
        check_op(client, rng, OP, factors=factors, **draw_sampled(rng, *REGIMES[regime], dtype))


@pytest.mark.parametrize(("negatives", "are_shared"), [(3000, True), (150, False)])
def test_several_blocks_and_spans(client, device, rng, negatives, are_shared):
    if device == "emulated":
        pytest.skip("a GPU takes this call in one tile")
    for positions in 3, 290:
        width = 100 if positions == 3 or not are_shared else 8
        check_op(client, rng, OP, **draw_sampled(rng, (positions,), width, 5000, negatives, are_shared=are_shared))


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_no_negatives_is_no_loss(client, rng, shape):
    call = {"input": normal(rng, (3, 4)), "linear_weight": normal(rng, (5, 4)), "target": [0, 4, 2]}
    call |= {"negatives": np.empty(shape, int), "target_log_q": normal(rng, 3)}
    assert client.forward(OP, **call).output == 0
    assert not any(np.any(each) for each in dict(client.backward(OP, 1.0, **call)).values())


def test_all_classes_as_negatives_give_the_full_loss(client, rng):
    call = {"input": normal(rng, (6, 4)), "linear_weight": normal(rng, (9, 4)), "target": [0, 8, 3, 3, -100, 1]}
    full = client.value_and_gradient("linear_cross_entropy", outputs="grad_linear_weight", **call)
    for negatives in np.arange(9), np.tile(np.arange(9), (6, 1)):
        sampled = client.value_and_gradient(OP, outputs="grad_linear_weight", negatives=negatives, **call)
        for name, result in dict(sampled).items():
            assert_close(result, full[name])


def test_a_sparse_gradient_has_only_the_rows_that_counted_positions_drew(client, rng):
    call = {"input": np.float32([[1, 2], [np.nan, np.inf]]), "linear_weight": normal(rng, (50, 2)), "target": [7, -100]}
    for negatives, rows in ([[3, 7, 3], [9, 9, 1]], [3, 7]), ([40, 3], [3, 7, 40]):
        grads = client.backward(OP, 1.0, negatives=negatives, sparse=True, **call)
        assert grads.linear_weight.indices.tolist() == rows
        assert np.isfinite(grads.linear_weight.values).all()
        assert grads.input[1].tolist() == [0, 0]
    nothing = client.backward(OP, 1.0, negatives=[40, 3], sparse=True, **call | {"target": [-100, -100]})
    assert nothing.linear_weight.values.shape == (0, 2)


def test_a_large_head_that_is_sent_along_gets_its_whole_gradient(client, rng):
    """Only its drawn rows travel back."""
    check_op(client, rng, OP, **draw_sampled(rng, (4,), 16, 9000, 5) | {"sparse": None})


@pytest.mark.parametrize("shape", [(3,), (0, 3)])
def test_an_empty_batch(client, rng, shape):
    call = {"input": np.zeros((0, 4)), "linear_weight": normal(rng, (5, 4)), "linear_bias": np.zeros(5), "target": []}
    call |= {"negatives": np.ones(shape, int), "reduction": "sum"}
    assert client.forward(OP, **call).output == 0
    assert not any(np.any(each) for each in dict(client.backward(OP, 1.0, **call)).values())


def test_ids_of_any_integer_type_give_the_same(client, rng):
    call = {"input": normal(rng, (2, 4)), "linear_weight": normal(rng, (120, 4))}
    for negatives in np.array([5, 119, 5]), np.array([[5, 119], [0, 100]]):
        losses = {
            float(client.forward(OP, target=np.array([119, 3], each), negatives=negatives.astype(each), **call).output)
            for each in INTEGERS
        }
        assert len(losses) == 1


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("negatives[1, 2] is 5, but must be from 0 to 4", {"negatives": [[0, 1, 2], [3, 4, 5]], "by_values": True}),
        ("negatives[0] is -100, but must be from 0 to 4", {"negatives": [-100, 1, 2], "by_values": True}),
        ("target[1] is 5, but must be from 0 to 4", {"target": [0, 5], "by_values": True}),
        ("negatives has shape (3, 3), but needs (K) for all positions, or (2, K)", {"negatives": np.ones((3, 3), int)}),
        ("negatives has shape (), but needs (K)", {"negatives": 1}),
        ("negatives is float64, but must be integer", {"negatives": np.ones(3)}),
        ("log_q has shape (2, 3), but needs that of negatives, (3,)", {"log_q": np.ones((2, 3))}),
        ("target_log_q has shape (2, 1), but needs the positions', (2,)", {"target_log_q": np.ones((2, 1))}),
        ("target is float64, but must be integer", {"target": np.ones((2, 5))}),
        ("margin is 0.3, but only a cosine takes a margin", {"margin": 0.3}),
        ("a cosine has no bias", {"cosine": True, "linear_bias": np.ones(5)}),
    ],
)
def test_refusals(client, words, changes):
    call = {"input": np.ones((2, 4)), "linear_weight": np.ones((5, 4)), "target": [0, 1], "negatives": [1, 2, 3]}
    check_refused(client, OP, words, **call | changes)
