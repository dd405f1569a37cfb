import contextlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support.gates import on_both_transports
from support.problems import assert_identical, assert_solves, assert_works, problem
from support.servers import eventually

from lossd.client import InvalidArgument, LossdError, connect
from lossd.server.kernels import Launch
from lossd.server.scheduling.batches import run_batch
from lossd.server.scheduling.task import Stage


def test_calls_of_different_callers_share_a_batch(gated):
    problems = [problem(rows, 10, seed=rows) for rows in (2, 3, 4)]
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(gated.address)) for _ in problems]
        with gated.busy():
            futures = [
                gated.queue(client.futures.cross_entropy, *each) for client, each in zip(clients, problems, strict=True)
            ]
        for future, each in zip(futures, problems, strict=True):
            assert_solves(future.result(), *each)
    assert gated.batches() == [[2, 3, 4]]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3,), np.float32),
        ((19,), np.float16),
        ((1001,), np.float32),
        ((257,), ml_dtypes.bfloat16),
        ((5, 7), np.float64),
    ],
)
def test_a_result_is_the_same_bits_in_a_batch_as_alone(gated, gated_client, rng, shape, dtype):
    options = [{}, {"reduction": "sum", "grad_output": 0.3}, {"grad_output": -2}, {"denominator": 7}]
    calls = []
    for rows, each in zip([1, 7, 18, 33], options, strict=True):
        logits = (5 * rng.standard_normal((rows, *shape))).astype(dtype)
        target = rng.integers(shape[0], size=(rows, *shape[1:]))
        calls.append({"logits": logits, "target": target, "outputs": ["lse", "entropy"], **each})
    with gated.busy():
        futures = [gated.queue(gated_client.futures.cross_entropy, **call) for call in calls]
    batched = [future.result() for future in futures]
    assert list(map(len, gated.batches())) == [4]
    for call, out in zip(calls, batched, strict=True):
        assert_identical(out, gated_client.cross_entropy(**call))


def test_calls_that_cannot_be_joined_keep_their_own_options(gated, gated_client):
    logits, target = problem(6, 4)
    options = [{}, {"label_smoothing": 0.1}, {"ignore_index": 1}, {"weight": [1, 2, 3, 4]}, {"weight": [4, 3, 2, 1]}]
    with gated.busy():
        futures = [gated.queue(gated_client.futures.cross_entropy, logits, target, **each) for each in options]
    for future, each in zip(futures, options, strict=True):
        assert_identical(future.result(), gated_client.cross_entropy(logits, target, **each))


def test_a_bad_label_shape_or_nan_leaves_the_rest_of_its_batch_alone(gated, gated_client):
    good = [problem(4, 10, seed) for seed in range(7)]
    logits, target = good[0]
    bad = [(logits, target + 10), (logits, target[:3]), (np.full_like(logits, np.nan), target)]
    with gated.busy():
        futures = [gated.queue(gated_client.futures.cross_entropy, *each) for each in [*good[:3], *bad, *good[3:]]]
    label, shape, nan = futures[3:6]
    assert isinstance(label.exception(), InvalidArgument)
    assert isinstance(shape.exception(), InvalidArgument)
    assert np.isnan(nan.result().loss)
    assert gated.batches() == [[4] * 8]
    for future, each in zip(futures[:3] + futures[6:], good, strict=True):
        assert_identical(future.result(), gated_client.cross_entropy(*each))


def test_a_slice_whose_launch_cannot_be_made_fails_alone():
    ran = []
    backend, whole = SimpleNamespace(run=ran.extend), Stage(1, 1, lambda index: Launch(print, None, {}, {}, {}, 4))
    rows, failures = run_batch(backend, [(whole, 0), (Stage(1, 1, lambda index: 1 / 0), 0), (whole, 0)])
    assert (rows, len(ran), list(failures)) == (8, 2, [1])


def test_a_fault_in_a_batch_fails_only_the_call_that_caused_it(gated, gated_client):
    problems = [problem(2, 10), problem(5, 10), problem(3, 10)]
    with gated.failing(rows=5):
        with gated.busy():
            first, faulty, last = [gated.queue(gated_client.futures.cross_entropy, *each) for each in problems]
        faulty.exception()
    assert type(faulty.exception()) is LossdError
    assert "planted" not in str(faulty.exception())
    assert "RuntimeError: a planted fault" in gated.log()
    assert_solves(first.result(), *problems[0])
    assert_solves(last.result(), *problems[2])
    assert_works(gated_client)


@on_both_transports
def test_a_small_call_overtakes_a_large_one_that_has_begun(gated, gated_client):
    large, small = problem(3000, 1000), problem(3, 10)
    gated.shut()
    of_large = gated_client.futures.cross_entropy(*large)
    eventually(gated.batches)
    of_small = gated.queue(gated_client.futures.cross_entropy, *small)
    gated.open()
    assert_solves(of_small.result(), *small)
    assert_solves(of_large.result(), *large)
    first, second, *rest = gated.batches()
    assert second == [3]
    assert len(rest) > 1
    assert sum(rows for [rows] in [first, *rest]) == 3000
