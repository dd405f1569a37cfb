"""Training on the server equals training with PyTorch alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.servers import free_address, running_python
from support.training import OPTIMIZERS, STEPS, Model, batch

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument

EXACT = {"rtol": 1e-9, "atol": 1e-10}  # of float64, after 50 steps


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fifty_steps_with_tying_accumulation_clipping_and_a_scheduler(client, device, optimizer):
    steps = range(8 if device in ("emulated", "shards") else STEPS)
    ours, theirs = Model(*OPTIMIZERS[optimizer], client), Model(*OPTIMIZERS[optimizer])
    norms = theirs.train(steps)
    assert max(norms) > 1
    torch.testing.assert_close(ours.train(steps), norms, **EXACT)
    torch.testing.assert_close(ours.values(), theirs.values(), **EXACT)


def test_float32_follows_too(client):
    ours, theirs = (Model(*OPTIMIZERS["adamw"], each, torch.float32) for each in (client, None))
    torch.testing.assert_close(ours.train(range(10)), theirs.train(range(10)), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours.values(), theirs.values())


RANK = """
import sys, torch, torch.distributed as distributed
import lossd.client.torch as remote
from support.training import OPTIMIZERS, STEPS, Model
from lossd.client import NotFound, connect

address, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.set_num_threads(1)
distributed.init_process_group("gloo", init_method=f"tcp://{store}", rank=rank, world_size=2)
for name, optimizer in OPTIMIZERS.items():
    with connect(address, run=f"ddp {name}", timeout=60) as client:
        ours = Model(*optimizer, client, wrap=torch.nn.parallel.DistributedDataParallel)
        theirs = Model(*optimizer)
        close = lambda *both: torch.testing.assert_close(*both, rtol=1e-9, atol=1e-10)
        close(ours.train(range(STEPS), [rank]), theirs.train(range(STEPS), [0, 1]))
        close(ours.values(), theirs.values())
        print(name)

with connect(address, run="ddp with an idle rank", timeout=60) as client:
    table, scaler = remote.Parameter("table", torch.ones(1, 1), client=client), torch.amp.GradScaler("cpu")
    body = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = remote.Optimizer(torch.optim.SGD(body.parameters(), lr=1), table)

    def backward(factor):
        looked_up = 0 if rank else factor * remote.embedding(torch.tensor(0), table)
        scaler.scale((body(torch.ones(1)) + looked_up).sum()).backward()

    backward(5)
    optimizer.zero_grad()
    for factor in 1e38, 3:
        with body.no_sync():
            backward(factor)
        backward(factor)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (table.get().item(), scaler.get_scale()) == (-2, 2**15)

with connect(address, run=f"ddp rank {rank}") as client:
    try:
        remote.Parameter("table", torch.ones(1), client=client)
        assert not rank
    except NotFound as error:
        assert "do all ranks connect to one address" in str(error)
print("end")
distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.mark.parametrize("servers", ["tcp_server", pytest.param("three_shards", marks=pytest.mark.long)])
def test_two_ddp_ranks_equal_one_process_with_both_batches(request, servers):
    """Some of rank 1's batches are empty, and in the end it touches no remote parameter at all."""
    arguments = RANK, request.getfixturevalue(servers).address, free_address()
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with running_python(*arguments, 0, env=env) as first, running_python(*arguments, 1, env=env) as second:
        for process in first, second:
            output, errors = process.communicate(timeout=150)
            assert output.splitlines() == [*OPTIMIZERS, "end"], errors


@pytest.mark.parametrize("where", ["remote", "local"])
def test_an_overflow_on_either_side_makes_both_skip(client, where):
    ours, theirs = (Model(*OPTIMIZERS["adamw"], each, torch.float32) for each in (client, None))
    for model in ours, theirs:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(4):
            loss = model.loss(*batch(step, 0))
            if step == 1:
                spoiled = (
                    model.body.bias if where == "local" else model.ops.embedding(torch.tensor([2]), model.big["table"])
                )
                loss = loss + 1e38 * spoiled.sum()
            scaler.scale(loss).backward()
            if model is ours:
                scaler.unscale_(ours.optimizers[0])
                ours.clip(1.0)
                scaler.step(ours.optimizers[0])
            else:  # its two optimizers must skip together
                for each in theirs.optimizers:
                    scaler.unscale_(each)
                theirs.clip(1.0)
                for each in theirs.optimizers * (step != 1):
                    scaler.step(each)
            scaler.update()
            for each in model.optimizers:
                each.zero_grad()
        assert scaler.get_scale() == 512
    assert ours.big["table"].handle.steps == 3
    torch.testing.assert_close(ours.values(), theirs.values())


@pytest.mark.parametrize("optimizer", ["sgd", "sgd with momentum", "adagrad", "adam"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_table_that_only_lookups_touch_steps_as_a_dense_one(client, optimizer, mode):
    kind, options = OPTIMIZERS[optimizer]
    local = torch.randn(40, 5, dtype=torch.float64, requires_grad=True)
    table = remote.Parameter("table", local, client=client)
    runs = (
        (remote, table, remote.Optimizer(None, [{"params": table, "algorithm": kind, **options}])),
        (F, local, kind([local], **options)),
    )
    for ops, weight, stepper in runs:
        for step in range(4):
            for part in range(2):
                ops.embedding_bag(batch(step, part)[0], weight, mode=mode, padding_idx=3).sin().sum().backward()
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close(table.get(), local.detach(), **EXACT)


def test_any_op_trains_a_resident_input_from_numpy(client, rng):
    images, filters = rng.standard_normal((2, 3, 5, 5)), rng.standard_normal((4, 3, 2, 2))
    handle, upstream = client.put("filters", filters, trainable=True), rng.standard_normal((2, 4, 4, 4))
    grad = client.backward("conv2d_nchw", upstream, input=images, weight=filters).weight
    for _ in range(2):
        client.accumulate("conv2d_nchw", upstream, input=images, weight=handle)
    assert client.sync(handle) == pytest.approx([4 * (grad**2).sum()])
    client.step(handle, "SGD", lr=0.1, scale=0.25, maximize=True)
    np.testing.assert_allclose(client.get(handle), filters + 0.05 * grad)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("held", ["local", "frozen"])
def test_a_head_that_is_sent_or_frozen_has_pytorchs_gradients(client, held, reduction):
    hidden, matrix, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4, 3), (7, 3), 7]
    )
    target, leaves = torch.tensor([[0, 6, -100, 2], [1, 1, 3, 4]]), [hidden, bias, *[matrix] * (held == "local")]
    head = matrix if held == "local" else remote.Parameter("head", matrix, requires_grad=False, client=client)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    ours = remote.linear_cross_entropy(hidden, head, target, linear_bias=bias, client=client, **options)
    theirs = F.cross_entropy(F.linear(hidden, matrix, bias).transpose(1, 2), target, **options)
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*[torch.autograd.grad(each, leaves, upstream) for each in (ours, theirs)])


@pytest.mark.one_server
def test_a_frozen_head_costs_one_call_and_a_trainable_one_two(client, device_server):
    hidden, target = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 3])
    for calls, trainable in (1, False), (2, True):
        head = remote.Parameter(f"head {calls}", torch.randn(7, 3), requires_grad=trainable, client=client)
        before = device_server.metric("lossd_requests_total", op="linear_cross_entropy")
        remote.linear_cross_entropy(hidden, head, target).backward()
        device_server.wait_until_idle()
        assert device_server.metric("lossd_requests_total", op="linear_cross_entropy") == before + calls


def test_autograd_grad_and_zero_grad_leave_no_remote_gradient(client):
    model = Model(*OPTIMIZERS["adamw"], client)
    (optimizer,), before = model.optimizers, model.values()["table"]
    model.loss(*batch(0, 0)).backward()
    optimizer.zero_grad()
    torch.autograd.grad(model.loss(*batch(0, 0)), model.body.weight)
    optimizer.step()
    assert torch.equal(model.values()["table"], before)


def test_a_step_between_forward_and_backward_is_refused(client):
    model = Model(*OPTIMIZERS["sgd"], client)
    stale = remote.embedding(torch.tensor([0]), model.big["table"]).sum()
    model.train([0])
    with pytest.raises(Conflict, match="stepped between forward and backward"):
        stale.backward()


def test_remote_parameters_follow_a_scheduler_of_the_local_optimizer(client):
    local = torch.zeros(1, requires_grad=True)
    table, inner = remote.Parameter("table", torch.zeros(1, 1), client=client), torch.optim.SGD([local], lr=1.0)
    scheduler, optimizer = (
        torch.optim.lr_scheduler.LambdaLR(inner, lambda step: 0.5 ** (step + 1)),
        remote.Optimizer(inner, table),
    )
    for _ in range(3):
        (remote.embedding(torch.tensor([0]), table).sum() + local.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert table.get().item() == local.item() == -0.875


def test_a_new_optimizer_must_say_that_it_restarts(client):
    model = Model(*OPTIMIZERS["adamw"], client)
    model.train([0])
    table = model.big["table"]
    remote.embedding(torch.tensor([0]), table).sum().backward()
    with pytest.raises(Conflict, match="at step 1 on the server, but this optimizer is at step 0"):
        remote.Optimizer(None, [{"params": table, "algorithm": "sgd"}]).step()
    with_state = client.attach(table.handle.name).nbytes
    remote.Optimizer(None, [{"params": table, "algorithm": "sgd"}], restart=True).step()
    assert (table.handle.steps, table.handle.state_names) == (1, ())
    assert table.handle.nbytes == with_state - 2 * table.get().nbytes


def test_other_optimizers_are_refused(client):
    table = remote.Parameter("table", torch.zeros(1, 1), client=client)
    with pytest.raises(InvalidArgument, match="cannot use RMSprop"):
        remote.Optimizer(torch.optim.RMSprop([torch.zeros(1)]), [table])
    with pytest.raises(InvalidArgument, match="must be one of sgd, adam"):
        client.step(table.handle, "lion")
    with pytest.raises(InvalidArgument, match=r"(?s)unknown attribute 'momentum'.*lr is -1"):
        client.step(table.handle, "adam", lr=-1, momentum=0.9)
