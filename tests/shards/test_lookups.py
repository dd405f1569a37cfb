"""Lookups on three shards give what they do on one server. The table of two rows leaves a shard without any."""

import numpy as np
import pytest
from support.features import random_call, random_tables
from support.oracle import assert_close, normal, pick

from lossd.client import Conflict, InvalidArgument, connect

SHAPES = [(40, 4), (2, 4), (7, 4), (300, 3)]
SPARSE = {"algorithm": "sparse_adam", "lr": 0.1, "eps": 0.1}  # which shows a row that is stepped without a gradient


def put_all(client, tables, **options):
    return [client.put(f"table {number}", each, **options) for number, each in enumerate(tables)]


@pytest.mark.parametrize("modes", [["sum"], ["sum", "mean"], ["sum", "mean", "max"]], ids="-".join)
@pytest.mark.parametrize("shapes", [SHAPES[:3], SHAPES], ids=["one width", "two widths"])
def test_many_features_train_as_on_one_server(client, single, rng, modes, shapes):
    tables = random_tables(rng, shapes, "float64")
    handles = {each: put_all(each, tables, trainable=True) for each in (client, single)}
    for batch_size in 5, 1, 0, 2000, 9, 3:
        call, defer = random_call(rng, shapes, batch_size, modes), pick(rng, True, False)
        upstream = normal(rng, (batch_size, sum(shapes[number][1] for number in call.chosen)), "float64")
        assert_close(*[each.embedding_bags(**call.arguments(own)) for each, own in handles.items()])
        for each, own in handles.items():
            each.accumulate("embedding_bags", upstream, defer=defer, **call.arguments(own))
        assert_close(*[np.array(each.sync(own)) for each, own in handles.items()])
        for each, own in handles.items():
            each.step(own, **SPARSE)
    for ours, theirs in zip(*handles.values(), strict=True):
        assert_close(client.get(ours), single.get(theirs))


def random_lookup(rng, rows):
    options = {"padding_idx": pick(rng, None, 1, -1), "sparse": pick(rng, False, False, True)}
    options["scale_grad_by_freq"] = pick(rng, False, False, True)
    dtype = pick(rng, "int64", "uint8", ">i4")
    if pick(rng, True, False, False):
        return "embedding", {"input": rng.integers(rows, size=pick(rng, (), (0,), (6, 2))).astype(dtype), **options}
    options["mode"] = pick(rng, "sum", "MEAN", "max", None)
    if options["mode"] == "max":
        options |= {"sparse": None, "scale_grad_by_freq": None}
    ids = rng.integers(rows, size=pick(rng, (3, 4), (4, 1), (2, 0), (9,), (9,))).astype(dtype)
    if ids.ndim == 1:
        options |= {
            "offsets": np.array(pick(rng, [0, 0, 4, 7], [0, 9], [0])),
            "include_last_offset": rng.random() < 0.5,
        }
    if options["mode"] == "sum" and pick(rng, True, False):
        options["per_sample_weights"] = normal(rng, ids.shape, "float64")
    return "embedding_bag", {"input": ids, **options}


@pytest.mark.parametrize("rows", [2, 11])
def test_one_table_gives_and_takes_what_it_does_on_one_server(client, single, rng, rows):
    table = rng.integers(-2, 3, (rows, 3)).astype("float64")  # with ties for the maximum
    handles = {each: each.put("table", table, trainable=True) for each in (client, single)}
    for number in range(40):
        op, arguments = random_lookup(rng, rows)
        output, expected = (each.forward(op, weight=own, **arguments).output for each, own in handles.items())
        assert_close(output, expected)
        upstream, wanted = normal(rng, output.shape, "float64"), ["weight", *{"per_sample_weights"} & arguments.keys()]
        ours, theirs = (
            each.backward(op, upstream, weight=own, gradients=wanted, **arguments) for each, own in handles.items()
        )
        for name in wanted:
            if name == "weight" and arguments["sparse"]:
                assert_close(ours.weight.indices, theirs.weight.indices)
                assert_close(ours.weight.values, theirs.weight.values)
            else:
                assert_close(ours[name], theirs[name])
        for each, own in handles.items():
            each.accumulate(op, upstream, weight=own, **arguments)
            if number > 20:
                each.step(own, **SPARSE)
    assert_close(*[each.get(own) for each, own in handles.items()])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mean_of_large_half_precision_rows_stays_finite(client, dtype):
    table = client.put("table", np.full((50, 2), 2**15, dtype))
    pooled = client.embedding_bags([np.arange(50)[None], [[3]]], [table] * 2, "mean")
    assert (pooled.dtype, pooled.tolist()) == (dtype, [[2**15] * 4])


def test_ids_and_tables_may_be_resident_or_sent(client, rng):
    first, second = random_tables(rng, [(9, 2), (5, 2)])
    ids = np.array([[0, 4], [3, 3]])
    held, held_ids = client.put("first", first), client.put("ids", ids)
    assert_close(client.embedding_bags([ids, ids], [held, second]), np.hstack([first[ids].sum(1), second[ids].sum(1)]))
    for table in held, first:
        assert_close(client.forward("embedding", input=held_ids, weight=table).output, first[ids])


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("embedding", {"input": [[0, 7]]}),
        ("embedding", {"input": [-1]}),
        ("embedding", {"input": [0], "padding_idx": 7}),
        ("embedding", {"input": [0], "mode": "sum"}),
        ("embedding_bag", {"input": [0, 1], "offsets": [0, 3]}),
        ("embedding_bag", {"input": [0, 1]}),
        ("embedding_bags", {"input": [0, 7], "sizes": [[2, 2]], "batch_size": 2}),
        ("embedding_bags", {"input": [0, 1], "sizes": [[2, 4]], "batch_size": 2}),
        ("embedding_bags", {"input": [0, 1], "sizes": [[2, 2]], "flat_size": 3}),
        ("embedding_bags", {"input": [0, 1], "sizes": [[-2, 2]], "flat_size": 3}),
    ],
)
def test_bad_input_gets_the_message_of_one_server(client, single, op, arguments):
    messages = []
    for each in client, single:
        table = {"weight_0" if op == "embedding_bags" else "weight": each.put("table", np.zeros((7, 2)))}
        with pytest.raises(InvalidArgument) as caught:
            each.forward(op, **table, **arguments)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_handle_from_before_a_resize_is_refused(client, three_shards, run):
    stale = client.put("table", np.zeros((6, 2)))
    with connect(three_shards.address, run=run) as other:
        other.resize(other.attach("table"), 3)
    for op, arguments in ("embedding", {"input": [5], "weight": stale}), ("relu", {"input": stale}):
        with pytest.raises(Conflict, match="is now"):
            client.forward(op, **arguments)


def test_futures_copy_their_ids(client):
    table, ids = client.put("table", np.arange(6.0)[:, None]), np.array([5, 0, 1])
    future = client.futures.forward("embedding", input=ids, weight=table)
    ids[:] = 0
    assert future.result().output.tolist() == [[5], [0], [1]]
