"""Two ranks meet a fault at each phase of a step and of a save, and resume to the bits of the unbroken run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
from support.faults import Faults, after, lose_reply

from lossd.client import LossdError, Normal, connect

OF_A_STEP = "Forward", "Backward", "Sync", "Scale", "Step", "Commit"
OF_A_SAVE = "ListCheckpoints", "Begin", "Prepare", "Finish"
RULES = {"items": {"algorithm": "adam"}, "flags": {"algorithm": "rowwise_adagrad"}}
SHAPES = {"items": (20, 4), "flags": (2, 4)}  # of which the second leaves a shard without a row


def take_step(client, tables, rank):
    """`items` is also the head."""
    items, flags = tables["items"], tables["flags"]
    rng = np.random.default_rng([items.steps, rank])
    bags = {"inputs": [rng.integers(20, size=(5, 3)), rng.integers(2, size=(5, 1))], "tables": [items, flags]}
    hidden = client.embedding_bags(**bags).reshape(5, 2, 4).sum(axis=1)
    head = {"input": hidden, "linear_weight": items, "target": rng.integers(20, size=5)}
    grad = client.backward("linear_cross_entropy", 1.0, gradients=["input"], **head).input
    client.accumulate("linear_cross_entropy", 1.0, **head)
    client.accumulate("embedding_bags", np.tile(grad, 2), defer=True, **bags)
    norm = sum(client.sync([items, flags])) ** 0.5
    client.scale(dict.fromkeys([items, flags], 1 / norm))
    client.step({tables[name]: rule for name, rule in RULES.items()}, lr=0.1)


def work(client, rank, until):
    """Rank 0 saves after every step."""
    tables = {name: client.attach(name, rank=rank, world_size=2) for name in SHAPES}
    while tables["items"].steps < until:
        take_step(client, tables, rank)
        if rank == 0:
            client.save("last")


def run_job(clients, until):
    """As under torchrun, the failure of one rank ends the other."""
    with ThreadPoolExecutor(2) as pool:
        for rank in as_completed([pool.submit(work, each, rank, until) for rank, each in enumerate(clients)]):
            if error := rank.exception():
                for client in clients:
                    client.close()
                raise error


def begin(clients):
    for name, shape in SHAPES.items():
        clients[0].put(name, Normal(shape), trainable=True)
    run_job(clients, until=1)


def finish(clients):
    run_job(clients, until=3)
    final = {name: [clients[0].get(name), *clients[0].get_optimizer_state(name)] for name in SHAPES}
    for name in SHAPES:
        clients[0].delete(name)
    return final


@contextlib.contextmanager
def two_ranks(shards, run):
    with connect(shards.address, run=run, timeout=60) as first, connect(shards.address, run=run, timeout=60) as second:
        yield first, second


@pytest.fixture(scope="module")
def unbroken(mortal):
    with two_ranks(mortal, "unbroken") as clients:
        begin(clients)
        return finish(clients)


def cases():
    for phase in *OF_A_STEP, *OF_A_SAVE:
        yield phase, "lost reply"
        yield phase, "killed rank"
        yield pytest.param(phase, "killed shard", marks=[pytest.mark.long] * (phase != "Finish"))


@pytest.mark.parametrize(("phase", "kind"), list(cases()))
def test_the_resumed_run_equals_the_unbroken_one(mortal, run, unbroken, phase, kind):
    with Faults(mortal.addresses, run) as faults, connect(mortal.address, run=run, patience=0.5) as second:
        begin(clients := [faults.client, second])
        fault = {"lost reply": lose_reply, "killed rank": faults.die, "killed shard": after(lambda: mortal.kill(1))}
        goes_on = (phase, kind) == ("Begin", "lost reply")  # since a save takes its snapshots again
        with faults.at(phase, 1, fault[kind]), contextlib.nullcontext() if goes_on else pytest.raises(LossdError):
            run_job(clients, until=2)
    if kind == "killed shard":
        mortal.restart(1)
    with two_ranks(mortal, run) as clients:
        loaded = clients[0].load("last", take_over=True)
        steps = {each.steps for each in loaded.values()}  # a checkpoint exists once all of its parts are whole
        assert steps == {2 if goes_on or phase == "Finish" or (phase, kind) == ("Prepare", "lost reply") else 1}
        np.testing.assert_equal(finish(clients), unbroken)
