"""embedding_bags against an embedding_bag of PyTorch's for each feature."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support.features import as_leaves, random_call, random_tables
from support.oracle import FLOATS, assert_close, normal, refusal

SHAPES = [(7, 4), (300, 70), (3, 1), (50, 17), (9, 70)]
TABLES = [np.arange(6.0).reshape(3, 2), np.arange(4.0).reshape(4, 1)]
IDS = [np.array([[0, 2], [1, 1]]), (np.array([3, 0, 1]), np.array([0, 3]))]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("batch_size", "longest"), [(1, 3), (9, 80), (400, 3)])
def test_features_of_every_kind_in_one_call(client, rng, dtype, batch_size, longest):
    tables, call = random_tables(rng, SHAPES, dtype), random_call(rng, SHAPES, batch_size, longest=longest)
    pooled = client.embedding_bags(**call.arguments(tables))
    assert pooled.dtype == dtype
    assert_close(pooled, call.in_torch(as_leaves(tables)).detach())


@pytest.mark.parametrize("flat", [False, True])
def test_the_packed_form_gives_the_gradients_of_tables_and_weights(client, rng, flat):
    tables, weights = random_tables(rng, [(5, 3), (4, 2)], "float64"), normal(rng, 12, "float64")
    ids, offsets = rng.integers(4, size=12), np.array([0, 1])
    arguments = {"input": ids, "sizes": [[2, 4], [2, 3], [2, 2]], "offsets": offsets, "per_sample_weights": weights}
    arguments |= {"weight_0": tables[0], "weight_1": tables[1], "tables": [0, 1, 0], "has_offsets": [0, 1, 0]}
    arguments |= {"mode": "sum, SUM,mean", "padding_idx": [1, -1, -1]} | (
        {"flat_size": 18} if flat else {"batch_size": 2}
    )
    (first, second, factors), ids, bag = (
        as_leaves([*tables, weights]),
        torch.tensor(ids),
        torch.nn.functional.embedding_bag,
    )
    parts = [
        bag(ids[:4].view(2, 2), first, mode="sum", per_sample_weights=factors[:4].view(2, 2), padding_idx=1),
        bag(ids[4:7], second, torch.tensor(offsets), mode="sum", per_sample_weights=factors[4:7]),
        bag(ids[7:9].view(2, 1), first, mode="mean"),
    ]
    expected = torch.cat([*[part.flatten() for part in parts], torch.zeros(2)]) if flat else torch.cat(parts, dim=1)
    assert_close(client.forward("embedding_bags", **arguments).output, expected.detach())
    upstream = normal(rng, expected.shape, "float64")
    grads = client.backward("embedding_bags", upstream, **arguments)
    expected.backward(torch.tensor(upstream))
    for name, leaf in {"weight_0": first, "weight_1": second, "per_sample_weights": factors}.items():
        assert_close(grads[name], leaf.grad)


def test_other_forms_of_input_give_the_same(client):
    expected = [[4, 6, 4], [4, 6, 0]]
    assert_array_equal(client.embedding_bags(IDS, TABLES), expected)
    others = [np.array([[0, 1], [2, 1]], ">u2").T, ([3, 0, 1], torch.tensor([0, 3], dtype=torch.int8))]
    assert_array_equal(client.embedding_bags(others, (TABLES[0].tolist(), TABLES[1].astype(">f8")), "SUM"), expected)
    assert_array_equal(client.futures.embedding_bags(IDS, TABLES).result(), expected)


def test_no_bags_and_empty_bags(client):
    assert client.embedding_bags([np.empty((0, 2), int), ([], [])], TABLES).shape == (0, 3)
    assert_array_equal(client.embedding_bags([np.empty((2, 0), int), ([], [0, 0])], TABLES, "mean"), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"inputs": [[[0, 2], [3, 1]], IDS[1]]},
            "feature 0, ids[1, 0] is 3, but must be from 0 to 2, since its table has 3",
        ),
        ({"inputs": [IDS[0], ([3, -1, 1], [0, 3])]}, "in feature 1, ids[1] is -1, but must be from 0 to 3"),
        ({"inputs": [IDS[0], ([3, 0], [0, 3])]}, "in feature 1, offsets[1] is 3, but input has only 2"),
        ({"inputs": [IDS[0], ([3, 0], [1, 1])]}, "in feature 1, offsets[0] is 1"),
        ({"inputs": [([0], [0, -1]), IDS[1]]}, "in feature 0, offsets[1] is -1"),
        ({"inputs": [IDS[0], [[1]]]}, "feature 1 has 1 bags, but feature 0 has 2"),
        ({"inputs": [IDS[0], [1, 2]]}, "in feature 1, ids has shape (2,)"),
        ({"inputs": [IDS[0], [[1.5], [2]]]}, "in feature 1, ids is float64"),
        ({"inputs": [IDS[0], (*IDS[1], [1.0])]}, "in feature 1, per_sample_weights is float64 of shape (1,)"),
        ({"inputs": [IDS[0], (*IDS[1], [1, 2, 3])], "mode": "mean"}, "per_sample_weights need the mode 'sum'"),
        ({"inputs": []}, "inputs must be a list"),
        ({"tables": TABLES[:1]}, "a table for each of the 2 inputs"),
        ({"tables": [TABLES[0], TABLES[1].astype("float32")]}, "table 1 is float32, but table 0 is float64"),
        ({"tables": [TABLES[0], np.ones(4)]}, "in feature 1, the table has shape (4,)"),
        ({"mode": ["sum", "median"]}, "in feature 1, mode is 'median'"),
        ({"mode": ["sum"] * 3}, "mode has 3 values"),
        ({"padding_idx": 3}, "in feature 0, padding_idx is 3"),
    ],
)
def test_bad_input_is_named(client, changes, words):
    assert words in refusal(client.embedding_bags, **{"inputs": IDS, "tables": TABLES} | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sizes": [[2, 2], [1, 1]]}, "feature 1 has 1 bags, but the batch size is 2"),
        ({"sizes": [[2, 2], [2, 3]]}, "3 ids make no 2 equal bags"),
        ({"sizes": [[2, 2], [2, -2]]}, "sizes[1] is [2, -2]"),
        ({"sizes": [[2, 2], [2, 4]]}, "input has 4 elements, but the features' sizes need 6"),
        ({"sizes": [[2, 2]]}, "2 features need (2, 2)"),
        ({"has_offsets": [1]}, "offsets has 0 elements"),
        ({"batch_size": None, "flat_size": 5}, "flat_size is 5, but the features' sizes need 6"),
        ({"flat_size": 6}, "either batch_size or flat_size"),
        ({"tables": [0, 2]}, "the last table is weight_1"),
        ({"padding_idx": [0, 4]}, "in feature 1, padding_idx is 4"),
        ({"weight_1": None, "weight_2": TABLES[1]}, "unknown input 'weight_2'"),
    ],
)
def test_a_packed_call_that_does_not_add_up_is_refused(client, changes, words):
    arguments = {"input": [0, 1, 2, 3], "sizes": [[2, 2]] * 2, "weight_0": TABLES[0], "weight_1": TABLES[1]}
    assert words in refusal(client.forward, "embedding_bags", **arguments | {"batch_size": 2} | changes)
