"""Cosine heads and their margins, against PyTorch and pytorch-metric-learning."""

import math

import numpy as np
import pytest
import torch
from support.heads import draw_cosine, draw_head, draw_options
from support.oracle import FLOATS, assert_close, check_op, check_refused, normal

LOSSES = pytest.mark.parametrize(
    ("op", "negatives"),
    [
        ("linear_cross_entropy", None),
        ("sampled_cross_entropy", np.arange(4)),
        ("sampled_cross_entropy", np.tile(np.arange(4), (6, 1))),
    ],
    ids=["full", "shared negatives", "own negatives"],
)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("positions", "width", "classes"), [((3, 4), 9, 37), ((3,), 300, 500)])
def test_random_options(client, rng, positions, width, classes, dtype):
    for _ in range(5):
        call = draw_head(rng, positions, width, classes, dtype) | draw_options(rng, positions, classes, dtype)
        check_op(client, rng, "linear_cross_entropy", **call | draw_cosine(rng, call["target"]))


@LOSSES
@pytest.mark.parametrize(
    ("name", "ours"), [("ArcFaceLoss", {"angular_margin": 0.5}), ("CosFaceLoss", {"margin": 0.35})]
)
def test_arcface_and_cosface_are_those_of_metric_learning(client, rng, op, negatives, name, ours):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    hidden, matrix, target = rng.standard_normal((6, 3)), rng.standard_normal((4, 3)), np.array([0, 1, 2, 3, 3, 0])
    hidden[0] = 0.1 - matrix[0]  # whose angle is beyond π less the margin
    loss = getattr(losses, name)(num_classes=4, embedding_size=3, margin=sum(ours.values()), scale=64)
    loss.weight.data, leaf = torch.tensor(matrix), torch.tensor(hidden, requires_grad=True)
    (expected := loss(leaf, torch.tensor(target))).backward()

    call = {"input": hidden, "linear_weight": matrix, "target": target, "negatives": negatives}
    out = client.value_and_gradient(op, outputs="grad_linear_weight", cosine=True, logit_scale=64, **call, **ours)
    assert_close(out.loss, expected.detach())
    assert_close(out.grad, leaf.grad)
    assert_close(out.grad_linear_weight, loss.weight.grad)


@LOSSES
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_are_finite_at_cosines_of_one_and_for_zero_rows(client, rng, op, negatives, dtype):
    matrix = np.array([[2, 0, 0], [0, 0, 0], [1, 2, 3], [0.1, -0.7, 0.3]], dtype)
    hidden = np.array([[3, 0, 0], [-1, 0, 0], [0, 0, 0], [1, 1, 1], [2, 4, 6], -matrix[3]], dtype)
    call = {"input": hidden, "linear_weight": matrix, "target": [0, 0, 2, 1, 2, 3], "negatives": negatives}
    call |= {"cosine": True, "logit_scale": 64, "angular_margin": 0.5, "reduction": "none"}
    out = client.value_and_gradient(op, outputs="grad_linear_weight", **call)
    assert all(np.isfinite(each.astype(float)).all() for each in dict(out).values())
    others = np.exp(64 * np.array([0, -1, -0.1]) / np.linalg.norm(matrix[1:].astype(float), axis=1).clip(1e-12)).sum()
    assert out.loss[1] == pytest.approx(math.log(others) + 64 * (1 + 0.5 * math.sin(0.5)), rel=1e-4)


def test_a_zero_row_has_the_gradient_that_normalize_gives_it(client, rng):
    hidden, matrix = normal(rng, (3, 4), "float64"), normal(rng, (5, 4), "float64")
    hidden[1] = matrix[2] = 0
    check_op(client, rng, "linear_cross_entropy", input=hidden, linear_weight=matrix, target=np.arange(3), cosine=True)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("margin is 0.3, but only a cosine takes a margin. Pass cosine=True.", {"margin": 0.3, "cosine": None}),
        ("angular_margin is 0.5, but only a cosine", {"angular_margin": 0.5, "cosine": False}),
        ("margin is 0.3, but probabilities have no label", {"margin": 0.3, "target": np.ones((2, 5))}),
        ("linear_bias is given, but a cosine has no bias", {"linear_bias": np.ones(5)}),
        ("angular_margin is 28.6, but must be an angle in radians", {"angular_margin": 28.6}),
        ("margin is -0.1, but must be a finite number, 0 or more", {"margin": -0.1}),
    ],
)
def test_refusals(client, words, changes):
    call = {"input": np.ones((2, 4)), "linear_weight": np.ones((5, 4)), "target": [0, 1], "cosine": True}
    check_refused(client, "linear_cross_entropy", words, **call | changes)
