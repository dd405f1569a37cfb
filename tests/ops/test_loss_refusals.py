"""What the losses refuse, and how they say so."""

import numpy as np
import pytest
from support.oracle import check_refused, refusal

from lossd.client import Spec

GOOD = {"input": np.zeros((2, 3), "float32"), "target": np.array([0, 1])}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label", [-99, 2])
@pytest.mark.parametrize("op", ["nll_loss", "cross_entropy"])
def test_a_label_out_of_range_is_named_with_its_position(client, op, label, reduction):
    arguments = {"input": np.zeros((3, 2), "float32"), "target": [0, label, 1], "reduction": reduction}
    upstream = np.ones(3 if reduction == "none" else ())
    for message in refusal(client.forward, op, **arguments), refusal(client.backward, op, upstream, **arguments):
        assert message.startswith(f"{op}: target[1] is {label}, but must be from 0 to 1")


def test_a_bad_label_far_into_a_large_request_is_found(client):
    target = np.zeros((3, 100_000), "uint64")
    target[2, 99_999] = 2**64 - 100  # which is the ignore_index if it is read as signed
    message = refusal(client.cross_entropy, np.zeros((3, 2, 100_000), "float16"), target)
    assert f"target[2, 99999] is {2**64 - 100}" in message


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"label_smoothing": -3}, "label_smoothing is -3, but must be a number from 0 to 1"),
        ({"label_smoothing": np.nan}, "label_smoothing is nan, but must be a number from 0 to 1"),
        ({"reduction": "avg"}, "reduction is 'avg', but must be one of 'none', 'mean', 'sum'"),
        ({"softcap": 0}, "softcap is 0, but must be a finite number above 0"),
        ({"ignore_index": 1.5}, "ignore_index is 1.5, but must be an integer"),
        ({"denominator": 4, "reduction": "sum"}, "denominator replaces the mean's divisor, but reduction is 'sum'"),
        ({"axis": 2}, "axis is 2, but input (2, 3) needs one from -2 to 1"),
        ({"smoothing": 0.1}, "Did you mean label_smoothing?"),
        ({"wieght": np.ones(3)}, "Did you mean weight?"),
        ({"weight": np.ones((3, 1))}, "weight has shape (3, 1), but input (2, 3) with classes on axis 1 needs (3,)"),
        ({"sample_weight": np.ones(3)}, "sample_weight has shape (3,)"),
        ({"input": np.zeros((2, 3), "int32")}, "input is int32, but must be float"),
        ({"input": np.float32(1)}, "input is a scalar"),
        ({"input": np.zeros((2, 0), "float32")}, "has no classes"),
        ({"target": None}, "target is missing"),
        ({"target": np.array([0.0, 1.0])}, "Class indices need an integer type"),
        ({"target": np.array([True, False])}, "target is bool"),
        ({"target": np.zeros((2, 1), "int64")}, "Drop its last axis"),
        ({"target": np.zeros((2, 3), "int64")}, "one-hot rows need a float type"),
        ({"target": np.zeros((2, 3)), "ignore_index": 0}, "probabilities have no label to ignore"),
    ],
)
def test_forward_backward_and_infer_shape_refuse_alike(client, wrong, words):
    check_refused(client, "cross_entropy", words, **GOOD | wrong)


def test_a_wrong_rank_names_both_shapes(client):
    message = refusal(client.forward, "nll_loss", input=np.zeros(10), target=np.zeros(10, "int64"))
    assert "target has shape (10,), but input (10,)" in message


def test_classes_on_the_last_axis_get_a_hint(client):
    specs = {"input": Spec((8, 128, 50257), "float32"), "target": Spec((8, 128), "int64")}
    assert refusal(client.infer_shape, "cross_entropy", **specs) == (
        "cross_entropy: target has shape (8, 128), but input (8, 128, 50257) with classes on axis 1 needs "
        "(8, 50257). If the classes are on the last axis, pass axis=-1."
    )


def test_one_message_has_every_problem(client):
    message = refusal(
        client.backward,
        "cross_entropy",
        1.0,
        input=np.zeros((2, 3), "int8"),
        target=[0, 1, 2],
        weight=[1, 2],
        reduction="avg",
        label_smoothing=2,
    )
    starts = sorted(line.split()[0] for line in message.removeprefix("cross_entropy: ").splitlines())
    assert starts == ["input", "label_smoothing", "reduction", "target", "weight"]


def test_backward_checks_what_is_particular_to_it(client):
    assert "grad_output has shape (2,), but the output has shape ()" in refusal(
        client.backward, "nll_loss", [1.0, 1.0], **GOOD
    )
    assert "target is int64, so it has no gradient" in refusal(
        client.backward, "cross_entropy", 1.0, gradients="target", **GOOD
    )
    assert "unknown gradient 'weight'" in refusal(client.backward, "nll_loss", 1.0, gradients="weight", **GOOD)


def test_an_unknown_op_or_output_gets_the_known_ones(client):
    assert "Did you mean cross_entropy?" in refusal(client.forward, "CrossEntropy", **GOOD)
    assert "unknown output 'lse'" in refusal(client.forward, "nll_loss", outputs="lse", **GOOD)


def test_letter_case_in_a_choice_does_not_matter(client):
    assert client.forward("nll_loss", reduction="None", **GOOD).output.shape == (2,)


@pytest.mark.parametrize(
    ("logits", "target", "expected"),
    [((None, 10), (None,), (None,)), ((None, 10), (4,), (4,)), ((4, None, None), (None, 7), (4, 7))],
)
def test_infer_shape_takes_unknown_sizes_and_learns_from_the_target(client, logits, target, expected):
    out = client.infer_shape("nll_loss", input=Spec(logits, "float16"), target=Spec(target, "int32"), reduction="none")
    assert out.output == Spec(expected, "float32")
