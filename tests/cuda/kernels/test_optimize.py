"""The optimizer step and the gradient's norm, on whole matrices and on chosen rows."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.launches import call
from support.oracle import assert_close, normal

from lossd.server.kernels import Update

STATES = [(), ("first",), ("second",), ("first", "second"), ("first", "second", "highest")]
EACH_REAL = pytest.mark.parametrize("real", ["float32", "float64"])
EACH_LAYOUT = pytest.mark.parametrize(
    ("shape", "chosen", "skew"),
    [((70, 12), None, 0), ((33, 7), None, 0), ((70, 12), 45, 0), ((70, 7), 45, 0), ((70, 8), 45, 1), ((9, 4), 0, 0)],
    ids=["packs", "an odd size", "rows of packs", "odd rows", "unaligned rows", "no rows"],
)


def stepped(update, value, grad, first=None, second=None, highest=None):
    after = {"grad": 0 * grad}
    change = g = update.scale * grad + update.decay * value
    if first is not None:
        after["first"] = update.first_keep * first + update.first_gain * g
        change = update.of_grad * g + update.of_first * after["first"]
    if second is not None:
        after["second"] = square = (
            update.second_keep * np.maximum(second, update.second_floor) + update.second_gain * g**2
        )
        if highest is not None:
            after["highest"] = square = np.maximum(highest, square)
        change = change / (update.root_scale * np.sqrt(square) + update.eps)
    return after | {"value": update.shrink * value - update.rate * change}


@EACH_REAL
@EACH_LAYOUT
def test_a_step_with_each_kind_of_state(backend, rng, shape, chosen, skew, real):
    rows = None if chosen is None else rng.permutation(shape[0])[:chosen]
    part = np.s_[:] if rows is None else rows
    for state in STATES:
        update = Update(*rng.uniform(0.1, 0.9, len(Update._fields)))
        arrays = {name: normal(rng, shape, real) for name in ("value", "grad", *state)}
        arrays |= {name: abs(arrays[name]) for name in {"second", "highest"} & set(state)}
        after = call(backend, "optimize", update, rows=rows, skew=skew, **arrays | {"grad": arrays["grad"][part]})
        expected = {name: array.astype("float64") for name, array in arrays.items()}
        for name, result in stepped(update, **{name: each[part] for name, each in expected.items()}).items():
            expected[name][part] = result
            if name != "grad" or rows is None:
                assert_close(getattr(after, name), expected[name])


@EACH_REAL
@EACH_LAYOUT
def test_a_step_with_one_number_of_state_for_each_row(backend, rng, shape, chosen, skew, real):
    rows = None if chosen is None else rng.permutation(shape[0])[:chosen]
    part, update = np.s_[:] if rows is None else rows, Update(0.3, scale=2, shrink=0.9, eps=0.1, second_floor=1)
    value, grad, second = (
        normal(rng, shape, real),
        normal(rng, shape, real)[part],
        abs(normal(rng, (shape[0], 1), real)),
    )
    after = call(backend, "optimize", update, value=value, grad=grad, second=second, rows=rows, skew=skew)
    value, second = value.astype("float64"), second.astype("float64")
    second[part] = np.maximum(second[part], 1) + np.square(2 * grad, dtype="float64").mean(axis=1, keepdims=True)
    value[part] = 0.9 * value[part] - 0.6 * grad.astype("float64") / (np.sqrt(second[part]) + 0.1)
    assert_close(after.value, value)
    assert_close(after.second, second)
    assert_array_equal(after.grad, 0 * grad if rows is None else grad)


def test_terms_with_a_zero_factor_are_left_out(backend):
    arrays = {"value": np.array([[inf, 1]]), "grad": np.array([[1, inf]]), "first": np.zeros((1, 2))}
    after = call(backend, "optimize", Update(rate=1), **arrays)
    assert_array_equal([after.value, after.first, after.grad], [[[inf, -inf]], [[1, inf]], [[0, 0]]])


def test_nan_wins_the_highest_square(backend):
    arrays = {"value": np.ones((1, 2)), "grad": np.array([[nan, 1]]), "second": np.ones((1, 2))}
    after = call(backend, "optimize", Update(rate=1), highest=np.array([[1, nan]]), **arrays)
    assert_array_equal([after.highest, after.value], np.full((2, 1, 2), nan))


@EACH_REAL
@pytest.mark.parametrize(("shape", "skew"), [((70, 12), 0), ((33, 7), 0), ((70, 8), 1)])
def test_a_norm_whose_squares_are_beyond_float32(backend, rng, shape, skew, real):
    source = normal(rng, shape, real, 1e30)
    out = call(backend, "squared_norm", source=source, out=np.full(1, nan), skew=skew).out
    assert_close(out, [np.square(source, dtype="float64").sum()])


def test_a_norm_whose_partial_sums_take_a_block(backend, rng):
    source = normal(rng, (301, 333))
    out = call(backend, "squared_norm", source=source, out=np.full(1, nan)).out
    assert_close(out, [np.square(source, dtype="float64").sum()])
