"""A resident head gives what one that is sent along does: on each back end, and on shards."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support.heads import draw_cosine, draw_head, draw_options, draw_sampled, stable_top_k
from support.oracle import assert_close, normal, pick, refusal
from support.proxy import Proxy

from lossd.client import Normal, connect

FULL, SAMPLED = "linear_cross_entropy", "sampled_cross_entropy"
SIZES = pytest.mark.parametrize(("positions", "width", "classes"), [((), 3, 1), ((5,), 3, 2), ((2, 4), 7, 23)])


def draw_call(rng, op, positions, width, classes, dtype):
    if op == SAMPLED:
        call = draw_sampled(rng, positions, width, classes, pick(rng, 0, 2, 9), dtype)
    else:
        call = draw_head(rng, positions, width, classes, dtype) | draw_options(rng, positions, classes, dtype)
        call |= pick(rng, {}, draw_cosine(rng, call["target"]))
    return {name: value for name, value in call.items() if value is not None}


def put(client, call, names):
    handles = {name: client.put(name, call[name], trainable=True, exists="replace") for name in names if name in call}
    return call | handles


def assert_same(found, expected):
    assert set(found) == set(expected)
    for name in expected:
        ours, theirs = found[name], expected[name]
        if not isinstance(theirs, np.ndarray):
            assert_array_equal(ours.indices, theirs.indices)
            ours, theirs = ours.values, theirs.values
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, at_least=1, arithmetic=None if name != "normalizer" else np.dtype("float32"))


@SIZES
@pytest.mark.parametrize("op", [FULL, SAMPLED])
def test_every_way_to_call_a_loss(client, rng, op, positions, width, classes):
    for dtype in "float64", "float32", "float64", "float32":
        sent = draw_call(rng, op, positions, width, classes, dtype)
        outputs = ["normalizer", *sent.pop("outputs", ())]
        resident = put(client, sent, ["linear_weight", *pick(rng, [], ["linear_bias", "weight"])])
        head = [name for name in ("linear_weight", "linear_bias") if name in sent]
        out = client.forward(op, outputs=outputs, **sent)
        upstream, every = normal(rng, out.output.shape), ["input", *head, *["target"] * (sent["target"].dtype == dtype)]

        assert_same(client.forward(op, outputs=outputs, **resident), out)
        for further in {}, {"grad_output": upstream, "outputs": [*outputs, *[f"grad_{name}" for name in head]]}:
            assert_same(*[client.value_and_gradient(op, **further, **each) for each in (resident, sent)])
        for normalizer in None, out.normalizer:
            further = {"gradients": every, "normalizer": normalizer}
            assert_same(*[client.backward(op, upstream, **further, **each) for each in (resident, sent)])

        trained = {name: resident[name] for name in head if resident[name] is not sent[name]}
        client.accumulate(op, upstream, gradients=trained, normalizer=pick(rng, None, out.normalizer), **resident)
        client.step(list(trained.values()), "sgd", lr=1)
        grads = client.backward(op, upstream, gradients=trained, **sent | {"sparse": None})
        for name, handle in trained.items():
            assert_close(client.get(handle), sent[name] - grads[name])


@pytest.mark.parametrize("classes", [2, 11])
@pytest.mark.parametrize(("op", "further"), [(FULL, {}), (SAMPLED, {"negatives": [1, 0, 1]})])
def test_a_tied_table_gets_the_sum_of_both_gradients(client, rng, op, further, classes):
    table, ids = normal(rng, (classes, 3), "float64"), rng.integers(classes, size=4)
    call, handle = {"input": table[ids], "target": ids[::-1], **further}, client.put("table", table, trainable=True)
    expected = client.backward(op, 1.0, linear_weight=table, **call)
    np.add.at(total := np.array(expected.linear_weight), ids, expected.input)

    out = client.value_and_gradient(op, linear_weight=handle, outputs="normalizer", **call)
    assert_array_equal(client.get(handle), table)
    client.accumulate(op, 1.0, linear_weight=handle, normalizer=out.normalizer, **call)
    client.accumulate("embedding", out.grad, input=ids, weight=handle, defer=True)
    client.step(handle, "sgd", lr=1)
    assert_close(client.get(handle), table - total)


@pytest.mark.parametrize("negatives", [[3, 7, 3], [[3, 7, 3], [9, 9, 11]]])
def test_a_sparse_optimizer_steps_only_the_rows_that_were_drawn(client, rng, negatives):
    table = client.put("table", before := normal(rng, (12, 2)), trainable=True)
    client.accumulate(SAMPLED, 1.0, input=np.ones((2, 2)), linear_weight=table, target=[7, -100], negatives=negatives)
    client.step(table, "rowwise_adagrad", weight_decay=0.5)
    assert np.flatnonzero((client.get(table) != before).any(axis=1)).tolist() == [3, 7]


@pytest.mark.parametrize("bias", [[0, -inf, -inf, 1], [-inf] * 4, [0, inf, nan, nan], [1, 0, 1, 1], [1e30] * 4])
def test_logits_that_are_not_finite_or_tied(client, bias):
    call = {"input": np.zeros((2, 1), "float32"), "linear_weight": np.ones((4, 1)), "linear_bias": np.float32(bias)}
    call |= {"target": [3, -100], "reduction": "none", "outputs": ["lse", "argmax", "entropy", "grad_linear_bias"]}
    calls = put(client, call, ["linear_weight"]), call
    assert_same(*[client.value_and_gradient(FULL, grad_output=[1, inf], **each) for each in calls])


def test_the_cosine_of_a_zero_row_has_a_finite_gradient_in_float16(client, rng):
    call = {"input": np.float16([[0] * 8, [1] * 8]), "linear_weight": client.put("head", normal(rng, (9, 8)))}
    call |= {"target": [0, 1], "cosine": True}
    out = client.value_and_gradient(FULL, outputs="normalizer", **call)
    later = client.backward(FULL, 1.0, gradients="input", normalizer=out.normalizer, **call).input
    assert np.isfinite([out.grad, later]).all()


@pytest.mark.parametrize(("classes", "k"), [(2, 2), (40, 1), (40, 25), (40, 40)])
def test_top_k(client, rng, classes, k):
    hidden, matrix = rng.integers(-2, 3, (2, 3, 2)), rng.integers(-2, 3, (classes, 2))
    bias, exclude = rng.choice([0, 0, 0, 1, nan, inf, -inf], classes), rng.integers(classes, size=(2, 3, classes // 2))
    call = put(client, {"linear_weight": 1.0 * matrix, "linear_bias": bias}, ["linear_weight", "linear_bias"])
    out = client.forward("linear_top_k", input=1.0 * hidden, k=k, exclude=exclude, **call)
    assert_array_equal(
        [out.output, out.indices], stable_top_k(hidden @ matrix.T + bias, k, list(exclude.reshape(6, -1)))
    )

    call = {"input": normal(rng, (5, 4)), "linear_weight": normal(rng, (classes, 4)), "k": k, "cosine": True}
    assert_same(*[client.forward("linear_top_k", **each) for each in (put(client, call, ["linear_weight"]), call)])


def test_bad_ids_are_refused_in_the_whole_heads_terms_and_harm_no_step(client):
    head = client.put("head", np.ones((5, 2)), trainable=True)
    call, words = {"input": np.ones((2, 2)), "linear_weight": head}, "[1, 0] is 5, but must be from 0 to 4"
    assert f"exclude{words}" in refusal(client.forward, "linear_top_k", k=1, exclude=[[0], [5]], **call)
    call |= {"target": [0, 1], "normalizer": np.zeros(2)}
    assert f"negatives{words}" in refusal(client.accumulate, SAMPLED, 1.0, negatives=[[0], [5]], **call)
    assert "target[1] is 5" in refusal(client.accumulate, FULL, 1.0, **call | {"target": [0, 5]})
    client.step(head, "sgd", lr=1)
    assert_array_equal(client.get(head), 1)


def test_what_travels_to_and_from_shards_does_not_grow_with_the_classes(three_shards, run, rng):
    def bytes_of_a_step(client, classes):
        head = client.put("head", Normal((classes, 8)), trainable=True, exists="replace")
        call = {"input": normal(rng, (4, 8)), "linear_weight": head}
        before = proxy.bytes
        for op, further in (FULL, {}), (SAMPLED, {"negatives": [1, 2, 9]}):
            client.value_and_gradient(op, target=range(4), **call, **further)
            client.accumulate(op, 1.0, target=range(4), **call, **further)
        client.forward("linear_top_k", k=5, **call)
        return proxy.bytes - before

    first, *others = three_shards.addresses
    with Proxy(first) as proxy, connect(shards=[proxy.address, *others], run=run) as client:
        _, few, many = (bytes_of_a_step(client, classes) for classes in (30, 30, 30_000))  # after a warm-up
        assert 0 < many < 1.5 * few
        client.delete("head")
