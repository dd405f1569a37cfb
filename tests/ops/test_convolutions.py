"""The five convolutions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.oracle import FLOATS, check_op, check_refused, normal, pick

from lossd.client import Spec

# The shapes of input and weight for n images, g groups of c channels and o outputs, h×w pixels and y×x taps.
LAYOUTS = {
    "conv2d_nchw": lambda n, g, c, o, h, w, y, x: ((n, g * c, h, w), (g * o, c, y, x)),
    "conv2d_hwcn": lambda n, g, c, o, h, w, y, x: ((h, w, c, n), (y, x, c, o)),
    "depthwise_conv2d_nchw": lambda n, g, c, o, h, w, y, x: ((n, g, h, w), (g, o, y, x)),
    "depthwise_conv2d_nhwc": lambda n, g, c, o, h, w, y, x: ((n, h, w, g), (y, x, g, o)),
    "group_conv2d_ngchw": lambda n, g, c, o, h, w, y, x: ((n, g, c, h, w), (g, c, o, y, x)),
}


def check_convolution(client, rng, op, sizes, dtype="float32", **attributes):
    images, filters = (normal(rng, shape, dtype) for shape in LAYOUTS[op](*sizes))
    groups = int(sizes[1]) if op == "conv2d_nchw" else None
    check_op(client, rng, op, input=images, weight=filters, groups=groups, **attributes)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", LAYOUTS)
def test_random_sizes_and_windows(client, rng, op, dtype):
    for _ in range(8):
        # One channel and few outputs take the direct loop, whose rows are shorter or longer than a vector.
        channels = *rng.integers(1, 4, 3), pick(rng, 1, 2, 6)
        sizes = *channels, rng.integers(7, 10), pick(rng, 7, 18, 51), *rng.integers(1, 4, 2)
        check_convolution(
            client,
            rng,
            op,
            sizes,
            dtype,
            stride=pick(rng, None, 2, (1, 3)),
            padding=pick(rng, None, 1, (4, 0), (0, 9)),
            dilation=pick(rng, None, 2, (3, 1)),
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [16, 21, 40], ids=["one vector", "a last one that overlaps", "several"])
def test_many_channels_last(client, rng, channels, dtype):
    for window in {"padding": 1}, {"stride": (2, 3), "padding": (0, 5), "dilation": (2, 1)}:
        check_convolution(client, rng, "depthwise_conv2d_nhwc", (2, channels, 1, 1, 6, 5, 3, 2), dtype, **window)


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("conv2d_nchw", (20, 1, 8, 8, 150, 150, 2, 2)),
        ("conv2d_hwcn", (2, 1, 16, 3, 130, 100, 3, 3)),
        ("depthwise_conv2d_nhwc", (5, 16, 1, 1, 70, 60, 3, 3)),
    ],
    ids=["waves of slices", "bands of rows", "direct"],
)
def test_requests_that_are_cut_into_slices(client, rng, op, sizes):
    check_convolution(client, rng, op, sizes, padding=1)


@pytest.mark.parametrize(("images", "channels", "outputs"), [(0, 2, 2), (2, 0, 2), (2, 2, 0), (2, 1, 0)])
def test_an_empty_axis_gives_zeros(client, images, channels, outputs):
    inputs = {"input": np.ones((images, channels, 3, 3)), "weight": np.ones((outputs, channels, 2, 2))}
    out = client.forward("conv2d_nchw", **inputs).output
    assert_array_equal(out, np.zeros((images, outputs, 2, 2)), strict=True)
    for name, gradient in client.backward("conv2d_nchw", np.ones_like(out), **inputs).items():
        assert_array_equal(gradient, np.zeros_like(inputs[name]), strict=True)


def test_the_weights_axes(client):
    inputs = {"input": np.reshape([1.0, 2], (1, 2, 1, 1)), "weight": np.reshape([1.0, 2, 3, 4], (2, 2, 1, 1))}
    assert_array_equal(client.forward("conv2d_nchw", **inputs).output.ravel(), [5, 11])


@pytest.mark.parametrize("op", ["conv2d_nchw", "depthwise_conv2d_nchw"])
def test_each_gradient_can_be_had_alone(client, rng, op):
    inputs = {"input": normal(rng, (2, 3, 5, 5)), "weight": normal(rng, (3, 3, 2, 2))}
    _, upstream, both = check_op(client, rng, op, **inputs)
    for name in inputs:
        (alone,) = client.backward(op, upstream, gradients=name, **inputs).values()
        assert_array_equal(alone, both[name])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"input": np.ones((4, 5, 5))}, "input has shape (4, 5, 5), but needs the 4 axes (N, G·C, H, W)"),
        ({"weight": np.ones((6, 3, 3, 3))}, "has 4 on axis 1 of (N, G·C, H, W), but weight (6, 3, 3, 3) needs 3"),
        ({"groups": 2}, "but weight (6, 4, 3, 3) in 2 groups needs 8"),
        ({"groups": 4, "weight": np.ones((6, 1, 3, 3))}, "has 6 channels on axis 0, which 4 groups cannot share"),
        ({"dilation": (1, 3)}, "the filters have width 7 with their dilation, but the input only 5"),
        ({"weight": np.ones((6, 4, 0, 3))}, "the filters in weight have height 0"),
        ({"stride": 0}, "stride is 0, but must be an integer or a (height, width) pair"),
        ({"padding": (1, 1, 1, 1)}, "padding is (1, 1, 1, 1)"),
        ({"padding": "same"}, "padding is 'same'"),
    ],
)
def test_what_a_convolution_refuses(client, wrong, words):
    good = {"input": np.ones((1, 4, 5, 5)), "weight": np.ones((6, 4, 3, 3))}
    check_refused(client, "conv2d_nchw", words, **good | wrong)


def test_unknown_sizes(client):
    inputs = {"input": Spec((None, 9, None, 8), "float16"), "weight": Spec((3, 3, None, 2), "float16")}
    assert client.infer_shape("depthwise_conv2d_nhwc", stride=2, **inputs).output == Spec(
        (None, 4, None, 16), "float16"
    )
