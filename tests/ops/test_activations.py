"""relu, leaky_relu and prelu."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.oracle import FLOATS, check_op, check_refused, normal

from lossd.client import Spec


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 1111)])
def test_relu_and_leaky_relu(client, rng, shape, dtype):
    for threshold in None, -1.5:
        check_op(client, rng, "relu", input=normal(rng, shape, dtype), threshold=threshold)
    for alpha in None, -2:
        check_op(client, rng, "leaky_relu", input=normal(rng, shape, dtype), alpha=alpha)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((6,), 0), ((300, 7), None), ((3, 5, 9, 11), None), ((2, 4, 3), -1), ((0, 3), None)]
)
def test_prelu(client, rng, shape, axis, dtype):
    for slopes in (shape[1 if axis is None else axis],), (1,), ():
        check_op(client, rng, "prelu", input=normal(rng, shape, dtype), slope=normal(rng, slopes, dtype), axis=axis)


@pytest.mark.parametrize("shape", [(9000, 70), (2, 50, 7000), (1, 2, 600_000)], ids=["samples", "channels", "runs"])
def test_prelu_that_is_cut_into_slices(client, rng, shape):
    check_op(client, rng, "prelu", input=normal(rng, shape), slope=normal(rng, shape[1]))


def test_nan_stays_nan(client):
    assert_array_equal(client.forward("relu", input=[nan, 1, -2]).output, [nan, 1, 0])
    assert_array_equal(client.forward("leaky_relu", input=[nan, -inf], alpha=0).output, [nan, 0])


def test_infinity_stays_infinite(client):
    assert_array_equal(client.forward("prelu", input=[[inf, -inf]], slope=[0.25, 0.5]).output, [[inf, -inf]])
    assert_array_equal(client.backward("prelu", [[1, 1]], input=[[inf, -1]], slope=[0.25, 0.5]).slope, [0, -1])
    assert_array_equal(client.backward("relu", [inf, inf], input=[-1, 1]).input, [0, inf])


def test_the_gradient_at_the_kink(client):
    assert client.backward("relu", 1, input=2, threshold=2).input == 0
    assert client.backward("leaky_relu", 1, input=0, alpha=0.25).input == 0.25
    assert client.backward("prelu", 1, input=0, slope=0.5).input == 0.5


def test_the_slopes_gradient_can_be_had_alone(client):
    grads = client.backward("prelu", [[2, 2]], gradients="slope", input=[[-1, -3]], slope=[0.5])
    assert dict(grads) == {"slope": [-8]}


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"slope": np.ones(4)}, "with channels on axis 1 needs (3,) or (1,). If the channels are on the last axis"),
        ({"slope": np.ones((3, 1))}, "slope has shape (3, 1)"),
        ({"axis": 3}, "axis is 3"),
    ],
)
def test_what_prelu_refuses(client, wrong, words):
    check_refused(client, "prelu", words, **{"input": np.ones((2, 3, 4)), "slope": np.ones(3)} | wrong)


def test_unknown_sizes(client):
    spec = Spec((None, None, 4), "float16")
    assert client.infer_shape("prelu", input=spec, slope=Spec([3], "float32")).output == spec
