"""What ranks do together in a round, and ranks that run out of batches."""

import math

import numpy as np
import pytest
from support.oracle import refusal
from support.proxy import Proxy
from support.tables import add_ones, new_table, ranks_of, together

from lossd.client import Conflict, DeadlineExceeded, connect


def scale_together(client, ranks, factor, bounds=None):
    together(lambda rank: client.futures.scale({rank: factor}, bounds=bounds and {rank: bounds}), ranks)


def test_the_mean_gradient_is_measured_scaled_and_clamped_once(any_client):
    client, ranks = any_client, ranks_of(any_client, 2)
    assert together(client.futures.sync, ranks, maximum=True) == [0]
    scale_together(client, ranks, 1)
    for rank in ranks:
        client.accumulate("embedding", [[1.0, -4.0], [3.0, 0.0]], input=[0, 2], weight=rank)
    for _ in range(2):
        assert together(client.futures.sync, ranks, maximum=True) == [4]
        assert together(client.futures.sync, ranks) == [26]
    scale_together(client, ranks, 2)
    scale_together(client, ranks, 2, (-math.inf, 5))
    assert together(client.futures.sync, ranks, maximum=True) == [16]
    scale_together(client, ranks, 1, (-1, 7))
    add_ones(client, ranks[1], 1)
    together(client.futures.step, ranks, "sgd", lr=1, maximize=True)
    assert client.get("table").tolist() == [[4, -1], [0.5, 0.5], [5, 0]]


def test_nan_outlasts_a_clamp_and_is_the_largest_magnitude(any_client):
    bias = any_client.put("bias", np.zeros(2), trainable=True)
    any_client.accumulate("relu", [0.0, 0.0], input=bias)
    table = new_table(any_client)
    any_client.accumulate("embedding", [[np.nan, np.inf]], input=[1], weight=table)
    any_client.scale({}, bounds={table: (-1, 1), bias: (0, 0)})
    np.testing.assert_equal(any_client.sync([bias, table], maximum=True), [0, np.nan])
    any_client.step(table, "sgd", lr=1, maximize=True)
    np.testing.assert_equal(any_client.get(table, 1), [np.nan, 1])


def test_a_scaling_that_is_refused_or_times_out_changes_nothing(cpu_client):
    first, second = ranks = ranks_of(cpu_client, 2)
    add_ones(cpu_client, first)
    assert "need low <= 0 <= high" in refusal(cpu_client.scale, {}, bounds={first: (1, 2)})
    assert "pairs of numbers" in refusal(cpu_client.scale, {}, bounds={first: 1})
    with pytest.raises(DeadlineExceeded, match="rank 1 did not come to the Scale"):
        cpu_client.scale({first: 5}, timeout=0.5)
    for future in cpu_client.futures.scale({first: 2}), cpu_client.futures.scale({second: 3}):
        with pytest.raises(Conflict, match="the ranks disagree on the factor"):
            future.result()
    assert together(cpu_client.futures.sync, ranks) == [0.5]


@pytest.mark.one_server
def test_a_scaling_that_is_sent_again_is_not_taken_for_the_next(tcp_server, cpu_client, run):
    first, second = ranks_of(cpu_client, 2)
    add_ones(cpu_client, first)
    with Proxy(tcp_server.address) as proxy, connect(proxy.address, run=run) as lossy:
        lossy.list_ops()
        with proxy.losing_replies():
            lost = lossy.futures.scale({second: 2})
            cpu_client.scale({first: 2})
            following = cpu_client.futures.scale({first: 2})
        lost.result()
        assert not following.done()
        lossy.scale({second: 2})
    assert together(cpu_client.futures.sync, [first, second], maximum=True) == [2]


@pytest.mark.parametrize(
    ("algorithm", "options", "value"), [("sgd", {"weight_decay": 0.5}, 0.5), ("sparse_adam", {}, 1)]
)
def test_any_rank_can_ask_for_a_step_without_a_gradient(client, algorithm, options, value):
    first, second = ranks = ranks_of(client, 2)
    client.assign(first, np.ones((3, 2)))
    together(client.futures.step, ranks, algorithm, lr=1, **options)
    assert first.steps == 0
    waiting = client.futures.step(second, algorithm, lr=1, zero_if_missing=True, **options)
    client.step(first, algorithm, lr=1, **options)
    waiting.result()
    assert (first.steps, np.unique(client.get(first))) == (1, [value])


@pytest.mark.parametrize(("by_all", "mean"), [(True, 1), (False, 3)])
def test_ranks_that_have_joined_are_not_waited_for(cpu_client, by_all, mean):
    client, (first, second, last) = cpu_client, ranks_of(cpu_client, 3)
    client.accumulate("embedding", [[3.0, 0.0]], input=[0], weight=last)
    waiting = client.futures.sync(last)
    for rank in first, second:
        assert not waiting.done()
        client.join(rank, divide_by_initial_world_size=by_all)
    assert waiting.result() == [mean**2]
    client.step(last, "sgd", lr=1)
    client.accumulate("embedding", [[3.0, 0.0]], input=[1], weight=last)
    client.scale({last: 2})
    client.step(last, "sgd", lr=1)
    client.skip(last)
    assert client.get(last)[:, 0].tolist() == [-mean, -2 * mean, 0]
    with pytest.raises(Conflict, match="rank 0 has joined"):
        add_ones(client, first)

    client.rejoin(last)
    client.accumulate("embedding", [[3.0, 0.0]], input=[2], weight=last)
    waiting = client.futures.step(last, "sgd", lr=1)
    together(client.futures.rejoin, [first, second])
    assert (first.steps, waiting.done()) == (2, False)
    together(client.futures.step, [first, second], "sgd", lr=1)
    assert (waiting.result(), client.get(last)[2, 0]) == (None, -1)


def test_a_slow_ranks_calls_leave_a_quick_ones_next_join_alone(cpu_client):
    quick, slow = ranks_of(cpu_client, 2)
    for _ in range(2):
        cpu_client.rejoin(quick)
        cpu_client.join(quick)
        cpu_client.join(slow)
        cpu_client.rejoin(slow)
        cpu_client.skip(slow)


def test_the_successor_of_a_job_with_joined_ranks_must_take_over(cpu_client):
    first, second = ranks_of(cpu_client, 2)
    cpu_client.join(second)
    cpu_client.skip(first)
    for rank, world_size in (0, 2), (1, 2), (2, 3):
        with pytest.raises(Conflict, match="another job is training"):
            add_ones(cpu_client, cpu_client.attach("table", rank=rank, world_size=world_size))
    first = new_table(cpu_client, exists="take_over", world_size=2)
    together(cpu_client.futures.skip, [first, cpu_client.attach("table", rank=1, world_size=2)])
    with pytest.raises(Conflict, match="taken over"):
        cpu_client.rejoin(second)


def test_only_the_ranks_that_did_not_come_are_named(cpu_client):
    ranks = ranks_of(cpu_client, 4)
    cpu_client.join(ranks[3])
    for rank, words in (
        (0, "ranks 1, 2 did not .* remote.joinable"),
        (1, "^rank 2 did not"),
        (2, "0, 1 did not come back"),
    ):
        with pytest.raises(DeadlineExceeded, match=words):
            cpu_client.step(ranks[rank], "sgd", timeout=0.5)
    together(cpu_client.futures.skip, ranks[:3])
