"""linear_cross_entropy against PyTorch."""

import functools
import math

import numpy as np
import pytest
import torch
from support.heads import draw_head, draw_options
from support.launches import prepare, run_stages
from support.oracle import FLOATS, assert_close, check_op, check_refused, normal

from lossd.server.kernels.cpu import CpuBackend
from lossd.server.ops.core.attributes import check_attributes
from lossd.server.ops.head.declarations import LINEAR_CROSS_ENTROPY
from lossd.server.ops.head.loss import HeadLoss
from lossd.server.ops.head.objective import RowLoss

# Positions, width and classes for each way in which a head is cut up on the CPU.
REGIMES = {
    "one row": ((), 5, 7),
    "batch and time": ((3, 4), 9, 37),
    "few rows, several tiles": ((3,), 300, 500),
    "several blocks of rows": ((530,), 4, 21),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("regime", REGIMES)
def test_a_head_with_random_options(client, device, rng, regime, dtype):
    factors = np.dtype(dtype) if dtype == "bfloat16" and device != "cpu" else None  # for the tensor cores
    positions, width, classes = REGIMES[regime]
    for _ in range(6):
        head, options = draw_head(rng, positions, width, classes, dtype), draw_options(rng, positions, classes, dtype)
        check_op(client, rng, "linear_cross_entropy", factors=factors, **head, **options)


def test_spans_of_classes_merge(client, rng):
    """The server's results, which are checked against PyTorch, come again from a back end that cuts finer."""
    backend = CpuBackend(workers=3)
    for _ in range(4):
        head, options = draw_head(rng, (2,), 400, 1100), draw_options(rng, (2,), 1100, "float32")
        out, upstream, grads = check_op(client, rng, "linear_cross_entropy", **head, **options)
        expected = dict(out.items()) | {f"grad_{name}": gradient for name, gradient in grads.items()}
        del options["outputs"]
        arguments = head | options | {"grad_output": upstream}
        program, inputs, results = prepare(backend, "linear_cross_entropy", expected, arguments)
        launches = run_stages(backend, program.stages(inputs, results))
        spans = [each.options[1].classes for each in launches if "state.max" in each.writes]
        assert spans == [range(384), range(384, 768), range(768, 1100)]
        for name, result in results.items():
            assert_close(result, expected[name])


def half_of(call, classes):
    """One masked class more takes the targets of the other half, since the op knows no others than its own."""
    target, count = call["target"], classes.stop - classes.start
    if target.ndim == 2:
        target = np.column_stack([target[:, classes], target.sum(axis=1) - target[:, classes].sum(axis=1)])
    else:
        is_own = (classes.start <= target) & (target < classes.stop)
        target = np.where(target == -100, -100, np.where(is_own, target - classes.start, count))
    return call | {
        "linear_weight": np.pad(call["linear_weight"][classes], [(0, 1), (0, 0)]),
        "linear_bias": np.pad(call["linear_bias"][classes], (0, 1), constant_values=-np.inf),
        "target": target,
    }


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize(
    ("dtype", "offset", "options"),
    [
        ("float32", 0, {"z_loss": 0.1, "softcap": 5.0, "logit_scale": 0.5}),
        ("float64", 0, {"z_loss": 0.1}),
        *[("float32", offset, {}) for offset in (3e6, 2**31, -1e12, 1e30)],
    ],
)
def test_halves_of_a_head_have_its_gradients_given_its_normalizer(client, rng, is_soft, dtype, offset, options):
    """Small integers make the logits the same however the products are summed."""
    shapes = {"input": (6, 3), "linear_weight": (40, 3), "linear_bias": 40}
    call = {name: rng.integers(-2, 3, shape).astype(dtype) for name, shape in shapes.items()} | options
    call["linear_bias"] += offset
    call["target"] = rng.dirichlet(np.ones(40), 6) if is_soft else np.array([0, 39, -100, 24, 25, 7])
    normalizer = client.forward("linear_cross_entropy", outputs="normalizer", **call).normalizer
    names = [*shapes, *["target"] * is_soft]
    whole = client.backward("linear_cross_entropy", 2.0, gradients=names, **call)

    for wanted in names, ["linear_weight", "linear_bias"]:
        backward = functools.partial(client.backward, "linear_cross_entropy", 2.0, gradients=wanted)
        halves = [backward(normalizer=normalizer, **half_of(call, each)) for each in (slice(0, 25), slice(25, 40))]
        for name in wanted:
            first, second = (half[name] for half in halves)
            if name == "input":
                joined = first + second
            else:
                joined = (
                    np.hstack([first[:, :-1], second[:, :-1]]) if name == "target" else np.r_[first[:-1], second[:-1]]
                )
            assert_close(joined, whole[name], arithmetic=np.dtype(dtype))


def test_another_loss_is_one_function(rng):
    def focal(xp, options, label_weight, lse, label_nll, soft_nll):
        miss = -np.expm1(-label_nll)
        return RowLoss(miss**2 * label_nll, 0.0, miss**2 + 2 * miss * (1 - miss) * label_nll, 0.0)

    head, labels = {"input": normal(rng, (5, 3), "float64"), "linear_weight": rng.random((9, 3))}, np.arange(5)
    hidden, matrix = (torch.tensor(each, requires_grad=True) for each in head.values())
    nll = torch.nn.functional.cross_entropy(hidden @ matrix.T, torch.tensor(labels), reduction="none")
    (expected := ((1 - torch.exp(-nll)) ** 2 * nll).mean()).backward()

    backend, attributes = CpuBackend(workers=1), check_attributes(LINEAR_CROSS_ENTROPY.attributes, {}, [])
    results = {"output": np.empty(()), "grad_input": np.empty((5, 3)), "grad_linear_weight": np.empty((9, 3))}
    run_stages(backend, HeadLoss(backend, attributes, head | {"target": labels}, results, focal).stages())
    for result, wanted in zip(results.values(), (expected.detach(), hidden.grad, matrix.grad), strict=True):
        assert_close(result, wanted)


def test_the_normalizer_gives_the_same_gradient_of_the_head(client, rng):
    call = draw_head(rng, (9,), 6, 40) | {"target": [1, -100, *range(7)], "label_smoothing": 0.2, "z_loss": 0.1}
    normalizer = client.forward("linear_cross_entropy", outputs="normalizer", **call).normalizer
    alone, helped, misled = (
        client.backward("linear_cross_entropy", 2.0, gradients="linear_weight", normalizer=each, **call).linear_weight
        for each in (None, normalizer, normalizer + 1)
    )
    np.testing.assert_array_equal(helped, alone)
    assert not np.allclose(misled, alone)


def loss_of_logits(client, logits, target, **options):
    """By a head whose bias is the logits, and which then has their gradient."""
    call = {"input": np.zeros((1, 1), "float32"), "linear_weight": np.ones((len(logits), 1), "float32")}
    call |= {"linear_bias": np.float32(logits), "target": target, **options}
    grads = client.backward("linear_cross_entropy", 1.0, **call)
    return client.forward("linear_cross_entropy", **call).output, grads.linear_bias


@pytest.mark.parametrize(
    ("logits", "target", "options", "loss", "grad"),
    [
        ([1e8, 1e8], [1], {}, math.log(2), [0.5, -0.5]),
        ([1e8, 1e8], [1], {"label_smoothing": 0.5}, math.log(2), [0.25, -0.25]),
        ([-np.inf, 0], [[0.0, 1.0]], {}, 0, [0, 0]),
        ([-np.inf, 0], [1], {"softcap": 3.0}, 0, [0, 0]),
        ([-np.inf, 0], [0], {}, np.inf, [-1, 1]),
        ([1, 2], [-100], {}, np.nan, [0, 0]),
        ([1, 2], [-100], {"denominator": 4}, 0, [0, 0]),
    ],
)
def test_the_edge_cases_of_the_loss(client, logits, target, options, loss, grad):
    found = loss_of_logits(client, logits, target, **options)
    assert_close(found[0], loss, at_least=1)
    assert_close(found[1], grad, at_least=1)


@pytest.mark.parametrize("offset", [1e30, np.finfo("float32").min])
def test_an_offset_of_any_size_cancels_over_tiles_and_spans(client, offset):
    call = {"input": np.zeros((2, 400), "float32"), "linear_weight": np.zeros((700, 400), "float32")}
    call |= {"linear_bias": np.full(700, offset, "float32"), "target": [0, 0], "label_smoothing": 0.5}
    out = client.forward("linear_cross_entropy", outputs=("entropy", "normalizer"), **call)
    assert_close(out.output, math.log(700))
    assert_close(out.entropy, [math.log(700)] * 2)
    for normalizer in None, out.normalizer:
        grads = client.backward("linear_cross_entropy", 1.0, gradients="linear_bias", normalizer=normalizer, **call)
        assert_close(grads.linear_bias, 0.5 / 700 - 0.5 * (np.arange(700) == 0))


@pytest.mark.parametrize("outputs", [(), ("lse", "argmax")])
def test_garbage_in_an_ignored_row_reaches_no_gradient(client, rng, outputs):
    hidden, matrix = np.float32([[1, 2], [np.nan, np.inf]]), normal(rng, (3, 2))
    wanted = ("grad_linear_weight", *outputs)
    out = client.linear_cross_entropy(hidden, matrix, [2, -100], outputs=wanted)
    clean = client.linear_cross_entropy(hidden[:1], matrix, [2], outputs=wanted)
    assert_close(out.loss, clean.loss)
    assert_close(out.grad, [clean.grad[0], [0, 0]])
    assert_close(out.grad_linear_weight, clean.grad_linear_weight)


def test_an_empty_batch_gives_the_head_a_zero_gradient(client, rng):
    call = {"input": np.zeros((0, 4)), "linear_weight": normal(rng, (5, 4)), "target": [], "reduction": "sum"}
    assert client.forward("linear_cross_entropy", **call).output == 0
    grads = client.backward("linear_cross_entropy", 1.0, **call)
    assert grads.input.shape == (0, 4)
    np.testing.assert_array_equal(grads.linear_weight, np.zeros((5, 4)))


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("needs a last axis of 5. Transpose linear_weight.", {"linear_weight": np.ones((4, 5))}),
        ("linear_weight has shape (4,), but needs (classes, width)", {"linear_weight": np.ones(4)}),
        ("linear_bias has shape (4,), but linear_weight (5, 4) needs (5,)", {"linear_bias": np.ones(4)}),
        ("target has shape (3,), but the head's output (2, 5)", {"target": [0, 1, 2]}),
        ("but Forward gives Spec((2,), 'float64')", {"normalizer": np.ones(2, "float32")}),
        ("target[1] is 5, but must be from 0 to 4", {"target": [0, 5], "by_values": True}),
    ],
)
def test_refusals(client, words, changes):
    call = {"input": np.ones((2, 4)), "linear_weight": np.ones((5, 4)), "target": [0, 1]}
    check_refused(client, "linear_cross_entropy", words, **call | changes)
