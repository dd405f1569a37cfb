"""Gather-and-reduce, over segments that are shorter and longer than a chunk."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.launches import call, poisoned
from support.oracle import FLOATS, assert_close, normal

from lossd.server.kernels import Launch

LENGTHS = np.array([0, 1, 128, 0, 0, 5, 127, 700, 256, 129, 3, 0])
EACH_LAYOUT = pytest.mark.parametrize(
    ("width", "skew"), [(24, 0), (7, 0), (8, 1)], ids=["packs", "an odd width", "unaligned"]
)


def draw(rng, width, dtype):
    """The arguments, and each segment's terms."""
    source, rows = normal(rng, (50, width), dtype), rng.integers(50, size=LENGTHS.sum())
    factors = rng.choice([-1.0, 0.5, 2.0], len(rows))
    terms = np.split(factors[:, None] * source[rows].astype("float64"), LENGTHS.cumsum()[:-1])
    return {"source": source, "rows": rows, "lengths": LENGTHS, "factors": factors}, terms


@EACH_LAYOUT
@pytest.mark.parametrize(
    ("dtype", "result"), [*zip(FLOATS, FLOATS, strict=True), ("float16", "float64"), ("float64", "bfloat16")]
)
def test_sums(backend, rng, width, skew, dtype, result):
    (arguments, terms), divisors = draw(rng, width, dtype), np.maximum(LENGTHS, 1.0)
    out = poisoned((len(LENGTHS), width), result)
    out = call(backend, "gather_reduce", out=out, divisors=divisors, skew=skew, **arguments).out
    assert_close(out, [each.sum(axis=0) / divisor for each, divisor in zip(terms, divisors, strict=True)])


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_maximum_goes_to_the_first_nan_or_else_the_first_largest(backend, rng, width, skew, dtype):
    arguments, _ = draw(rng, width, dtype)
    source, rows = rng.integers(-9, 9, (50, width)).astype(dtype), arguments["rows"]
    source[:3, 0], source[:, 1] = np.nan, -np.inf
    results = {"out": poisoned((len(LENGTHS), width), dtype), "winners": np.full((len(LENGTHS), width), -7)}
    after = call(
        backend, "gather_reduce", source=source, rows=rows, lengths=LENGTHS, maximum=True, skew=skew, **results
    )
    for own, out, winners in zip(
        np.split(rows, LENGTHS.cumsum()[:-1]), after.out.astype("float64"), after.winners, strict=True
    ):
        terms = source[own].astype("float64")
        assert_array_equal(out, terms.max(axis=0) if len(own) else 0)
        assert_array_equal(winners, own[terms.argmax(axis=0)] if len(own) else -1)


@EACH_LAYOUT
@pytest.mark.parametrize(("dtype", "real"), [("bfloat16", "float32"), ("float32", "float32"), ("float64", "float64")])
def test_sums_are_added_to_their_places(backend, rng, width, skew, dtype, real):
    arguments, terms = draw(rng, width, dtype)
    before, places = normal(rng, (40, width), real), rng.permutation(40)[: len(LENGTHS)]
    out = call(backend, "gather_reduce", out=before, places=places, skew=skew, **arguments).out
    assert_close(out[places], before[places] + [each.sum(axis=0) for each in terms])
    assert_array_equal(np.delete(out, places, 0), np.delete(before, places, 0))


def test_a_sum_does_not_depend_on_the_segments_before_it(backend, rng):
    source, rows = normal(rng, (50, 6), "float64"), rng.integers(50, size=777)

    def last_sum(*lengths):
        arrays = {"rows": rows[-sum(lengths) :], "lengths": np.array(lengths), "out": np.empty((len(lengths), 6))}
        return call(backend, "gather_reduce", source=source, **arrays).out[-1]

    assert_array_equal(last_sum(77, 700), last_sum(700))


def test_a_single_term_keeps_its_bits(backend):
    source, indices = (
        np.array([[-0.0, 1e-45, np.inf, 0.1]], "float32"),
        {"rows": np.array([0]), "lengths": np.array([1])},
    )
    out = call(backend, "gather_reduce", source=source, out=np.ones_like(source), **indices).out
    assert out.tobytes() == source.tobytes()


@pytest.mark.huge
def test_a_row_whose_offset_is_beyond_32_bits(backend, rng):
    def gather_last(backend, options, *, row, **arrays):
        table = backend.xp.empty((2**21 + 1, len(row)), row.dtype)
        table[-1] = row
        backend.gather_reduce(source=table, **arrays)

    row, out = normal(rng, 1024, "float16"), poisoned((1, 1024), "float16")
    reads = {"row": row, "rows": np.array([2**21]), "lengths": np.array([1])}
    backend.run([Launch(gather_last, None, reads, {"out": out}, {}, 1)])
    assert_array_equal(out[0], row)
