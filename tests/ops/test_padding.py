"""pad, space_to_batch_nd and batch_to_space_nd."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.oracle import FLOATS, check_op, check_refused, normal, pick

from lossd.client import Spec, TooLarge


def some(rng, below, count):
    return rng.integers(below, size=count).tolist()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_pad_with_random_borders(client, rng, mode, dtype):
    for _ in range(12):
        rank, widest = rng.integers(1, 4), pick(rng, 2, 14)  # which is several times the widest axis
        borders = {name: some(rng, widest, rng.integers(rank + 1)) for name in ("before", "after")}
        values = normal(rng, rng.integers(1, 5, rank), dtype)
        check_op(client, rng, "pad", input=values, mode=mode, value=pick(rng, None, -1.5, -np.inf), **borders)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad_that_is_cut_into_slices(client, rng, mode):
    check_op(client, rng, "pad", input=normal(rng, (3, 50, 60, 60)), before=[0, 0, 2, 1], mode=mode)


def test_a_reflection_wider_than_its_axis(client):
    assert_array_equal(client.forward("pad", input=[[1, 1]], before=[1, 1], mode="reflect").output, np.ones((3, 4)))


def test_an_empty_array_takes_constant_borders(client):
    assert_array_equal(client.forward("pad", input=np.ones((0, 2)), before=[1], value=7).output, np.full((2, 2), 7))


def test_a_huge_border_is_refused(client):
    with pytest.raises(TooLarge):
        client.forward("pad", input=[[1.0]], before=[10**7, 10**7])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"before": None}, "before is missing"),
        ({"before": 1}, "before is 1, but must be a list of integers"),
        ({"after": [-1]}, "after is (-1,), but must be a list of integers, each 0 or more"),
        ({"before": [1, 1, 1]}, "before is (1, 1, 1), but input (2, 0) has only 2 axes"),
        ({"before": [0, 1], "mode": "edge"}, "has none on an axis that is padded"),
        ({"mode": "wrap"}, "must be one of 'constant', 'edge', 'reflect'"),
    ],
)
def test_what_pad_refuses(client, wrong, words):
    check_refused(client, "pad", words, **{"input": np.ones((2, 0)), "before": [1]} | wrong)


@pytest.mark.parametrize("dtype", FLOATS)
def test_blocks_there_and_back(client, rng, dtype):
    for _ in range(12):
        block = [1 + size for size in some(rng, 3, rng.integers(1, 4))]
        space, trailing = rng.integers(1, 6, len(block)), rng.integers(1, 4, rng.integers(4))
        before = some(rng, 3, len(block))
        after = (-(space + before) % block).tolist()
        values = normal(rng, (rng.integers(1, 4), *space, *trailing), dtype)
        pads = {"pad_before": before, "pad_after": after, "pad_value": pick(rng, None, 2.5)}
        there, _, _ = check_op(client, rng, "space_to_batch_nd", input=values, block_shape=block, **pads)
        crops = {"crop_begin": before, "crop_end": after}
        back, _, _ = check_op(client, rng, "batch_to_space_nd", input=there.output, block_shape=block, **crops)
        assert_array_equal(back.output, values, strict=True)


def test_blocks_leave_the_trailing_axes_in_order(client, rng):
    values = normal(rng, (2, 4, 6, 2, 3, 5))
    there = client.forward("space_to_batch_nd", input=values, block_shape=[2, 3]).output
    assert_array_equal(client.forward("batch_to_space_nd", input=there, block_shape=[2, 3]).output, values, strict=True)


def test_blocks_that_are_cut_into_slices(client, rng):
    there, _, _ = check_op(client, rng, "space_to_batch_nd", input=normal(rng, (9, 40, 60, 32)), block_shape=[2, 3])
    check_op(client, rng, "batch_to_space_nd", input=there.output, block_shape=[2, 3])


def test_the_order_of_blocks(client):
    out = client.forward("space_to_batch_nd", input=[[1, 2, 3, 4], [5, 6, 7, 8]], block_shape=[2])
    assert_array_equal(out.output, [[1, 3], [5, 7], [2, 4], [6, 8]])


@pytest.mark.parametrize(
    ("op", "attributes", "words"),
    [
        ("space_to_batch_nd", {"block_shape": [2]}, "which block_shape (2,) does not divide"),
        ("space_to_batch_nd", {"block_shape": [0]}, "each 1 or more"),
        ("space_to_batch_nd", {"block_shape": [1, 1]}, "needs a batch axis and 2 more"),
        ("space_to_batch_nd", {"block_shape": [3], "pad_after": [0, 0]}, "needs one number for each axis"),
        ("batch_to_space_nd", {"block_shape": [3]}, "has a batch of 4, but block_shape (3,) needs a multiple of 3"),
        ("batch_to_space_nd", {"block_shape": [2], "crop_begin": [2], "crop_end": [4]}, "leaves nothing of its 6"),
    ],
)
def test_what_the_block_ops_refuse(client, op, attributes, words):
    check_refused(client, op, words, input=np.ones((4, 3)), **attributes)


def test_unknown_sizes(client):
    spec = Spec((None, None, 4), "float32")
    assert client.infer_shape("pad", input=spec, before=[1, 1, 1]).output.shape == (None, None, 6)
    assert client.infer_shape("space_to_batch_nd", input=spec, block_shape=[2, 2]).output.shape == (None, None, 2)
    assert client.infer_shape("batch_to_space_nd", input=spec, block_shape=[2, 2]).output.shape == (None, None, 8)
