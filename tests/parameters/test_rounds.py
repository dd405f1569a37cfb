"""Faults in a round of training."""

import copy

import numpy as np
import pytest
from support.gates import GatedServer
from support.oracle import refusal
from support.proxy import Proxy
from support.servers import eventually
from support.tables import add_as_head, add_ones, new_table, steps_in, train

import lossd.client.torch as remote
from lossd.client import Conflict, DeadlineExceeded, LossdError, TooLarge, connect


@pytest.mark.one_server
def test_a_call_whose_reply_is_lost_is_sent_again_and_has_one_effect(device_server, client, run):
    with Proxy(device_server.address) as proxy, connect(proxy.address, run=run) as lossy:
        lossy.list_ops()
        lossy.forward("relu", input=[1.0])

        def losing_the_reply(rpc, call):
            def answered():
                return device_server.metric("lossd_requests_total", rpc=rpc, code="OK")

            before = answered()
            with proxy.losing_replies():
                future = call()
                eventually(lambda: answered() > before)
            result = future.result()
            eventually(lambda: answered() > before + 1)
            return result

        table = losing_the_reply("Put", lambda: new_table(lossy.futures))
        losing_the_reply(
            "Backward", lambda: lossy.futures.accumulate("embedding", np.ones((1, 2)), input=[0], weight=table)
        )
        assert losing_the_reply("Sync", lambda: lossy.futures.sync(table)) == [2]
        losing_the_reply("Step", lambda: lossy.futures.step(table, "adamw", lr=1, eps=0.5, weight_decay=0))
    assert table.steps == client.attach("table").steps == 1
    np.testing.assert_allclose(client.get(table)[0], -1 / 1.5)


def test_a_rank_that_never_arrives_is_named_and_nothing_is_stepped(client):
    first, third = new_table(client, world_size=3), client.attach("table", rank=2, world_size=3)
    add_ones(client, first)
    waiting = client.futures.step(third, "sgd", lr=3)
    with pytest.raises(DeadlineExceeded, match="rank 1 did not come to the Step of the parameter 'table'"):
        client.step(first, "sgd", lr=3, timeout=0.7)
    late = client.futures.step(client.attach("table", rank=1, world_size=3), "sgd", lr=3)
    assert not client.get(first).any()
    assert not late.done()  # rank 0 has given up, so it is missing now
    client.step(first, "sgd", lr=3)
    assert waiting.result() is late.result() is None
    assert client.get(first)[0].tolist() == [-1, -1]


def test_ranks_that_disagree_both_hear_of_it_and_can_decide_again(client):
    first, second = new_table(client, world_size=2), client.attach("table", rank=1, world_size=2)
    add_ones(client, first)
    for future in client.futures.step(first, "sgd"), client.futures.skip(second):
        with pytest.raises(Conflict, match="the ranks disagree"):
            future.result()
    for future in client.futures.skip(first), client.futures.skip(second):
        future.result()
    assert not client.get(first).any()


def test_two_jobs_on_one_name_cannot_mix_their_gradients(client):
    first, second = new_table(client), new_table(client, exists="attach")
    add_ones(client, first)
    for call in (lambda: add_ones(client, second, 1)), (lambda: client.step(second, "sgd", lr=1)):
        with pytest.raises(Conflict, match="another job is training"):
            call()
    client.step(first, "sgd", lr=1)
    with pytest.raises(Conflict, match="is in round 1, but the call is for round 0"):
        client.step(second, "sgd", lr=1)
    assert client.get(first)[:, 0].tolist() == [-1, 0, 0]


def test_a_job_can_take_over_from_one_that_ended_in_mid_step(client):
    first = new_table(client)
    add_ones(client, first)
    second = new_table(client, exists="take_over")
    add_ones(client, second, 1)
    client.step(second, "sgd", lr=1)
    with pytest.raises(Conflict, match="taken over"):
        add_ones(client, first)
    assert client.get(second)[:, 0].tolist() == [0, -1, 0]


def test_a_copy_of_a_handle_adds_to_the_gradient_too(client):
    table = new_table(client)
    for each in copy.deepcopy(table), table:  # as a forked child has
        add_ones(client, each)
    assert client.sync(table) == [8]


def test_calls_on_one_handle_keep_their_order_without_waiting(client):
    table, futures = new_table(client), []
    for _ in range(5):
        futures.append(client.futures.accumulate("embedding", np.ones((1, 2)), input=[0], weight=table))
        futures.append(client.futures.step((each for each in [table]), "sgd", lr=1))
    futures.append(client.futures.accumulate("embedding", np.ones((1, 2)), input=[0], weight=table))
    client.step(table, "sgd", lr=1)
    assert not any(future.exception() for future in futures)
    assert client.get(table)[0].tolist() == [-6, -6]


def test_ranks_and_options_may_be_numpys(client):
    new_table(client, world_size=np.int32(1))
    table = client.attach("table", rank=np.int64(0), world_size=np.uint8(1))
    add_ones(client, table)
    assert "must be integers" in refusal(client.attach, "table", rank=0.0)
    assert "betas must be a pair" in refusal(client.step, table, "adam", betas=0.9)
    assert "scale must be a number" in refusal(client.step, table, "adam", scale="half")
    assert "must be a mapping" in refusal(client.step, {table: "adam"})
    client.step(table, "Adam", lr=np.array([0.5]), betas=np.array([0.8, 0.9]), amsgrad=np.True_, scale=None)
    np.testing.assert_allclose(client.get(table)[0], -0.5)


def test_a_refused_call_leaves_the_round_as_it_was(client):
    table, frozen = new_table(client), client.put("frozen", np.zeros((3, 2)))
    add_ones(client, table)
    assert "input[0] is 3" in refusal(add_ones, client, table, 3)
    assert "put as trainable" in refusal(add_ones, client, frozen)
    assert "is frozen" in refusal(client.step, [table, frozen], "sgd")
    assert client.sync(table) == [2]
    with pytest.raises(Conflict, match="has been measured"):
        add_ones(client, table)
    client.step(table, "sgd", lr=1)
    assert client.get(table)[0].tolist() == [-1, -1]


def test_a_gradient_that_was_measured_can_be_scaled_and_added_to(client):
    table, other = new_table(client), new_table(client, "other")
    add_ones(client, table)
    assert client.sync([other, table]) == [0, 2]
    client.scale({table: 0.5})
    add_ones(client, table, 1)
    assert client.sync([other, table]) == [0, 2.5]
    client.step(table, "sgd", lr=1)
    assert client.get(table)[:, 0].tolist() == [-0.5, -1, 0]


def test_a_flag_is_not_taken_from_text(client):
    table = new_table(client)
    assert "restart must be True or False; got 'false'" in refusal(client.step, table, "sgd", restart="false")
    assert "maximize" in refusal(client.step, table, "sgd", maximize="false")
    assert "trainable must be" in refusal(client.put, "t", [1.0], trainable="False")
    assert "take_over must be" in refusal(client.load, "last", take_over="no")
    assert "requires_grad must be" in refusal(remote.Parameter, "t", [1.0], requires_grad="False", client=client)
    assert "restart must be" in refusal(remote.Optimizer, None, [], restart="false")
    assert not remote.Parameter("t", [1.0], requires_grad=0, client=client).handle.trainable


def test_calls_that_differ_only_in_their_tickets_share_a_plan(gated):
    with connect(gated.address, run="plans") as client:
        table = train(client, new_table(client))
        with gated.failing(plans=True):
            assert steps_in(client, train(client, table, 3)) == 4
            with pytest.raises(LossdError, match="RuntimeError"):
                client.forward("embedding", input=[0], weight=table)


def test_a_step_that_one_parameter_refuses_changes_none(client):
    table, head = new_table(client), client.put("head", np.ones((3, 2)), trainable=True)
    add_ones(client, table)
    client.accumulate("linear_cross_entropy", 1.0, input=[1.0, 2.0], linear_weight=head, target=0)
    assert "has a dense one" in refusal(client.step, [table, head], "sparse_adam")
    assert not client.get(table).any()


@pytest.fixture(scope="module")
def gated():
    with GatedServer() as server:
        yield server


def test_a_write_that_fails_half_way_voids_the_round(gated):
    with connect(gated.address, run="void") as client:
        table = client.put("table", np.zeros((200, 2)), trainable=True)
        client.accumulate("embedding", np.ones((100, 2)), input=range(100), weight=table)
        client.skip(table)  # which leaves it the memory, so that what fails is the addition
        with gated.failing(rows=0), pytest.raises(LossdError, match="RuntimeError"):
            client.accumulate("embedding", np.ones((100, 2)), input=range(100), weight=table)
        table.is_in_doubt = False  # as for another rank, which saw no failure
        with pytest.raises(Conflict, match=r"failed while adding .* Skip this step"):
            client.step(table, "sgd")
        client.skip(table)
        add_ones(client, table)
        assert client.sync(table) == [2]


def test_a_write_without_an_answer_cannot_be_stepped_on(gated):
    with connect(gated.address, run="doubt") as client:
        table = new_table(client)
        client.list_ops()
        with gated.busy(), pytest.raises(DeadlineExceeded):
            add_ones(client, table, timeout=0.3)
        with pytest.raises(Conflict, match="may have counted or not"):
            client.step(table, "sgd")
        client.skip(table)
        assert client.sync(table) == [0]


def test_a_take_over_whose_caller_leaves_is_finished(gated):
    with connect(gated.address, run="take over", timeout=2) as client:
        add_as_head(client, new_table(client))
        with gated.busy(), pytest.raises(DeadlineExceeded):
            new_table(client, exists="take_over", timeout=0.3)
        eventually(lambda: not client.futures.sync(client.attach("table")).exception(), seconds=5)


def test_a_take_over_that_has_begun_at_its_deadline_returns(gated):
    with connect(gated.address, run="late take over") as client:
        add_as_head(client, new_table(client))
        with gated.busy():
            put = client.futures.put("table", np.zeros((3, 2)), trainable=True, exists="take_over", timeout=0.5)
            with pytest.raises(TimeoutError):
                put.result(timeout=1)
        assert client.sync(put.result()) == [0]


def test_optimizer_state_that_does_not_fit_changes_nothing(gated):
    with connect(gated.address, run="full") as client:
        table = client.put("table", np.zeros((15 * 2**17, 2)), trainable=True)
        add_ones(client, table)
        with pytest.raises(
            TooLarge, match=r"state needs 60 MiB, but the server's limit is 64 MiB, of which parameters take 30"
        ):
            client.step(table, "adam")
        client.step(table, "sgd", lr=1)
        assert client.get(table).sum() == -2
        client.delete(table)


def test_callers_on_one_head_share_its_products(gated, rng):
    with connect(gated.address, run="shared") as client:
        head = client.put("head", rng.standard_normal((3000, 400), "float32"))
        with gated.busy():
            futures = [
                gated.queue(client.futures.linear_cross_entropy, np.ones((rows, 400), "float32"), head, [0] * rows)
                for rows in (30, 31, 32)
            ]
        assert all(np.isfinite(future.result().loss) for future in futures)
        assert gated.batches()[0] == [30, 31, 32]
