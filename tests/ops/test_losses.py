"""nll_loss, cross_entropy and log_softmax against PyTorch."""

import itertools

import numpy as np
import pytest
from support.oracle import FLOATS, INTEGERS, assert_close, check_op, normal, pick

# One shape and class axis for each way in which a kernel walks memory.
REGIMES = {
    "one row": ((7,), None),
    "two classes": ((37, 2), None),
    "narrow rows, last group short": ((35, 20), None),
    "the last narrow width": ((19, 127), None),
    "wide rows, last vector short": ((5, 131), None),
    "wide rows, several blocks": ((3, 4099), None),
    "segmentation": ((2, 5, 7, 9), None),
    "segmentation, short inner axis": ((21, 4, 3), None),
    "wide rows with a stride": ((2, 140, 3), None),
    "batch, time, vocabulary": ((3, 4, 150), -1),
    "classes first": ((6, 33), 0),
}


def labels_for(rng, shape, axis, ignore_index=None):
    axis = min(1, len(shape) - 1) if axis is None else axis
    positions = np.delete(shape, axis)
    labels = np.asarray(rng.integers(shape[axis], size=positions))
    if ignore_index is not None and labels.size > 1:
        labels[rng.random(positions) < 0.3] = ignore_index
        labels.flat[0] = shape[axis] - 1  # so that something counts
    return labels


def draw_loss(rng, shape, axis, dtype):
    """Arguments that nll_loss and cross_entropy share."""
    ignore_index, reduction = pick(rng, None, -100, -1, 0), pick(rng, "mean", "sum", "none")
    target = labels_for(rng, shape, axis, ignore_index)
    classes = shape[min(1, len(shape) - 1) if axis is None else axis]
    return {
        "input": normal(rng, shape, dtype),
        "target": target,
        "axis": axis,
        "reduction": reduction,
        "ignore_index": ignore_index if target.size > 1 else None,
        "weight": pick(rng, None, rng.uniform(0.1, 2, classes).astype(dtype)),
        "sample_weight": pick(rng, None, np.asarray(rng.uniform(0, 2, target.shape)).astype(dtype)),
        "denominator": pick(rng, None, 12.5) if reduction == "mean" else None,
    }


def probabilities_for(rng, logits, axis):
    """Rows that do not quite sum to one, so that a kernel which assumes so fails."""
    shares = rng.random(logits.shape) ** 4
    axis = min(1, logits.ndim - 1) if axis is None else axis
    return (shares / shares.sum(axis, keepdims=True) * 1.1).astype(logits.dtype)


def check_cross_entropy(client, rng, **arguments):
    """Also checks that the CrossEntropy RPC gives what Forward and Backward do."""
    out, upstream, grads = check_op(client, rng, "cross_entropy", **arguments)
    logits = arguments.pop("input")
    fused = client.cross_entropy(logits, grad_output=upstream, **arguments)
    assert_close(fused.loss, out.output, at_least=1)
    assert_close(fused.total_weight, out.total_weight)
    assert_close(fused.grad, grads.input)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("regime", REGIMES)
def test_cross_entropy_with_random_options(client, rng, regime, dtype):
    for _ in range(6):
        arguments = draw_loss(rng, *REGIMES[regime], dtype)
        if rng.random() < 0.3:
            arguments |= {"target": probabilities_for(rng, arguments["input"], arguments["axis"]), "ignore_index": None}
        check_cross_entropy(
            client,
            rng,
            **arguments,
            label_smoothing=pick(rng, None, 0.1, 1.0),
            z_loss=pick(rng, None, 0.01),
            softcap=pick(rng, None, 5.0),
            logit_scale=pick(rng, None, 0.25, 2.0),
            outputs=pick(rng, (), ("lse",), ("lse", "argmax", "entropy")),
        )


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(19, 5), (3, 131)], ids=["narrow", "wide"])
def test_cross_entropy_over_the_cross_product_of_options(client, rng, shape, reduction, soft):
    options = {
        "weight": rng.uniform(0.1, 2, shape[1]).astype("float32"),
        "sample_weight": rng.uniform(0, 2, shape[0]).astype("float32"),
        "label_smoothing": 0.2,
        "z_loss": 0.01,
        "softcap": 4.0,
        "logit_scale": 0.7,
    }
    for chosen in itertools.product([False, True], repeat=len(options)):
        logits = normal(rng, shape)
        target = probabilities_for(rng, logits, 1) if soft else labels_for(rng, shape, 1, -100)
        used = dict(itertools.compress(options.items(), chosen))
        check_op(client, rng, "cross_entropy", input=logits, target=target, reduction=reduction, **used)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("regime", REGIMES)
def test_nll_loss_with_random_options(client, rng, regime, dtype):
    for _ in range(4):
        check_op(client, rng, "nll_loss", **draw_loss(rng, *REGIMES[regime], dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("regime", REGIMES)
def test_log_softmax(client, rng, regime, dtype):
    shape, axis = REGIMES[regime]
    for each in {axis, min(1, len(shape) - 1)}:
        check_op(client, rng, "log_softmax", input=normal(rng, shape, dtype), axis=each)


@pytest.mark.parametrize(
    "shape",
    [(40, 50257), (150_000, 10), (1, 21, 300, 200), (2, 700_000)],
    ids=["rows", "narrow rows", "the inner axis", "rows longer than a slice"],
)
def test_requests_that_are_cut_into_slices(client, rng, shape):
    check_cross_entropy(client, rng, **draw_loss(rng, shape, None, "float32"), label_smoothing=0.1)
    check_op(client, rng, "nll_loss", **draw_loss(rng, shape, None, "float32"))
    check_op(client, rng, "log_softmax", input=normal(rng, shape), axis=1)


@pytest.mark.parametrize("op", ["nll_loss", "cross_entropy"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_labels_of_any_integer_type(client, rng, op, dtype):
    target = np.array([0, 99, 127, 7], dtype)
    check_op(client, rng, op, input=normal(rng, (4, 100)), target=target, ignore_index=127)


@pytest.mark.parametrize("dtype", ["int32", "bool", "float16", "float64"])
def test_weights_of_another_type_are_converted(client, rng, dtype):
    logits, target = normal(rng, (4, 3)), [0, 1, 2, 2]
    weights = {"weight": np.array([1, 0, 1]), "sample_weight": np.array([1, 1, 0, 1])}
    given, clean = (
        client.cross_entropy(logits, target, **{name: each.astype(kind) for name, each in weights.items()})
        for kind in (dtype, "float32")
    )
    assert given.loss == clean.loss
    np.testing.assert_array_equal(given.grad, clean.grad)


def test_probabilities_may_have_another_float_type_than_the_logits(client, rng):
    logits = normal(rng, (6, 140), "bfloat16")
    check_op(client, rng, "cross_entropy", input=logits, target=probabilities_for(rng, logits.astype("float32"), 1))


def test_the_cross_entropy_rpc_gives_the_targets_gradient_on_request(client, rng):
    logits = normal(rng, (3, 4))
    out = client.cross_entropy(logits, probabilities_for(rng, logits, 1), reduction="sum", outputs="grad_target")
    assert_close(out.grad_target, -client.forward("log_softmax", input=logits).output)


@pytest.mark.parametrize("shape", [(0, 5), (3, 5, 0), (0, 0)])
@pytest.mark.parametrize("op", ["nll_loss", "cross_entropy"])
def test_an_empty_batch(client, op, shape):
    inputs = {"input": np.zeros(shape, "float32"), "target": np.zeros(np.delete(shape, 1), "int64")}
    assert np.isnan(client.forward(op, **inputs).output)
    assert client.forward(op, reduction="sum", **inputs).output == 0
    assert client.forward(op, reduction="none", **inputs).output.shape == inputs["target"].shape
    assert client.backward(op, 1.0, **inputs).input.shape == shape


def test_a_single_row_takes_a_target_of_shape_one_as_in_pytorch(client):
    assert client.forward("nll_loss", input=[-1.0, -2.0], target=[1]).output == 2


def test_the_upstream_gradient_of_a_reduced_loss_may_have_shape_one(client):
    grads = client.backward("nll_loss", [3.0], input=[[0.0, 0.0]], target=[1])
    np.testing.assert_array_equal(grads.input, [[0, -3]])
