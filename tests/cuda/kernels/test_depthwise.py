"""The depthwise convolution in its three directions."""

import pytest
import torch
import torch.nn.functional as F
from support.launches import call, poisoned
from support.oracle import assert_close, normal

from lossd.server.kernels import Window

# Each has the shape of the images, that of the filters, and the window.
CASES = {
    "a line for each thread": ((3, 2, 1, 6, 3), (2, 1, 1, 3, 3), Window((1, 1), (1, 1), (1, 1))),
    "an uneven window": ((2, 3, 1, 11, 19), (3, 2, 1, 2, 3), Window((2, 3), (4, 1), (3, 2))),
    "several parts for each tap": ((3, 1, 1, 21, 150), (1, 2, 1, 2, 1), Window((1, 1), (0, 2), (1, 1))),
}


@pytest.mark.parametrize("real", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_each_direction(backend, rng, case, real):
    *shapes, window = CASES[case]
    arrays = {name: normal(rng, shape, real) for name, shape in zip(("images", "filters"), shapes, strict=True)}
    images, filters = (torch.from_numpy(each.astype("float64")).requires_grad_() for each in arrays.values())
    features = F.conv2d(images.flatten(1, 2), filters.flatten(0, 1), None, *window, groups=len(filters))
    features = features.unflatten(1, filters.shape[:2])
    arrays["features"] = normal(rng, features.shape, real)
    features.backward(torch.from_numpy(arrays["features"].astype("float64")))
    for name, expected in {"features": features.detach(), "images": images.grad, "filters": filters.grad}.items():
        after = call(backend, "depthwise", window, name, **arrays | {name: poisoned(expected.shape, real)})
        assert_close(getattr(after, name), expected)
