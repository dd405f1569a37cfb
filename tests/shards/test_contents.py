"""What shards hold, and changes that take effect on all of them or on none."""

import numpy as np
import pytest
from support.shards import ShardSet
from support.tables import add_ones, new_table, ranks_of, steps_in, together, train

from lossd.client import Conflict, InvalidArgument, Normal, TooLarge, Uniform, connect


@pytest.mark.parametrize("shape", [(), (2, 5), (700_001,), (9001, 61), (4, 300_000), (5, 0)])
def test_drawn_values_are_exactly_those_of_one_server(client, single, shape):
    for each in client, single:
        handle = each.put("normal", Normal(shape, 1, 2), trainable=True)
        each.put("uniform", Uniform(shape, seed=7, dtype="float16"))
        if shape:
            each.resize(handle, shape[0] + 4)
    for name in "normal", "uniform":
        np.testing.assert_array_equal(client.get(name), single.get(name), strict=True)


def test_each_shard_holds_a_third_however_small_the_table_began(client, three_shards):
    before = [server.metric("lossd_resident_bytes") for server in three_shards.servers]
    client.resize(client.put("table", np.zeros((1, 256), "float32")), 3000)
    held = [server.metric("lossd_resident_bytes") for server in three_shards.servers]
    assert np.subtract(held, before).tolist() == [1000 * 1024 + 4096] * 3


def test_stateless_calls_go_to_each_shard_in_turn(client, three_shards):
    def answered():
        three_shards.wait_until_idle()
        return [server.metric("lossd_requests_total", op="relu", code="OK") for server in three_shards.servers]

    before = answered()
    for _ in range(3):
        client.forward("relu", input=[1.0])
        client.futures.forward("relu", input=[1.0]).result()
    assert np.subtract(answered(), before).tolist() == [2, 2, 2]


def test_ranks_may_make_one_write_or_their_own_at_the_same_time(client):
    ranks = ranks_of(client, 3, rows=9)
    for value in range(1, 6):
        together(client.futures.assign, ranks, np.full((9, 2), value))
        rows = np.arange(9).reshape(3, 3)
        writes = [
            client.futures.write(each, own, own[:, None] + [0, value]) for each, own in zip(ranks, rows, strict=True)
        ]
        assert [each.result() for each in writes] == [None] * 3
        assert client.get("table").tolist() == [[row, row + value] for row in range(9)]


@pytest.mark.parametrize(("exists", "tables"), [("attach", 1), ("replace", 4)])
def test_of_puts_and_writes_that_race_one_wins_on_all_shards(client, exists, tables):
    for name in "abcde":
        puts = [client.futures.put(name, np.full((6, 2), n), exists=exists) for n in range(4)]
        assert (len({each.result().key for each in puts}), len(np.unique(client.get(name)))) == (tables, 1)
        writes = [client.futures.assign(each.result(), np.full((6, 2), n)) for n, each in enumerate(puts)]
        assert ([each.result() for each in writes], len(np.unique(client.get(name)))) == ([None] * 4, 1)


def test_an_upload_that_is_given_up_ends_on_every_shard(client, three_shards):
    before = three_shards.metric("lossd_resident_bytes")
    with pytest.raises(ZeroDivisionError):
        client.put("table", np.ones(2**21), progress=lambda done, total: 1 / (total - done))
    assert (client.list_parameters(), three_shards.metric("lossd_resident_bytes")) == ({}, before)


def test_a_get_beside_training_is_of_one_step(client, three_shards, run):
    table = new_table(client)
    steps = []
    for _ in range(60):
        client.futures.accumulate("embedding", np.ones((3, 2)), input=[0, 1, 2], weight=table)
        steps.append(client.futures.step(table, "sgd", lr=1))
    with connect(three_shards.address, run=run) as reader:
        while not steps[-1].done():
            assert len(np.unique(reader.get("table"))) == 1
    assert steps_in(client, table) == 60


@pytest.fixture(scope="module")
def uneven():
    """Two shards, of which the second has only 4 MiB."""
    with ShardSet(2, own_flags={1: ["--memory-limit", "4MiB"]}) as shards:
        yield shards


@pytest.fixture
def tight(uneven, run):
    with connect(uneven.address, run=run, timeout=60) as client:
        yield client
        client.delete("table")


def test_a_put_or_resize_that_one_shard_has_no_room_for_changes_none(tight, uneven):
    with pytest.raises(TooLarge, match=r"shard 1 \(127"):
        tight.put("table", Normal((2**20, 4)))
    assert not tight.list_parameters()
    table = train(tight, new_table(tight))
    with pytest.raises(TooLarge, match="shard 1"):
        tight.put("table", np.zeros((2**20, 2)), exists="replace")
    with pytest.raises(TooLarge, match="shard 1"):
        tight.resize(table, 2**20)
    assert (tight.attach("table").shape, steps_in(tight, train(tight, table))) == ((3, 2), 2)
    assert uneven.metric("lossd_resident_bytes") < 2**16


def test_a_step_that_one_shard_has_no_room_for_is_taken_on_none(tight):
    add_ones(tight, table := new_table(tight, rows=2**18))
    add_ones(tight, table, row=1)
    with pytest.raises(TooLarge, match=r"shard 1.*the optimizer's state"):
        tight.step(table, "adam")
    assert not tight.get(table).any()
    tight.step(table, "sgd", lr=1)
    assert tight.get(table, [0, 1, 2]).tolist() == [[-1, -1], [-1, -1], [0, 0]]


def test_a_gradient_that_only_some_shards_took_cannot_be_stepped(tight):
    table, ids = new_table(tight, rows=2**18), np.arange(2**17)
    with pytest.raises(TooLarge, match="shard 1"):
        tight.accumulate("embedding", np.ones((len(ids), 2)), input=ids, weight=table)
    with pytest.raises(Conflict, match="Skip this step"):
        tight.step(table, "sgd", lr=1)
    tight.skip(table)
    assert steps_in(tight, train(tight, table)) == 1


def test_a_write_that_one_shard_refuses_changes_none(client):
    table = new_table(client, rows=6)
    with pytest.raises(InvalidArgument, match=r"value has shape \(7, 2\), but .* needs \(6, 2\)"):
        client.assign(table, np.ones((7, 2)))
    assert not client.get(table).any()
