"""Inputs that other libraries got wrong. The values here outrank PyTorch's."""

import math

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.oracle import FLOATS, assert_close, normal

LN2 = math.log(2)


def f32(values):
    return np.array(values, "float32")


@pytest.fixture(params=[0, 200], ids=["narrow", "wide"])
def padded(request):
    """Adds classes that change no result, so that each case reaches both kernels."""
    return lambda rows, filler: np.pad(f32(rows), [(0, 0), (0, request.param)], constant_values=filler)


@pytest.mark.parametrize("op", ["nll_loss", "cross_entropy"])
def test_nothing_counted(client, op):
    inputs = {"input": f32([[1, 2, 3]]), "target": [-100]}
    assert np.isnan(client.forward(op, **inputs).output)
    assert client.forward(op, reduction="sum", **inputs).output == 0
    assert client.forward(op, denominator=4, **inputs).output == 0
    assert_array_equal(client.backward(op, 1.0, **inputs).input, [[0, 0, 0]])


def test_a_divisor_of_zero_weight_gives_nan_and_no_gradient(client):
    out = client.cross_entropy(f32([[1, 2]]), [0], weight=[0, 1])
    assert np.isnan(out.loss)
    assert_array_equal(out.grad, [[0, 0]])


def test_a_masked_class_without_probability_costs_nothing(client, padded):
    out = client.cross_entropy(padded([[-inf, 0]], -inf), padded([[0, 1]], 0))
    assert out.loss == 0
    assert_array_equal(out.grad, padded([[0, 0]], 0))


def test_a_masked_class_without_weight_costs_nothing_under_smoothing(client, padded):
    weight = padded([[0, 1, 1]], 0)[0]
    out = client.cross_entropy(padded([[-inf, 0, 0]], -inf), [1], weight=weight, label_smoothing=0.5)
    assert_close(out.loss, LN2 * (0.5 + 1 / len(weight)))
    assert np.isfinite(out.grad).all()


def test_a_zero_weight_cancels_an_infinite_loss(client):
    inputs = {"input": f32([[-inf, 0], [0, 0]]), "target": [0, 1], "reduction": "none"}
    for weights in {"weight": [0, 1]}, {"sample_weight": [0, 1]}:
        assert_close(client.forward("cross_entropy", **inputs, **weights).output, [0, LN2])
        assert_array_equal(client.forward("nll_loss", **inputs, **weights).output, [0, 0])


def test_the_cap_leaves_a_masked_class_masked(client, padded):
    out = client.cross_entropy(padded([[-inf, 0, 0]], -inf), [1], softcap=30)
    assert_close(out.loss, LN2)
    assert_close(out.grad, padded([[0, -0.5, 0.5]], 0))


@pytest.mark.parametrize("offset", [1e8, -1e8, 3e38])
def test_a_large_offset_cancels(client, padded, offset):
    out = client.cross_entropy(padded([[offset, offset]], -inf), [1])
    assert_close(out.loss, LN2)
    assert_close(out.grad, padded([[0.5, -0.5]], 0))


@pytest.mark.parametrize("margin", [3, 18, 60])
def test_a_confident_row_keeps_the_digits_of_its_small_loss(client, padded, margin):
    out, rest = client.cross_entropy(padded([[0, margin]], -inf), [1]), math.exp(-margin)
    assert_close(out.loss, math.log1p(rest))
    assert_close(out.grad, padded([[1, -1]], 0) * (rest / (1 + rest)))


@pytest.mark.parametrize("garbage", [-inf, inf, nan])
def test_garbage_in_an_ignored_row(client, padded, garbage):
    logits = padded([[0, 0], [garbage, garbage]], -inf)
    out = client.cross_entropy(logits, [0, -100], sample_weight=[1, garbage])
    assert_close(out.loss, LN2)
    assert_array_equal(out.grad, padded([[-0.5, 0.5], [0, 0]], 0))


@pytest.mark.parametrize("classes", [3, 200])
@pytest.mark.parametrize("garbage", [inf, nan])
def test_nan_and_infinity_stay_in_their_row(client, rng, classes, garbage):
    logits, target = normal(rng, (40, classes)), rng.integers(classes, size=40)
    clean = client.cross_entropy(logits, target, reduction="none")
    logits[17, 1] = garbage
    out = client.cross_entropy(logits, target, reduction="none")
    assert np.isnan(out.loss[17])
    assert np.isnan(out.grad[17]).all()
    for name in "loss", "grad":
        assert_array_equal(np.delete(out[name], 17, 0), np.delete(clean[name], 17, 0))


def test_further_outputs_of_rows_that_are_not_finite_are_pytorchs(client, padded):
    logits = padded([[0, inf, inf], [5, nan, nan], [-inf, -inf, -inf], [-inf, 2, 2]], -inf)
    out = client.cross_entropy(logits, [0, 0, 0, 1], outputs=["lse", "argmax", "entropy"])
    assert_close(out.lse, [inf, nan, -inf, 2 + LN2])
    assert_array_equal(out.argmax, [1, 1, 0, 1])
    assert_close(out.entropy, [nan, nan, nan, LN2])


def test_half_precision_totals(client):
    out = client.cross_entropy(np.zeros((70_000, 2), "float16"), np.zeros(70_000, "int64"))
    assert_close(out.loss, LN2)
    assert out.total_weight == 70_000


@pytest.mark.huge
def test_over_two_to_the_31_elements(client):
    logits = np.zeros((65537, 32768), "float16")
    grad = client.backward("nll_loss", 1.0, input=logits, target=np.zeros(65537, "int64"), reduction="sum").input
    assert grad[0, 0] == grad[-1, 0] == -1
    assert np.count_nonzero(grad.view("uint16")) == 65537


def test_gradient_accumulation(client):
    parts = [f32([[-1]]), f32([[-3], [-3], [-3]])]
    losses = [client.forward("nll_loss", input=part, target=[0] * len(part), denominator=4).output for part in parts]
    assert sum(losses) == 2.5


def test_smoothing_and_an_ignored_row(client):
    out = client.cross_entropy(f32([[0, math.log(3)], [9, -9]]), [1, -100], label_smoothing=0.2)
    assert out.loss == pytest.approx(0.397543, abs=1e-6)


def test_the_divisor_leaves_ignored_rows_out(client):
    assert_close(client.cross_entropy(np.zeros((2, 2), "float32"), [0, -100]).loss, LN2)


def test_total_weight_is_the_divisor_under_every_reduction(client):
    for reduction in "mean", "sum", "none":
        out = client.cross_entropy(np.zeros((3, 2)), [0, 1, -100], weight=[2, 3], reduction=reduction)
        assert out.total_weight == 5


def test_a_per_row_upstream_gradient(client):
    grads = client.backward("cross_entropy", [0, 1], input=np.zeros((2, 2), "float32"), target=[0, 1], reduction="none")
    assert_array_equal(grads.input, [[0, 0], [0.5, -0.5]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_exactly(client, dtype):
    values = np.arange(2**16, dtype="uint16").view(dtype)
    out = client.forward("cross_entropy", input=values[:, None], target=np.zeros(2**16, "int8"), outputs="lse")
    assert_array_equal(out.lse, values.astype("float32"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_are_rounded_once_to_the_nearest_even(client, rng, dtype):
    stored = np.arange(1, np.array(np.inf, dtype).view("uint16"), dtype="uint16").view(dtype).astype("float64")
    stored = stored[(stored > 1e-30) & (stored < 1e30)]
    ties = ((stored[1:] + stored[:-1]) / 2).astype("float32")
    wanted = np.concatenate([ties, np.nextafter(ties, f32(0)), np.nextafter(ties, f32(inf)), f32([65520, 1e-9])])
    rows = len(wanted)
    out = client.cross_entropy(np.zeros((rows, 2), dtype), [0] * rows, reduction="none", grad_output=2 * wanted)
    with np.errstate(over="ignore"):
        assert_array_equal(out.grad.view("uint16"), np.stack([-wanted, wanted], 1).astype(dtype).view("uint16"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_choosing_an_axis_equals_moving_it(client, rng, dtype):
    logits, target = normal(rng, (4, 9, 30), dtype), rng.integers(30, size=(4, 9))
    chosen = client.cross_entropy(logits, target, axis=-1)
    moved = client.cross_entropy(logits.swapaxes(1, 2), target)
    assert_close(chosen.loss, moved.loss)
    assert_close(chosen.grad, moved.grad.swapaxes(1, 2))
