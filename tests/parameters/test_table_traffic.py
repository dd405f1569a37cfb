"""What lookups and their steps put on a network, seen through a proxy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.features import as_leaves, random_call, random_tables
from support.oracle import assert_close, normal
from support.servers import eventually
from support.tables import tidy_client

from lossd.client import connect

POOLED_BYTES = 2048 * 64 * 4


@pytest.fixture
def client(proxy, run):
    with tidy_client(proxy.address, run) as client:
        yield client


def bytes_of(proxy, call, *arguments, **options):
    before = proxy.bytes
    call(*arguments, **options)
    return proxy.bytes - before


@pytest.mark.parametrize(("length", "rows", "share"), [(1, 100, 0.1), (3, 100, 0.15), (8, 5000, 1.3)])
def test_a_repeated_row_travels_once_where_that_is_fewer_bytes(proxy, client, rng, length, rows, share):
    table = client.put("t", normal(rng, (5000, 64)), trainable=True)
    ids, upstream = rng.integers(rows, size=(2048, length)), normal(rng, (2048, 64))
    single = {"input": ids, "weight": table}
    client.list_ops()
    for nbytes in (
        bytes_of(proxy, client.embedding_bags, [ids], [table]),
        bytes_of(proxy, client.accumulate, "embedding_bags", upstream, inputs=[ids], tables=[table]),
        bytes_of(proxy, client.forward, "embedding_bag", **single),
        bytes_of(proxy, client.accumulate, "embedding_bag", upstream, **single),
    ):
        assert min(rows, 2048) * 256 < nbytes < share * POOLED_BYTES


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_are_pooled_here_are_as_exact_as_the_servers(client, dtype, seed):
    rng, shapes = np.random.default_rng(seed), [(4, 48), (9000, 48), (40, 48 if seed % 2 else 7)]
    arrays, call = random_tables(rng, shapes, dtype), random_call(rng, shapes, 700)
    tables = [client.put(f"t{number}", each) for number, each in enumerate(arrays)]
    assert_close(client.embedding_bags(**call.arguments(tables)), call.in_torch(as_leaves(arrays)).detach())


def test_a_hot_row_is_summed_here_as_exactly_as_pairwise(client):
    table = client.put("t", np.zeros((2, 4), "float32"), trainable=True)
    client.accumulate("embedding", np.full((300_001, 4), 0.1, "float32"), input=np.ones(300_001, int), weight=table)
    client.step(table, "sgd", lr=1)
    assert_close(client.get(table)[1], [-30000.1] * 4)


def test_a_step_whose_reply_is_lost_counts_its_deferred_gradient_once(tcp_server, proxy, client):
    def steps():
        return tcp_server.metric("lossd_requests_total", rpc="Step", code="OK")

    table, before = client.put("t", np.zeros((2, 1)), trainable=True), steps()
    client.forward("relu", input=[1.0])
    client.accumulate("embedding", [[1.0]], input=[1], weight=table, defer=True)
    with proxy.losing_replies():
        future = client.futures.step(table, "sgd", lr=1)
        eventually(lambda: steps() > before)
    future.result()
    assert client.sync(table) == [0]
    assert_array_equal(client.get(table), [[0], [-1]])


def test_a_step_takes_one_round_trip_with_its_deferred_gradient(proxy, client):
    """No reply arrives, so the step cannot have waited for one to the backward pass."""
    table = client.put("t", np.zeros((2, 1)), trainable=True)
    client.forward("relu", input=[1.0])
    with connect(proxy.upstream, run=client.run) as observer, proxy.losing_replies():
        client.accumulate("embedding", [[1.0]], input=[1], weight=table, defer=True)
        future = client.futures.step(table, "sgd", lr=1)
        eventually(lambda: observer.get("t")[1, 0] == -1)
    future.result()
