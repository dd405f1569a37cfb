"""The merge of softmax states, and the normalizer's two parts."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from lossd.server.ops.head.state import Normalizer, SoftmaxState

CLASSES = 12


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def state_of(logits, soft, matrix, labels, start=0, stop=CLASSES):
    """By the definitions."""
    z, soft, matrix = logits[:, start:stop], soft[:, start:stop], matrix[start:stop]
    highest = z.max(axis=1)
    shifted = z - np.where(highest > -inf, highest, 0)[:, None]
    exps, finite = np.exp(shifted), np.where(shifted == -inf, 0, shifted)
    return SoftmaxState(
        max=highest,
        sum_exp=exps.sum(axis=1),
        target_logit=np.where(labels[:, None] == np.arange(start, stop), z, 0).sum(axis=1),
        argmax=z.argmax(axis=1) + start,
        sum_exp_logit=(exps * finite).sum(axis=1),
        sum_exp_row=exps @ matrix,
        sum_soft=soft.sum(axis=1),
        sum_soft_logit=(soft * finite).sum(axis=1),
        sum_soft_row=soft @ matrix,
    )


@pytest.fixture
def problem(rng):
    """Rows with ties, far below 0, far apart, and with masked classes at either end."""
    logits = rng.integers(-3, 4, (6, CLASSES)).astype(float)
    logits[1] -= 1e9
    logits[2, 7:] += 2000
    logits[3, :5] = logits[4, 5:] = -inf
    soft = np.where(logits > -inf, rng.random(logits.shape), 0)
    return logits, soft, rng.standard_normal((CLASSES, 3)), np.array([0, 11, 4, 5, 4, 7])


def assert_same(state, expected, **tolerance):
    assert state.arrays().keys() == expected.arrays().keys()
    for name, array in state.arrays().items():
        assert_allclose(array, getattr(expected, name), **{"rtol": 1e-12, "atol": 1e-12} | tolerance, err_msg=name)


@pytest.mark.parametrize("cuts", [(0, 12), (0, 5, 12), (0, 1, 5, 7, 11, 12), range(13)])
def test_the_states_of_any_cuts_merge_to_that_of_all_classes(problem, cuts):
    state = state_of(*problem).clear()
    for start, stop in itertools.pairwise(cuts):
        state.merge(np, state_of(*problem, start, stop))
    assert_same(state, state_of(*problem))


def test_merged_states_merge_and_the_later_one_stays(problem):
    first, second, third = (state_of(*problem, *each) for each in itertools.pairwise((0, 3, 8, 12)))
    second.merge(np, third)
    first.merge(np, second)
    assert_same(first, state_of(*problem))
    assert_same(third, state_of(*problem, 8, 12), rtol=0, atol=0)


def test_a_merge_into_some_rows_leaves_the_others(problem):
    state = state_of(*problem, 0, 5)
    state[2:].merge(np, state_of(*problem, 5, 12)[2:])
    assert_same(state[2:], state_of(*problem)[2:])
    assert_same(state[:2], state_of(*problem, 0, 5)[:2], rtol=0, atol=0)


def test_the_first_nan_outranks_infinity(problem):
    logits = problem[0]
    logits[:, [2, 9]] = [nan, nan], [inf, nan], [nan, inf], [inf, inf], [0, inf], [0, nan]
    state = state_of(*problem, 0, 5)
    state.merge(np, state_of(*problem, 5, 12))
    assert_array_equal(state.max, [nan, nan, nan, inf, inf, nan])
    assert_array_equal(state.argmax, [2, 9, 2, 2, 9, 9])
    assert np.isnan(state.sum_exp).all()


def test_a_packed_normalizer_keeps_both_parts_beside_any_float32():
    powers = np.ldexp(np.float32(1), np.arange(128))
    sizes = np.r_[powers, np.nextafter(powers, np.float32(0)), np.finfo("float32").max]
    shift = np.r_[sizes, -sizes].astype("float32")
    for log_sum_exp in 0, 1e-3, np.log(700), np.log(2.0**40):
        normalizer = Normalizer(shift, np.full(len(shift), log_sum_exp))
        packed, is_plain = normalizer.packed(), abs(shift) < 2**31
        assert_array_equal(packed[is_plain], normalizer.lse()[is_plain])
        assert_array_equal(packed[~is_plain].astype("float32"), shift[~is_plain])
        assert_allclose(Normalizer.unpack(packed, shift.dtype).nll(shift), log_sum_exp, rtol=0, atol=2**-23)
