"""A fault at each phase of a step. Whatever happens, no client goes on from a step that only some shards have taken."""

import queue

import numpy as np
import pytest
from support.faults import Faults, after, lose_reply, lose_request, repeat
from support.proxy import Proxy
from support.servers import eventually

from lossd.client import Conflict, DeadlineExceeded, LossdError, NotFound, TooLarge, Unavailable, connect
from lossd.client._transports.sharded import identities

ROWS = [0, 1, 2]  # one on each shard
SGD = {"algorithm": "sgd", "lr": 1}
PHASES = "Forward", "Backward", "Sync", "Scale", "Step", "Commit"


def new_table(client, **options):
    return client.put("table", np.zeros((3, 1)), trainable=True, **options)


def add_ones(client, table, **options):
    return client.accumulate("embedding", np.ones((3, 1)), input=ROWS, weight=table, **options)


def train(client, table):
    """One step, with every kind of call."""
    client.forward("embedding", input=ROWS, weight=table)
    add_ones(client, table)
    client.sync(table)
    client.scale({table: 2})
    client.step(table, "sgd", lr=0.5)


def steps_in(client, table="table"):
    (value,) = np.unique(client.get(table))
    return -value


@pytest.fixture
def faults(three_shards, client, run):
    with Faults(three_shards.addresses, run) as faults:
        yield faults


@pytest.mark.parametrize("phase", PHASES)
def test_a_call_that_is_sent_again_has_one_effect(faults, phase):
    table = new_table(faults.client)
    with faults.at(phase, 1, repeat):
        train(faults.client, table)
    train(faults.client, table)
    assert steps_in(faults.client) == table.steps == 2


@pytest.mark.parametrize("phase", PHASES[1:4])
@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_a_gradient_that_is_in_doubt_on_one_shard_is_not_stepped(faults, phase, fault):
    client, table = faults.client, new_table(faults.client)
    with faults.at(phase, 1, fault), pytest.raises(DeadlineExceeded, match="shard 1"):
        train(client, table)
    if phase != "Sync":
        with pytest.raises(Conflict, match="Skip this step"):
            client.step(table, **SGD)
    client.skip(table)
    train(client, table)
    assert steps_in(client) == 1


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("next_call", ["step", "settle"])
@pytest.mark.parametrize("phase", PHASES[4:])
@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_a_step_without_an_answer_is_taken_on_all_shards_or_none(faults, phase, fault, next_call, defer):
    client, table = faults.client, new_table(faults.client)
    add_ones(client, table, defer=defer)
    with faults.at(phase, 1, fault), pytest.raises(DeadlineExceeded, match="shard 1"):
        client.step(table, **SGD)
    assert client.forward("embedding", input=ROWS, weight=table).output.tolist() == [[-(phase == "Commit")]] * 3
    if next_call == "settle":
        assert client.settle(table) == steps_in(client) == ((phase, fault) != ("Step", lose_request))
    if not table.steps:
        client.step(table, **SGD)
    train(client, table)
    assert steps_in(client) == table.steps == 2


def test_a_step_that_one_shard_failed_to_commit_is_finished_and_not_skipped_there(faults):
    client, table = faults.client, new_table(faults.client)
    out_of_memory = TooLarge("the device is out of memory.")
    with faults.at("Commit", 1, lambda send, deliver: deliver(out_of_memory)), pytest.raises(TooLarge, match="shard 1"):
        train(client, table)
    client.skip(table)
    train(client, table)
    assert steps_in(client) == table.steps == 2


def test_a_client_whose_commit_failed_goes_on_from_a_load(faults):
    client, table = faults.client, new_table(faults.client)
    client.save("start")
    with faults.at("Commit", 1, lose_request), pytest.raises(DeadlineExceeded):
        train(client, table)
    train(client, client.load("start")["table"])
    assert steps_in(client) == 1


@pytest.mark.parametrize("phase", PHASES[4:])
@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_a_rank_goes_on_with_one_that_lost_an_answer_and_calls_again(faults, client, phase, fault):
    lossy, other = new_table(faults.client, world_size=2), client.attach("table", rank=1, world_size=2)
    for _ in range(2):
        add_ones(client.futures, other)
        last = client.futures.step(other, **SGD)
    add_ones(faults.client, lossy)
    with faults.at(phase, 1, fault), pytest.raises(DeadlineExceeded):
        faults.client.step(lossy, **SGD)
    faults.client.step(lossy, **SGD)
    add_ones(faults.client, lossy)
    faults.client.step(lossy, **SGD)
    last.result()
    assert steps_in(client) == lossy.steps == other.steps == 2


@pytest.mark.parametrize("phase", PHASES)
def test_a_job_goes_on_from_one_step_after_its_only_rank_is_killed(faults, client, three_shards, phase):
    train(faults.client, table := new_table(faults.client))
    with faults.at(phase, 1, faults.die), pytest.raises(LossdError):
        train(faults.client, table)
    if phase == "Commit":
        with connect(three_shards.addresses[0], run=client.run) as first:
            eventually(lambda: first.attach("table").steps == 2)
    train(client, successor := new_table(client, exists="take_over"))
    assert steps_in(client) == successor.steps == 2 + (phase == "Commit")


@pytest.mark.parametrize("phase", PHASES[4:])
def test_a_rank_finishes_a_step_that_a_killed_one_had_prepared_everywhere(faults, client, phase):
    doomed, other = new_table(faults.client, world_size=2), client.attach("table", rank=1, world_size=2)
    add_ones(client, other)
    step = client.futures.step(other, "sgd", lr=2, timeout=1 if phase == "Step" else None)
    with faults.at(phase, 1, faults.die), pytest.raises(LossdError):
        faults.client.step(doomed, "sgd", lr=2)
    if phase == "Step":
        with pytest.raises(DeadlineExceeded, match="rank 0 did not come"):
            step.result()
    else:
        step.result()
    assert steps_in(client) == (phase == "Commit")


@pytest.mark.parametrize("moment", ["AwaitHeld", "Commit"])
def test_a_take_over_does_not_split_a_step_that_the_old_job_is_committing(faults, three_shards, run, moment):
    def withhold(send, deliver):
        commits.append(send)
        lose_request(send, deliver)

    def commit_on_the_first_shard():
        commits[0](answers.put)
        outcomes.append(answers.get())

    commits, outcomes, answers = [], [], queue.SimpleQueue()
    with Faults(three_shards.addresses, run) as old:
        table = new_table(old.client)
        for shard in range(3):
            old.plant("Commit", shard, withhold)
        with pytest.raises(DeadlineExceeded):
            train(old.client, table)
        with faults.at(moment, 0, after(commit_on_the_first_shard)):
            table = new_table(faults.client, exists="take_over")
    train(faults.client, table)
    assert steps_in(faults.client) == table.steps == 1 + (not isinstance(outcomes[0], Conflict))


def test_a_connection_that_breaks_during_a_put_or_a_step_costs_nothing(three_shards, client, run):
    first, second, third = three_shards.addresses
    with Proxy(second) as proxy, connect(shards=[first, proxy.address, third], run=run) as lossy:

        def losing_a_reply(rpc, call):
            def answered():
                return three_shards.servers[1].metric("lossd_requests_total", rpc=rpc, code="OK")

            before = answered()
            lossy.list_parameters()
            with proxy.losing_replies():
                future = call()
                eventually(lambda: answered() > before)
            return future.result()

        add_ones(lossy, table := losing_a_reply("AwaitHeld", lambda: new_table(lossy.futures)), defer=True)
        losing_a_reply("Step", lambda: lossy.futures.step(table, **SGD))
    assert steps_in(client) == 1


def test_a_write_that_only_some_shards_have_made_is_refused_until_it_is_made_again(faults, client, monkeypatch):
    def fail(send, deliver):
        raise Unavailable("the connection broke.")

    table, ones = new_table(faults.client), np.ones((3, 1))
    with faults.at("Commit", 0, fail), pytest.raises(Unavailable):
        faults.client.write(table, ROWS, ones)
    monkeypatch.setattr(identities, "_PATIENCE_SECONDS", 0)
    for call in (
        lambda: client.attach("table"),
        lambda: faults.client.write(table, [1], [[5]]),
        lambda: faults.client.resize(table, 4),
        lambda: add_ones(faults.client, table, defer=True) or faults.client.step(table, **SGD),
    ):
        with pytest.raises(Conflict, match=r"shard 1 .* and shard 0 .* have had different writes"):
            call()
    faults.client.skip(table)
    faults.client.write(table, ROWS, ones)
    assert client.get("table").tolist() == ones.tolist()


def test_a_change_that_one_shard_is_slow_to_make_outlasts_its_deadline_and_is_waited_for(faults, client):
    def lose_seven(send, deliver):
        attaching.append(client.futures.attach("table"))
        if len(attaching) < 7:  # which are a quarter of a second apart
            faults.plant("Commit", 0, lose_seven)

    table, attaching = new_table(faults.client), []
    with faults.at("Commit", 0, lose_seven):
        faults.client.resize(table, 5, timeout=1)
    assert {each.result().shape for each in attaching} == {table.shape} == {(5, 1)}


@pytest.mark.parametrize(
    "phase", [pytest.param(each, marks=[pytest.mark.long] * (each != "Commit")) for each in PHASES]
)
def test_a_shard_that_is_killed_ends_the_job_by_name(mortal, run, phase):
    with Faults(mortal.addresses, run) as faults:
        client = faults.client
        train(client, table := new_table(client))
        with faults.at(phase, 1, after(lambda: mortal.kill(1))), pytest.raises(Unavailable, match=r"shard 1 \(127"):
            train(client, table)
        mortal.restart(1)
        eventually(lambda: client.futures.is_serving().exception() is None)
        with pytest.raises((NotFound, Conflict), match=r"shard 1|Skip this step"):
            train(client, table)
    with connect(mortal.address, run=run) as client:
        with pytest.raises(Conflict, match=r"shard 1 \(127.* lacks the parameter 'table'"):
            new_table(client, exists="take_over" if phase == "Step" else "attach")
        train(client, new_table(client, exists="replace"))
        assert steps_in(client) == 1
        client.delete("table")


def test_a_shard_that_restarts_with_its_state_goes_on_and_an_older_one_is_refused(mortal, run):
    with connect(mortal.address, run=run) as client:
        train(client, before := new_table(client))
        client.assign(edited := client.put("edited", np.zeros(3)), np.ones(3))
        mortal.stop(2)
        mortal.restart(2)
        with pytest.raises(Conflict, match=r"shard 2.* the server has restarted"):
            client.rejoin(before)
        train(client, table := client.attach("table"))
        assert steps_in(client) == 2
        assert client.get("edited").tolist() == [1, 1, 1]
        client.write(edited, [2], [5])
        mortal.kill(2)
        mortal.restart(2)
        with pytest.raises(Conflict, match=r"shard 2.* has seen a later state"):
            client.forward("embedding", input=ROWS, weight=table)
    with connect(mortal.address, run=run) as client:
        with pytest.raises(Conflict, match=r"shard 2 \(127.* after 1 steps, but shard 0 .* after 2"):
            client.attach("table")
        with pytest.raises(Conflict, match=r"shard 2 \(127.* different writes of the parameter 'edited'"):
            client.attach("edited")
        for name in "table", "edited":
            client.delete(name)
