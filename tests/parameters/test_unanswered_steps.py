"""A step that raised has not happened, or the next call finds out that it has. None happens twice."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest
import torch
from support.servers import eventually
from support.tables import add_ones, new_table, slow_get, steps_in, train
from support.wire import open_channel

import lossd.client.torch as remote
from lossd.client import Conflict, DeadlineExceeded, connect
from lossd.protos import parameters_pb2 as messages
from lossd.protos.parameters_pb2_grpc import ParameterServiceStub


@pytest.fixture
def device_server(tcp_server):
    return tcp_server


@pytest.fixture
def lossy(proxy, run):
    with connect(proxy.address, run=run, timeout=2) as client:
        yield client


@contextlib.contextmanager
def unanswered(proxy, client):
    """The step in the block is taken, and raises."""
    with proxy.losing_replies(), pytest.raises(DeadlineExceeded):
        yield
    assert client.attach("table").steps == 1


def test_a_step_that_waits_for_a_reader_past_its_deadline_never_happens(client):
    add_ones(client, table := new_table(client, rows=2**20))
    with slow_get(client, "table"):
        with pytest.raises(DeadlineExceeded, match=r"for other calls on its parameters.* Nothing was changed"):
            client.step(table, "sgd", lr=1, restart=True, timeout=2)
        add_ones(client, table)  # which would wait behind the step
    assert (client.settle(table), steps_in(client, table)) == (False, 0)
    client.step(table, "sgd", lr=1)
    assert (steps_in(client, table), table.steps) == (2, 1)


NEXT_CALLS = {
    "step": lambda client, table: client.step(table, "sgd", lr=1),
    "skip": lambda client, table: client.skip(table),
    "get": lambda client, table: client.get(table),
    "save": lambda client, table: client.save("last"),
    "sync": lambda client, table: client.sync(table) and client.skip(table),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_the_next_call_finds_out_that_a_step_was_taken(client, proxy, lossy, call):
    add_ones(lossy, table := new_table(lossy))
    with unanswered(proxy, client):
        lossy.step(table, "sgd", lr=1, timeout=0.5)
    assert table.steps == 0
    NEXT_CALLS[call](lossy, table)
    assert table.steps == 1
    assert steps_in(client, train(lossy, table)) == table.steps == 2


def test_a_rank_that_lost_its_answer_catches_up_with_one_that_is_a_round_ahead(client, proxy, lossy):
    behind, ahead = new_table(lossy, world_size=2), client.attach("table", rank=1, world_size=2)
    steps = []
    for _ in range(2):
        client.futures.accumulate("embedding", [[2.0, 2.0]], input=[0], weight=ahead)
        steps.append(client.futures.step(ahead, "sgd", lr=1))
    with unanswered(proxy, client):
        lossy.step(behind, "sgd", lr=1, timeout=1)
    lossy.step(behind, "sgd", lr=1)
    assert (behind.steps, steps[1].done()) == (1, False)
    lossy.step(behind, "sgd", lr=1)
    steps[1].result()
    assert steps_in(client, ahead) == 2


def test_a_step_that_was_withdrawn_is_refused_whenever_it_arrives(client, device_server):
    first, second = new_table(client, world_size=2), client.attach("table", rank=1, world_size=2)
    tickets = [first.ticket(0)]
    with open_channel(device_server.address) as channel:
        stub, step = ParameterServiceStub(channel), messages.StepRequest(tickets=tickets)
        waiting = stub.Step.future(step)
        eventually(
            lambda: isinstance(
                client.futures.sync(client.attach("table", world_size=2), timeout=0.1).exception(), Conflict
            )
        )
        assert not stub.Settle(messages.SettleRequest(tickets=tickets)).parameters
        for call in waiting, stub.Step.future(step):
            assert "withdrawn" in call.exception().details()
    with pytest.raises(DeadlineExceeded, match="rank 0 did not come"):
        client.skip(second, timeout=1)


@pytest.mark.parametrize("call", ["step", "zero_grad", "state_dict", "changed gradients"])
def test_an_optimizer_takes_the_local_half_once_it_finds_out(client, proxy, run, call):
    with connect(proxy.address, run=run, timeout=1) as lossy:
        table, local, optimizer = one_number_each(lossy)
        (remote.embedding(torch.tensor(0), table) + local).backward()
        with unanswered(proxy, client):
            optimizer.step()
        assert local.item() == 0
        if call == "changed gradients":
            local.grad.zero_()
            with pytest.raises(Conflict, match="the local parameters cannot follow"):
                optimizer.state_dict()
        else:
            getattr(optimizer, call)()
            assert local.item() == table.get().item() == -1
            assert optimizer.state_dict()["steps"] == {"table": 1}


@pytest.mark.parametrize("call", ["step", "zero_grad", "state_dict"])
def test_a_stock_optimizer_does_too(client, proxy, run, call):
    with connect(proxy.address, run=run, timeout=1) as lossy:
        table, local = remote.Parameter("table", torch.zeros(1, 1), client=lossy), torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([local, table], lr=1)
        (remote.embedding(torch.tensor(0), table) + local).backward()
        with unanswered(proxy, client):
            optimizer.step()
        assert local.item() == 0
        getattr(optimizer, call)()
        assert local.item() == client.get("table").item() == -1
        assert (local.grad is None) == (call == "zero_grad")


def one_number_each(client):
    """A remote and a local parameter, which each step lowers by 1."""
    table, local = remote.Parameter("table", torch.zeros(1, 1), client=client), torch.zeros(1, requires_grad=True)
    return table, local, remote.Optimizer(torch.optim.SGD([local], lr=1), table)


def test_a_forward_pass_never_mixes_a_stepped_table_with_unstepped_local_parameters(client, proxy, run):
    with connect(proxy.address, run=run, timeout=1) as lossy:
        table, local, optimizer = one_number_each(lossy)
        (remote.embedding(torch.tensor(0), table) + local).backward()
        with unanswered(proxy, client):
            optimizer.step()
        with pytest.raises(Conflict, match="Run this forward pass again"):
            local * 1 + remote.embedding(torch.tensor(0), table)
        assert (local * 1 + remote.embedding(torch.tensor(0), table)).item() == -2


def test_the_local_state_can_be_saved_while_the_server_is_silent(client, proxy, run):
    with connect(proxy.address, run=run, timeout=0.5) as lossy:
        table, local, optimizer = one_number_each(lossy)
        (remote.embedding(torch.tensor(0), table) + local).backward()
        with unanswered(proxy, client):
            with pytest.raises(DeadlineExceeded):
                optimizer.step()
            assert (optimizer.state_dict()["steps"], local.item()) == ({"table": 0}, 0)
            lossy.list_parameters()
        assert (optimizer.state_dict()["steps"], local.item()) == ({"table": 1}, -1)


@contextlib.contextmanager
def alarms(handler, *seconds):
    """Each goes off twice, which cuts a write's grace short."""
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timers = [
        threading.Timer(each + delay, os.kill, [os.getpid(), signal.SIGUSR1]) for each in seconds for delay in (0, 0.05)
    ]
    try:
        for timer in timers:
            timer.start()
        yield
    finally:
        for timer in timers:
            timer.join()
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_sees_both_halves_of_a_step_or_neither_and_the_step_is_taken_once(client):
    table, local = remote.Parameter("table", torch.zeros(2**20, 2), client=client), torch.zeros(1, requires_grad=True)
    optimizer, seen = remote.Optimizer(torch.optim.SGD([local], lr=1, momentum=0.5), table), []
    (remote.embedding(torch.tensor(0), table).sum() + local).backward()
    with contextlib.ExitStack() as reading:
        reading.enter_context(slow_get(client, "table"))  # for which the step waits

        def handler():
            if len(seen) == 2:
                reading.close()
            seen.append((local.item(), client.get("table")[0, 0], optimizer.state_dict()["steps"]["table"]))

        with alarms(handler, 0.3, 1.3):
            optimizer.step()
    assert seen == [(0, 0, 0)] * 4
    assert (local.item(), client.get("table")[0, 0], table.handle.steps) == (-1, -1, 1)


def test_a_step_is_reported_if_a_handler_raises_as_it_returns(client):
    add_ones(client, table := new_table(client, rows=2**20))

    def handler():
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    with contextlib.ExitStack() as reading:
        reading.callback(signal.signal, signal.SIGUSR1, before)
        (get := reading.enter_context(contextlib.ExitStack())).enter_context(slow_get(client, "table"))
        threading.Timer(0.2, lambda: (os.kill(os.getpid(), signal.SIGUSR1), get.close())).start()
        with pytest.raises(KeyboardInterrupt):
            client.step(table, "sgd", lr=1, restart=True)
    assert (client.settle(table), steps_in(client, table)) == (True, 1)


@pytest.mark.parametrize("call", ["put", "load"])
def test_a_replacement_that_timed_out_either_returns_or_never_happens(client, call):
    train(client, new_table(client, rows=2**16))
    client.save("one step")
    outcomes = set()
    for timeout in np.geomspace(1e-6, 0.5, 40):
        train(client, client.load("one step")["table"])
        try:
            if call == "put":
                client.put("table", np.zeros((2**16, 2)), trainable=True, exists="replace", timeout=timeout)
            else:
                client.load("one step", timeout=timeout)
            expected = 0 if call == "put" else 1
        except DeadlineExceeded:
            expected = 2
        client.save("which the job may still do")
        assert client.attach("table").steps == expected
        outcomes.add(expected)
    assert len(outcomes) == 2


def test_a_handler_that_settles_a_step_while_the_optimizer_does_leaves_it_taken_once(client, proxy, run):
    with connect(proxy.address, run=run, timeout=2) as lossy:
        table, local, optimizer = one_number_each(lossy)
        (remote.embedding(torch.tensor(0), table) + local).backward()
        with unanswered(proxy, client):
            optimizer.step()
        with contextlib.ExitStack() as outage:
            outage.enter_context(proxy.losing_replies())
            with alarms(lambda: (outage.close(), optimizer.state_dict()), 0.3):
                optimizer.step()
        assert local.item() == table.get().item() == -1
