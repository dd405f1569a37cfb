"""linear_top_k against a stable sort."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.heads import stable_top_k
from support.oracle import FLOATS, assert_close, normal, refusal

OP = "linear_top_k"
SIZES = pytest.mark.parametrize(
    ("positions", "width", "classes", "k"),
    [((), 3, 5, 5), ((2, 3), 4, 50, 1), ((300,), 2, 1200, 7), ((2,), 400, 700, 10), ((2,), 400, 700, 400)],
)


def integer_head(rng, positions, width, classes, dtype="float32"):
    """With its logits. Small integers make the products exact and ties common."""
    hidden, matrix, bias = (rng.integers(-3, 4, shape) for shape in [(*positions, width), (classes, width), classes])
    head = {"input": hidden, "linear_weight": matrix, "linear_bias": bias}
    return {name: array.astype(dtype) for name, array in head.items()}, hidden @ matrix.T + bias


def check(out, expected):
    assert_array_equal(out.indices, expected[1])
    assert_array_equal(out.output, expected[0])


@pytest.mark.parametrize("dtype", FLOATS)
@SIZES
def test_it_is_a_stable_sort_of_the_logits(client, device, rng, positions, width, classes, k, dtype):
    if device == "emulated" and positions == (300,):
        positions = (9,)
    head, logits = integer_head(rng, positions, width, classes, dtype)
    check(client.forward(OP, k=k, **head), stable_top_k(logits, k))


@SIZES
def test_exclusions_as_lists_and_as_bags(client, device, rng, positions, width, classes, k):
    if device == "emulated" and positions == (300,):
        positions = (9,)
    head, logits = integer_head(rng, positions, width, classes)
    best = stable_top_k(logits, 3)[1]
    exclude = np.concatenate([best[..., ::-1], rng.integers(classes, size=(*positions, classes))], axis=-1)
    lists = list(exclude.reshape(-1, exclude.shape[-1]))
    check(client.forward(OP, k=k, exclude=exclude.astype("uint16"), **head), stable_top_k(logits, k, lists))

    lists = [each[: rng.integers(len(each)) * (number % 3)] for number, each in enumerate(lists, 1)]
    bags = {"exclude": np.concatenate(lists), "exclude_offsets": np.cumsum([0, *map(len, lists[:-1])])}
    check(client.forward(OP, k=k, **bags, **head), stable_top_k(logits, k, lists))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("k", [1, 40, 300])
def test_logits_in_the_hardest_orders(client, rng, k, dtype):
    tiny = np.finfo(dtype).smallest_normal
    special = rng.choice([nan, inf, -inf, 0.0, -0.0, tiny, -tiny, 1e30, -1e30], 2500)
    few_finite = np.where(rng.random(2500) < 0.01, -1, -inf)
    for bias in np.arange(2500), -np.arange(2500), np.zeros(2500), special, few_finite, rng.standard_normal(2500):
        head = {
            "input": np.zeros((1, 1), dtype),
            "linear_weight": np.ones((2500, 1)),
            "linear_bias": bias.astype(dtype),
        }
        check(client.forward(OP, k=k, **head), stable_top_k(head["linear_bias"][None], k))


def test_nan_is_first_masked_classes_are_last_and_excluded_ones_are_gone(client):
    head = {"input": [0.0], "linear_weight": np.ones((5, 1)), "linear_bias": [-inf, 1, nan, -inf, 2]}
    assert client.forward(OP, k=4, **head).indices.tolist() == [2, 4, 1, 0]
    check(client.forward(OP, k=4, exclude=[2, 0, 2], **head), ([2, 1, -inf, -inf], [4, 1, 3, -1]))
    check(client.forward(OP, k=2, exclude=range(5), **head), ([-inf, -inf], [-1, -1]))
    assert client.forward(OP, k=2, exclude=[], exclude_offsets=[0], **head).indices.tolist() == [2, 4]


def test_cosine(client, rng):
    hidden, matrix = normal(rng, (4, 6)), normal(rng, (90, 6)) * rng.uniform(0.1, 9, (90, 1)).astype("float32")
    hidden[3] = matrix[5] = 0
    units = [each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-12) for each in (hidden, matrix)]
    out, (scores, classes) = (
        client.forward(OP, input=hidden, linear_weight=matrix, k=7, cosine=True),
        stable_top_k(units[0] @ units[1].T, 7),
    )
    assert_array_equal(out.indices, classes)
    assert_close(out.output, scores)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("k is 6, but linear_weight has only 5 classes", {"k": 6}),
        ("exclude[1, 0] is 5, but must be from 0 to 4", {"exclude": [[0], [5]]}),
        ("exclude[2] is -1, but must be from 0 to 4", {"exclude": [0, 1, -1], "exclude_offsets": [0, 1]}),
        ("exclude has shape (3,), but needs (2, K), or 1 axis and exclude_offsets", {"exclude": [0, 1, 2]}),
        ("with exclude_offsets it needs 1 axis", {"exclude": [[0], [1]], "exclude_offsets": [0, 1]}),
        ("but needs a start for each position: (2,)", {"exclude": [0, 1], "exclude_offsets": [0, 1, 2]}),
        ("exclude_offsets[1] is 3, but exclude has only 2", {"exclude": [0, 1], "exclude_offsets": [0, 3]}),
        ("exclude_offsets[0] is 1, but the first bag must start at 0", {"exclude": [0], "exclude_offsets": [1, 1]}),
        ("exclude_offsets is given, but exclude is missing", {"exclude_offsets": [0, 1]}),
        ("a cosine has no bias", {"cosine": True, "linear_bias": np.ones(5)}),
    ],
)
def test_refusals(client, words, changes):
    call = {"input": np.ones((2, 4)), "linear_weight": np.ones((5, 4)), "k": 2}
    assert words in refusal(client.forward, OP, **call | changes)
