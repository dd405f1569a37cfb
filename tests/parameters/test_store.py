"""Putting, getting and using resident tensors."""

import socket
import time
from array import array as python_array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.oracle import FLOATS, assert_close, normal, refusal
from support.wire import array_of, open_channel, tensor

import lossd.client.torch as remote
from lossd.client import AlreadyExists, Conflict, DeadlineExceeded, Normal, NotFound, Spec, TooLarge, Uniform, connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos import lossd_pb2_grpc, parameters_pb2, parameters_pb2_grpc


@pytest.mark.parametrize("dtype", [*FLOATS, "int16", "bool", ">f4"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (1100, 1001)])
def test_a_tensor_comes_back_as_it_went(client, rng, shape, dtype):
    array = normal(rng, shape[::-1], dtype).T
    handle = client.put("t", array)
    back = client.get("t")
    assert (handle.shape, handle.dtype) == (back.shape, back.dtype) == (shape, array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(back, array)


def test_a_trainable_tensor_is_stored_as_float32(client, rng):
    array = normal(rng, (4, 3), "bfloat16")
    assert client.put("t", array, trainable=True).dtype == "float32"
    np.testing.assert_array_equal(client.get("t"), array.astype("float32"))
    assert "must be a float" in refusal(client.put, "u", np.arange(3), trainable=True)


def test_transfers_report_their_progress(client):
    array, sent, received = np.ones(2**22, "float32"), [], []
    client.put("t", array, progress=lambda *both: sent.append(both))
    client.get("t", progress=lambda *both: received.append(both))
    for reports in sent, received:
        assert len(reports) > 1
        assert reports == sorted(reports)
        assert reports[-1] == (array.nbytes, array.nbytes)


def test_a_name_in_use_is_an_error_unless_the_caller_says_what_to_do(client):
    old = client.put("t", [1.0, 2.0])
    with pytest.raises(AlreadyExists, match="exists='attach'"):
        client.put("t", [3.0, 4.0])
    client.put("t", [3.0, 4.0], exists="Attach")
    assert client.get("t").tolist() == [1, 2]
    with pytest.raises(AlreadyExists, match=r"frozen Spec\(\(2,\).* for a trainable"):
        client.put("t", [3.0, 4.0], exists="attach", trainable=True)
    client.put("t", [5.0], exists="replace")
    assert client.get("t").tolist() == [5]
    with pytest.raises(Conflict, match=r"is now Spec\(\(1,\)"):
        client.forward("relu", input=old)


def test_of_racing_uploads_one_wins_whole(client):
    def put(value):
        try:
            return client.put("t", np.full(2**20, value, "float32")) and value
        except AlreadyExists:
            return None

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(put, range(1, 5)))
    assert set(client.get("t")) == {winner}


def test_runs_do_not_see_each_other(client, device_server, run):
    client.put("t", [1.0])
    with connect(device_server.address, run=f"{run}/../{run}") as other:
        assert other.list_parameters() == {}
        with pytest.raises(NotFound, match="'t' of the run"):
            other.get("t")
        assert not other.delete("t")
    assert list(client.list_parameters()) == ["t"]


@pytest.mark.one_server
def test_deleting_frees_the_name_and_the_memory(client, device_server):
    before = device_server.metric("lossd_resident_bytes")
    handle = client.put("t", np.ones((1000, 100), "float32"), trainable=True)
    client.accumulate("relu", np.ones(handle.shape), input=handle)
    client.step(handle, "adam")
    assert handle.nbytes == 4 * 400_000
    assert 0 <= device_server.metric("lossd_resident_bytes") - before - handle.nbytes <= 4096
    assert client.delete("t")
    assert device_server.metric("lossd_resident_bytes") == before
    with pytest.raises(NotFound):
        client.forward("relu", input=handle)


@pytest.mark.one_server
def test_a_table_that_does_not_fit_is_refused_at_once_with_both_sizes(client):
    sent = []
    with pytest.raises(TooLarge, match=r"needs 4 TiB, but the server's limit is [\d.]+ [MG]iB"):
        client.put(
            "t",
            np.broadcast_to(np.float32(0), (2**30, 2**10)),
            trainable=True,
            progress=lambda done, _: sent.append(done),
        )
    assert max(sent, default=0) < 2**27
    assert client.list_parameters() == {}


@pytest.mark.parametrize("name", ["", "x" * 100_000, 7, "\ud800"], ids=["empty", "long", "number", "surrogate"])
def test_a_bad_name_gets_a_short_message(client, name):
    assert len(refusal(client.put, name, [1.0])) < 200


def test_the_server_draws_a_table_from_a_seed(client):
    shape = (3000, 200)
    first, again, other = (
        client.get(client.put(f"t{n}", Normal(shape, 1, 0.5, seed=seed))) for n, seed in enumerate([7, 7, 8])
    )
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    assert (first.mean(), first.std()) == pytest.approx((1, 0.5), abs=0.005)
    assert len(np.unique(first, axis=0)) == len(first)
    even = client.get(client.put("u", Uniform(shape, -1, 3)))
    assert (even.min(), even.mean(), even.max()) == pytest.approx((-1, 1, 3), abs=0.01)


def test_without_a_seed_a_tables_values_follow_from_its_name(client, device_server, run):
    users, items = (
        client.get(client.put(name, Normal((rows, 16)))) for name, rows in [("users", 1000), ("items", 5000)]
    )
    assert abs(np.corrcoef(users.ravel(), items[:1000].ravel())[0, 1]) < 0.03
    with connect(device_server.address, run=f"{run} again") as other:
        np.testing.assert_array_equal(other.get(other.put("items", Normal((1000, 16)))), items[:1000])
        other.delete("items")
    seeded = client.get(client.put("seeded", Normal(3, seed=0)))
    np.testing.assert_allclose(seeded, [1.117622, -1.3871249, -0.4265716])


def test_a_distribution_takes_numpys_and_pytorchs_values(client):
    plain = client.put("t", Normal([5], std=0.5, seed=-3, dtype="bfloat16"))
    other = client.put("u", Normal(np.int64(5), std=torch.tensor(0.5), seed=np.int64(-3), dtype=torch.bfloat16))
    np.testing.assert_array_equal(client.get(other), client.get(plain), strict=True)
    assert "high must be a number" in refusal(Uniform, 5, high="1")
    assert "seed must be an integer" in refusal(Normal, 5, seed=1.5)


def test_a_handle_works_wherever_a_tensor_does(client, device, rng):
    hidden, target = normal(rng, (6, 4)), rng.integers(9, size=6)
    calls = {
        "linear_cross_entropy": {
            "input": hidden,
            "linear_weight": normal(rng, (9, 4)),
            "linear_bias": normal(rng, 9),
            "target": target,
            "weight": rng.random(9),
        },
        "cross_entropy": {"input": normal(rng, (6, 9)), "target": target, "weight": rng.random(9)},
        "embedding": {"input": target, "weight": normal(rng, (9, 4))},
        "relu": {"input": normal(rng, 100_000)},  # whose result would lie over a tensor that was sent
    }
    for op, arrays in calls.items():
        handles = {name: client.put(f"{op}.{name}", array) for name, array in arrays.items()}
        output = client.forward(op, **arrays).output
        is_split = device == "shards" and op == "linear_cross_entropy"  # which rounds in another order
        check = assert_close if is_split else np.testing.assert_array_equal
        check(client.forward(op, **handles).output, output)
        assert client.infer_shape(op, **handles).output == Spec(output.shape, output.dtype)
        assert not client.backward(op, output, **handles)  # by default, resident inputs get no gradient back
        grads = client.backward(op, output, **arrays)
        for name, grad in client.backward(op, output, gradients=grads, **handles).items():
            check(grad, grads[name])
        for name, handle in handles.items():
            np.testing.assert_array_equal(client.get(handle), arrays[name])


def test_a_resident_table_refuses_max_norm(client):
    table = client.put("t", np.ones((3, 2)))
    assert "never changes a resident one" in refusal(client.forward, "embedding", input=[0], weight=table, max_norm=1)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list, lambda values: python_array("f", values)])
def test_futures_copy_what_they_are_given(client, kind):
    row = kind([1.0] * 1000)
    future = client.futures.put("t", row)
    row[-1] = 0
    assert client.futures.get(future.result()).result().all()
    assert isinstance(client.futures.get("missing").exception(), NotFound)


@pytest.mark.one_server
def test_plain_stubs_put_a_head_and_use_it(client, device_server, run, rng):
    matrix, hidden, target = normal(rng, (9, 4)), normal(rng, (2, 4)), np.array([1, 8])
    name, sent = pb.ParameterName(run=run, name="head"), tensor(matrix)
    first = parameters_pb2.PutRequest(parameter=name, dtype=sent.dtype, shape=sent.shape, data=sent.data[:16])
    with open_channel(device_server.address) as channel:
        parameters = parameters_pb2_grpc.ParameterServiceStub(channel)
        assert "ended after 16 of 144 bytes" in parameters.Put.future(iter([first])).exception().details()
        assert client.list_parameters() == {}
        parameters.Put(iter([first, parameters_pb2.PutRequest(data=sent.data[16:])]))
        request = pb.CrossEntropyRequest(
            hidden=tensor(hidden), linear_weight={"parameter": name}, target=tensor(target)
        )
        reply = lossd_pb2_grpc.LossServiceStub(channel).CrossEntropy(request)
    assert_close(array_of(reply.grad), client.cross_entropy(hidden @ matrix.T, target).grad @ matrix)


def test_callers_that_share_a_head_get_their_solo_results(client, rng):
    head = client.put("head", normal(rng, (700, 400), scale=0.1))
    calls = [(normal(rng, (rows, 400)), head, rng.integers(700, size=rows)) for rows in (1, 2, 3, 2)]
    futures = [client.futures.linear_cross_entropy(*call) for call in calls]
    for call, future in zip(calls, futures, strict=True):
        together, alone = future.result(), client.linear_cross_entropy(*call)
        assert_close(together.loss, alone.loss)
        assert_close(together.grad, alone.grad)


def test_a_late_upload_says_what_ran_out_and_leaves_nothing(client):
    with pytest.raises(DeadlineExceeded, match=r"no answer to Put from .* within 0\.1 s.*timeout="):
        client.put("t", np.ones(2**18), timeout=0.1, progress=lambda *both: time.sleep(0.2))
    assert client.list_parameters() == {}


def test_the_adapters_parameter_can_be_deleted(client):
    remote.Parameter("t", torch.ones(2), client=client).delete()
    assert client.list_parameters() == {}


@pytest.mark.parametrize("as_list", [True, False])
def test_replicas_are_refused_what_needs_one_server(tcp_server, run, monkeypatch, as_list):
    def getaddrinfo(host, port, **options):
        return [(None, None, None, "", (each, port)) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(
        "lossd.client._transports.grpc.route.is_local", lambda address: False
    )  # so localhost is a name like any other
    name, hosts = tcp_server.address.replace("127.0.0.1", "localhost"), ["127.0.0.1", "::1"]
    with connect(name, run=run) as one, connect([name, name] if as_list else name, run=run) as several:
        table = one.put("t", [[1.0]], trainable=True)
        hosts.append("127.0.0.2")
        for message in (
            refusal(several.put, "u", [1.0]),
            refusal(several.accumulate, "embedding", [[1.0]], input=[0], weight=table),
            refusal(several.step, table, "sgd"),
            refusal(several.list_checkpoints),
        ):
            assert "on one server" in message
            assert as_list or "127.0.0.2" in message
        assert one.delete(table)
