"""The rectifier, on packs and on single elements."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launches import call, poisoned
from support.oracle import FLOATS, arithmetic_type, assert_close, normal


@pytest.mark.parametrize("skew", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_floor_over_its_input(backend, rng, dtype, skew):
    x = normal(rng, (1003, 1, 1), dtype)
    out = call(backend, "rectify", 0.5, input=x, over="input", skew=skew).out
    assert_array_equal(out, np.maximum(x.astype("float64"), 0.5))


@pytest.mark.parametrize("shape", [(41, 3, 1), (7, 5, 3), (3, 3, 21)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "upstream"), [*zip(FLOATS, FLOATS, strict=True), ("bfloat16", "float64"), ("float64", "float16")]
)
def test_gradients_whose_slope_changes_within_a_pack(backend, rng, shape, dtype, upstream):
    real = arithmetic_type(dtype)
    x, g, slope = normal(rng, shape, dtype), normal(rng, shape, upstream), normal(rng, shape[1], real)
    results = {"out": poisoned(shape, dtype), "slope_terms": poisoned(shape, real)}
    after = call(backend, "rectify", 0.0, input=x, grad_output=g, slope=slope, **results)
    x, g = x.astype("float64"), g.astype("float64")
    assert_close(after.out, np.where(x > 0, g, slope[:, None] * g))
    assert_close(after.slope_terms, np.where(x > 0, 0, x * g))
