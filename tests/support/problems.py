"""Cross-entropy problems with known answers, for tests that are about how a call travels."""

import numpy as np

SMALL, LARGE = (8, 10), (300, 1000)  # in a frame; in a region or in several chunks


def problem(rows, classes, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, classes), np.float32), rng.integers(classes, size=rows)


def assert_solves(out, logits, target):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    log_softmax = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    at_target = np.arange(len(target)), target
    grad = np.exp(log_softmax)
    grad[at_target] -= 1
    np.testing.assert_allclose(out.loss, -log_softmax[at_target].mean(), rtol=1e-5)
    np.testing.assert_allclose(out.grad * len(target), grad, rtol=1e-4, atol=1e-6)


def assert_works(client, shape=SMALL, seed=0):
    logits, target = problem(*shape, seed)
    assert_solves(client.cross_entropy(logits, target), logits, target)


def assert_identical(got, expected):
    assert list(got) == list(expected)
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert np.array_equal(got[name].reshape(-1).view(np.uint8), array.reshape(-1).view(np.uint8)), name
