"""What a tiled head is made of: products, and the softmax and the selection over a tile of classes."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.heads import stable_top_k
from support.launches import call, poisoned
from support.oracle import FLOATS, assert_close, normal

from lossd.server.kernels import Launch

FIRST = 1000
EACH_TYPE = pytest.mark.parametrize(
    ("factor", "real"), [("bfloat16", "float32"), ("float32", "float32"), ("float64", "float64")]
)
TILES = {
    "a thread a row": ((131, 3), 0),
    "part of a warp": ((21, 200), 0),
    "a block a row": ((5, 4100), 0),
    "a block a row, an odd width": ((5, 777), 0),
    "unaligned": ((9, 64), 1),
}


def test_only_bfloat16_factors_are_narrower_than_the_arithmetic(backend):
    chosen = {each: backend.factor_type(np.dtype(each)).name for each in FLOATS}
    assert chosen == {"bfloat16": "bfloat16", "float16": "float32", "float32": "float32", "float64": "float64"}


def multiply(backend, options, *, a, b, before, out):
    transpose_a, transpose_b, add = options
    out[...] = before
    backend.matmul(a.T if transpose_a else a, b.T if transpose_b else b, out, add=add)


@EACH_TYPE
@pytest.mark.parametrize(("m", "k", "n"), [(24, 256, 40), (1, 5, 3), (5, 1, 3), (5, 3, 1)])
def test_products_keep_the_digits_of_their_result(backend, rng, m, k, n, factor, real):
    """The tolerance is far below what TF32 or a sum in bfloat16 would lose."""
    a, b = normal(rng, (m, k), factor), normal(rng, (k, n), factor)
    for options in itertools.product([False, True], repeat=3):
        transpose_a, transpose_b, add = options
        before, out = normal(rng, (m, n), real) if add else poisoned((m, n), real), poisoned((m, n), real)
        reads = {"a": a.T if transpose_a else a, "b": b.T if transpose_b else b, "before": before}
        backend.run([Launch(multiply, options, reads, {"out": out}, {}, m)])
        assert_close(out, a.astype("float64") @ b.astype("float64") + (before if add else 0))


def draw_tile(rng, shape, factor, real):
    """Labels lie at both ends of the tile, just outside it, and far away. `out` lies over the logits if it can."""
    labels = FIRST + rng.integers(shape[1], size=shape[0])
    labels[:5] = FIRST, FIRST + shape[1] - 1, FIRST - 1, FIRST + shape[1], -(2**63)
    logits, marked = normal(rng, shape, real), labels[:, None] == FIRST + np.arange(shape[1])
    out = {"over": "logits"} if factor == real else {"out": poisoned(shape, factor)}
    return {"logits": logits, "labels": labels, **out}, logits.astype("float64"), marked


@EACH_TYPE
@pytest.mark.parametrize("tile", TILES)
def test_a_tile_joins_the_running_softmax(backend, rng, tile, factor, real):
    shape, skew = TILES[tile]
    arguments, logits, marked = draw_tile(rng, shape, factor, real)
    old_max = (logits.max(axis=1) + np.resize([-1, 1, -inf], shape[0])).astype(real)
    sum_exp, sum_exp_row, target_logit = (
        rng.uniform(1, 9, shape[0]),
        normal(rng, (shape[0], 37), real),
        normal(rng, shape[0], real),
    )
    state = {"max": old_max, "sum_exp": sum_exp, "target_logit": target_logit, "sum_exp_row": sum_exp_row}
    after = call(backend, "softmax_terms", FIRST, skew=skew, **arguments, **state)

    max_logit = np.maximum(old_max, logits.max(axis=1))
    terms, shrink = np.exp(logits - max_logit[:, None]), np.exp(old_max - max_logit)
    assert_array_equal(after.max, max_logit)
    assert_array_equal(after.target_logit, np.where(marked.any(axis=1), (logits * marked).sum(axis=1), target_logit))
    assert_close(after.out, terms)
    assert_close(after.sum_exp, sum_exp * shrink + terms.sum(axis=1), arithmetic=np.dtype(real))
    assert_close(after.sum_exp_row, sum_exp_row * shrink[:, None])


def test_nan_outranks_infinity_as_the_max_in_any_thread_and_tile(backend):
    logits = np.zeros((5, 4100), "float32")
    logits[:, [0, 777]] = [inf, nan], [nan, inf], [0, inf], [0, nan], [0, inf]
    state = {"max": np.float32([0, 0, nan, inf, 0]), "sum_exp": np.ones(5), "target_logit": np.zeros(5, "float32")}
    after = call(backend, "softmax_terms", 0, logits=logits, labels=np.full(5, -100), over="logits", **state)
    assert_array_equal(after.max, [nan, nan, nan, nan, inf])


def test_rows_that_are_not_finite_stay_apart(backend):
    logits = np.array([[-inf, -inf], [-inf, nan], [0, nan], [0, inf], [-inf, 1e8]], "float32")
    state = {"max": np.full(5, -inf, "float32"), "sum_exp": np.zeros(5), "target_logit": np.zeros(5, "float32")}
    after = call(backend, "softmax_terms", 0, logits=logits, labels=np.full(5, -100), over="logits", **state)
    assert_array_equal(after.sum_exp, [0, nan, nan, nan, 1])
    assert_array_equal(after.max[[0, 4]], [-inf, 1e8])
    assert_array_equal(after.out[[0, 4]], [[0, 0], [0, 1]])


@EACH_TYPE
@pytest.mark.parametrize("tile", TILES)
def test_a_tiles_gradient(backend, rng, tile, factor, real):
    shape, skew = TILES[tile]
    arguments, logits, marked = draw_tile(rng, shape, factor, real)
    shift, (scale, target_weight) = logits.max(axis=1).astype(real), normal(rng, (2, shape[0]), real)
    out = call(
        backend,
        "softmax_gradient",
        FIRST,
        shift=shift,
        factor=scale,
        target_weight=target_weight,
        skew=skew,
        **arguments,
    ).out
    assert_close(out, scale[:, None] * np.exp(logits - shift[:, None]) - target_weight[:, None] * marked)


def test_a_narrower_result_cannot_lie_over_the_logits(backend):
    logits, others = backend.xp.empty((2, 8), "float32"), dict.fromkeys(["labels", "shift", "factor", "target_weight"])
    with pytest.raises(ValueError, match="cannot lie over logits"):
        backend.softmax_gradient(0, logits=logits, out=logits.view("bfloat16"), **others)


@pytest.mark.parametrize("real", ["float32", "float64"])
@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(("width", "skew"), [(1, 0), (64, 0), (64, 1), (300, 0)])
def test_products_with_picked_rows(backend, rng, width, skew, stored, real):
    source, rows, vectors = normal(rng, (9, width), stored), rng.integers(9, size=(3, 5)), normal(rng, (3, width), real)
    results = {"out": poisoned(rows.shape, real), "squares": poisoned(rows.shape, real)}
    after = call(backend, "gather_dot", source=source, rows=rows, vectors=vectors, skew=skew, **results)
    picked = source.astype("float64")[rows]
    assert_close(after.out, np.einsum("ijk,ik->ij", picked, vectors))
    assert_close(after.squares, (picked**2).sum(axis=2))


@pytest.mark.parametrize("real", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "k", "skew"), [((5, 200), 3, 0), ((5, 200), 60, 1), ((2, 9000), 20, 0), ((1, 2501), 600, 0)]
)
def test_a_shortlist_keeps_the_largest_over_tiles(backend, rng, shape, k, skew, real):
    rows, capacity = shape[0], -(-2 * k // 64) * 64
    tiles = [rng.integers(-40, 40, shape).astype(real), normal(rng, shape, real, scale=12)]
    tiles[0][:, :3] = nan, inf, -inf
    exclusions = [np.sort(rng.integers(2 * shape[1], size=40 * row)) for row in range(rows)]
    lists = {"scores": poisoned((rows, capacity), real), "classes": np.full((rows, capacity), -9)}
    lists |= {"counts": np.zeros(rows, int), "floors": poisoned(rows, real)}
    given = {"excluded": np.concatenate(exclusions), "ends": np.cumsum(list(map(len, exclusions))), "skew": skew}
    for number, tile in enumerate(tiles):
        after = call(backend, "keep_largest", number * shape[1], k, logits=tile, is_last=number == 1, **lists, **given)
        lists = {name: getattr(after, name) for name in lists}
    classes = np.sort(stable_top_k(np.hstack(tiles), k, exclusions)[1])
    assert_array_equal(after.classes[:, :k], classes)
    assert_array_equal(after.scores[:, :k], np.take_along_axis(np.hstack(tiles), classes, axis=1))
