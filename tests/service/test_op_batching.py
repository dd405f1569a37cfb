"""Requests to every op that works row by row share a batch, and get what they would get alone."""

import contextlib

import numpy as np
import pytest
from support.oracle import normal
from support.problems import assert_identical

from lossd.client import connect

_FIXED = np.random.default_rng(1)
TABLE, SLOPES = normal(_FIXED, (9, 5)), normal(_FIXED, 4)


def values(rng, rows):
    return {"input": normal(rng, (rows, 4, 6))}


def labelled(rng, rows):
    return values(rng, rows) | {"target": rng.integers(4, size=(rows, 6))}


def indices(rng, rows):
    return {"input": rng.integers(9, size=(rows, 3))}


# The op, what draws a caller's own inputs, and what all callers pass alike.
CASES = [
    ("nll_loss", labelled, {}),
    ("cross_entropy", labelled, {"reduction": "none"}),
    ("log_softmax", values, {}),
    ("embedding", indices, {"weight": TABLE}),
    *[("embedding_bag", indices, {"weight": TABLE, "mode": mode}) for mode in ("sum", "mean", "max")],
    ("one_hot", indices, {"num_classes": 9}),
    ("relu", values, {}),
    ("leaky_relu", values, {}),
    ("prelu", values, {"slope": SLOPES}),
    ("pad", values, {"before": [0, 1, 2]}),
    ("pad", values, {"before": [0, 1, 2], "mode": "reflect"}),
]
BY_ROWS_IN_BACKWARD = [case for case in CASES if case[1] is not indices]  # a table's gradient sums over rows


def check_batched(gated, method, op, requests):
    """Each request is the positional and the keyword arguments of another caller."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(gated.address)) for _ in requests]
        with gated.busy():
            futures = [
                gated.queue(getattr(client.futures, method), op, *arguments, **keywords)
                for client, (arguments, keywords) in zip(clients, requests, strict=True)
            ]
        batched = [future.result() for future in futures]
        assert len(gated.batches()[0]) == len(requests)
        for out, (arguments, keywords) in zip(batched, requests, strict=True):
            assert_identical(out, getattr(clients[0], method)(op, *arguments, **keywords))


@pytest.mark.parametrize(("op", "draw", "common"), CASES, ids=[op for op, *_ in CASES])
def test_forward(gated, rng, op, draw, common):
    check_batched(gated, "forward", op, [((), draw(rng, rows) | common) for rows in (2, 7, 3)])


@pytest.mark.parametrize(("op", "draw", "common"), BY_ROWS_IN_BACKWARD, ids=[op for op, *_ in BY_ROWS_IN_BACKWARD])
def test_backward(gated, gated_client, rng, op, draw, common):
    requests = []
    for rows in 2, 7, 3:
        arguments = draw(rng, rows) | common
        upstream = normal(rng, gated_client.infer_shape(op, **arguments).output.shape)
        requests.append(((upstream,), arguments | {"gradients": "input"}))
    check_batched(gated, "backward", op, requests)
