"""embedding, embedding_bag and one_hot."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.oracle import FLOATS, INTEGERS, assert_close, check_op, check_refused, normal, pick, refusal

from lossd.client import Spec, TooLarge

TABLE = np.array([[1], [10], [100]], "float32")


def draw_table(rng, dtype):
    """Widths below one vector, of whole vectors, and with a remainder."""
    weight = normal(rng, (rng.integers(1, 12), pick(rng, 1, 5, 32, 70)), dtype)
    return {
        "weight": weight,
        "padding_idx": pick(rng, None, None, 0, -1),
        "max_norm": pick(rng, None, None, 6.0),
        "norm_type": pick(rng, None, 1, 3.5, np.inf),
        "scale_grad_by_freq": pick(rng, False, True),
        "sparse": pick(rng, False, True),
    }


@pytest.mark.parametrize("dtype", FLOATS)
def test_embedding_with_random_options(client, rng, dtype):
    for _ in range(20):
        arguments = draw_table(rng, dtype)
        indices = rng.integers(len(arguments["weight"]), size=pick(rng, (), (9,), (4, 6), (2, 3, 2), (0,)))
        check_op(client, rng, "embedding", input=np.asarray(indices, pick(rng, *INTEGERS)), **arguments)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_random_options(client, rng, mode, dtype):
    for _ in range(16):
        arguments = draw_table(rng, dtype) | {"include_last_offset": pick(rng, False, True)}
        indices = rng.integers(len(arguments["weight"]), size=pick(rng, (25,), (4, 6)))
        if indices.ndim == 1:
            offsets = [0, *sorted(rng.integers(26, size=6)), *[25] * arguments["include_last_offset"]]
            arguments["offsets"] = np.array(offsets, pick(rng, *INTEGERS))
        if mode == "sum":
            arguments["per_sample_weights"] = pick(rng, None, normal(rng, indices.shape, dtype))
        if mode == "max":
            arguments |= {"sparse": None, "scale_grad_by_freq": None}
        check_op(client, rng, "embedding_bag", input=indices, mode=mode, **arguments)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_cut_into_slices(client, rng, mode):
    table, indices = normal(rng, (9000, 96)), np.minimum(rng.zipf(1.2, 12_000), 8999)
    weights = normal(rng, indices.shape) if mode == "sum" else None
    arguments = {"offsets": np.array([0, 0, *range(6000, 12_000, 7)]), "per_sample_weights": weights, "padding_idx": 2}
    check_op(client, rng, "embedding_bag", input=indices, weight=table, mode=mode, sparse=mode == "mean", **arguments)


def test_a_gradient_can_be_had_for_the_sample_weights_alone(client):
    arguments = {"input": [[0, 2]], "weight": TABLE, "per_sample_weights": [[5, 5]], "mode": "sum", "sparse": True}
    grads = client.backward("embedding_bag", [[2]], gradients="per_sample_weights", **arguments)
    assert list(grads) == ["per_sample_weights"]
    assert_array_equal(grads.per_sample_weights, [[2, 200]])


@pytest.mark.parametrize(("mode", "middle"), [("sum", 11), ("mean", 5.5), ("max", 10)])
def test_empty_bags_give_zeros(client, mode, middle):
    out = client.forward("embedding_bag", input=[0, 1], weight=TABLE, offsets=[0, 0, 2], mode=mode)
    assert_array_equal(out.output, [[0], [middle], [0]])


def test_no_bags_at_all(client):
    arguments = {"input": [], "weight": TABLE, "offsets": [], "sparse": True}
    assert client.forward("embedding_bag", **arguments).output.shape == (0, 1)
    assert client.backward("embedding_bag", np.ones((0, 1)), **arguments).weight.values.shape == (0, 1)


def test_2d_input_is_not_changed_by_include_last_offset(client):
    out = client.forward("embedding_bag", input=[[0, 1], [1, 2]], weight=TABLE, mode="sum", include_last_offset=True)
    assert_array_equal(out.output, [[11], [110]])


def test_indices_after_the_last_offset_are_in_no_bag(client):
    arguments = {"input": [0, 1, 2], "weight": TABLE, "offsets": [0, 2], "include_last_offset": True, "mode": "sum"}
    assert_array_equal(client.forward("embedding_bag", **arguments).output, [[11]])
    assert_array_equal(client.backward("embedding_bag", [[1]], **arguments).weight, [[1], [1], [0]])


def test_scale_grad_by_freq_in_a_bag(client):
    grads = client.backward(
        "embedding_bag", [[1]], input=[[1, 1, 2]], weight=TABLE, mode="sum", scale_grad_by_freq=True
    )
    assert_array_equal(grads.weight, [[0], [1], [1]])


def test_padding_is_read_as_stored_and_gets_no_gradient(client):
    arguments = {"input": [0] * 769, "weight": TABLE, "padding_idx": 0}
    assert_array_equal(client.forward("embedding", **arguments).output, np.ones((769, 1)))
    assert_array_equal(client.backward("embedding", np.ones((769, 1)), **arguments).weight, np.zeros((3, 1)))


@pytest.mark.parametrize("bag", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
def test_nan_wins_a_maximum_wherever_it_stands(client, bag):
    out = client.forward(
        "embedding_bag", input=[bag], weight=[[1, -np.inf], [np.nan, -np.inf], [3, -np.inf]], mode="max"
    )
    assert_array_equal(out.output, [[np.nan, -np.inf]])


def test_a_row_that_is_looked_up_very_often_sums_accurately(client):
    upstream = np.full((100_000, 1), 0.1, "float32")
    grads = client.backward("embedding", upstream, input=np.ones(100_000, "int8"), weight=TABLE)
    assert_close(grads.weight, [[0], [upstream.sum(dtype="float64")], [0]])


@pytest.mark.parametrize("op", ["embedding", "embedding_bag"])
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_does_not_wrap_around(client, op, index):
    words = f"{op}: input[0, 1] is {index}, but must be from 0 to 2"
    check_refused(client, op, words, by_values=True, input=[[0, index]], weight=TABLE)


@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([0, 2, 0], "offsets[2] is 0 and offsets[1] is 2, but offsets must not decrease"),
        (np.array([0, 2, 1], "uint8"), "must not decrease"),
        ([1, 2], "offsets[0] is 1, but the first bag must start at 0"),
        ([0, 4], "offsets[1] is 4, but input has only 3 indices"),
    ],
)
def test_bad_offsets(client, offsets, words):
    check_refused(client, "embedding_bag", words, by_values=True, input=[0, 1, 2], weight=TABLE, offsets=offsets)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"input": [0, 1]}, "offsets is missing"),
        ({"offsets": [0]}, "each row of input (1, 2) is a bag already"),
        ({"input": [[[0]]]}, "input has shape (1, 1, 1)"),
        ({"input": [[0.0]]}, "input is float64, but must be integer"),
        ({"input": [0], "offsets": [[0]]}, "offsets has shape (1, 1)"),
        ({"input": [0], "offsets": [], "include_last_offset": True}, "offsets is empty"),
        ({"weight": np.ones(3)}, "weight has shape (3,), but a table needs"),
        ({"padding_idx": 3}, "padding_idx is 3, but weight (3, 1) needs one from -3 to 2"),
        ({"mode": "max", "sparse": True}, "sparse does not work in the mode 'max'"),
        ({"mode": "max", "scale_grad_by_freq": True}, "scale_grad_by_freq does not work"),
        ({"per_sample_weights": [[1, 1]]}, "per_sample_weights need the mode 'sum', but it is 'mean'"),
        ({"per_sample_weights": [1, 1], "mode": "sum"}, "per_sample_weights has shape (2,), but needs input's, (1, 2)"),
        ({"sparse": "yes"}, "sparse is 'yes', but must be true or false"),
    ],
)
def test_what_embedding_bag_refuses(client, wrong, words):
    check_refused(client, "embedding_bag", words, **{"input": [[0, 1]], "weight": TABLE} | wrong)


def test_unknown_sizes(client):
    table, some = Spec((None, 8), "bfloat16"), Spec([None], "int32")
    assert client.infer_shape("embedding", input=some, weight=table, padding_idx=5).output == Spec(
        (None, 8), "bfloat16"
    )
    bags = client.infer_shape(
        "embedding_bag", input=some, weight=table, offsets=Spec([5], "int8"), include_last_offset=True
    )
    assert bags.output.shape == (4, 8)


@pytest.mark.parametrize("classes", [None, 9, 5000])
@pytest.mark.parametrize("shape", [(), (7,), (30, 5)])
def test_one_hot(client, rng, shape, classes):
    labels = np.asarray(rng.integers(9, size=shape), pick(rng, *INTEGERS))
    check_op(client, rng, "one_hot", input=labels, num_classes=classes)


def test_one_hot_with_a_large_result_that_its_values_size(client, rng):
    check_op(client, rng, "one_hot", input=np.array([[3, 70_000], [0, 5]]))


def test_what_one_hot_refuses(client):
    assert "input[2] is 8, but must be from 0 to 3" in refusal(
        client.forward, "one_hot", input=[1, 2, 8], num_classes=4
    )
    assert "input[1] is -1, but must be 0 or more" in refusal(client.forward, "one_hot", input=[1, -1])
    assert "Pass num_classes" in refusal(client.forward, "one_hot", input=[])
    assert "one_hot: it has no gradient" in refusal(client.backward, "one_hot", [[1]], input=[0], num_classes=1)
    assert "17 axes" in refusal(client.forward, "one_hot", input=np.zeros([1] * 16, "int8"))


@pytest.mark.parametrize("arguments", [{"input": [1], "num_classes": 10**13}, {"input": [10**13]}])
def test_one_hot_with_a_huge_result_is_refused(client, arguments):
    with pytest.raises(TooLarge, match="TiB"):
        client.forward("one_hot", **arguments)
