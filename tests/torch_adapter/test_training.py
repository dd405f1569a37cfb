"""The adapter among the rest of PyTorch: autograd's modes, mixed precision, checkpointing and compilation."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.parity import both, labelled
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossd.client.torch as remote
from lossd.client import connect

LOSSES = pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
LARGE_HALF = 1024, 8192  # the least that is sent as float16


def gradient(loss, leaf, **options):
    return torch.autograd.grad(loss, leaf, **options)[0]


@LOSSES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_costs_one_call_however_often_it_is_differentiated(client, calls, name, reduction, dtype):
    logits, target = labelled(dtype=dtype)
    loss = getattr(remote, name)(logits, target, reduction=reduction, client=client)
    (3 * loss).sum().backward(retain_graph=True)
    loss.sum().backward()
    assert calls() == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_no_gradient_is_computed_where_none_is_wanted(client, unix_server, calls, mode):
    logits, target = labelled()
    before = unix_server.metric("lossd_requests_total", rpc="Forward")
    with mode():
        loss = remote.cross_entropy(logits.requires_grad_(mode is not contextlib.nullcontext), target, client=client)
    assert not loss.requires_grad
    assert calls() == unix_server.metric("lossd_requests_total", rpc="Forward") - before == 1


@pytest.mark.parametrize("upstream", [1, 0.25])
def test_the_gradient_that_arrives_becomes_the_leafs_without_a_copy(client, upstream):
    logits, target = labelled(300, 1000)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x.detach(), lambda x: x):
        loss = remote.cross_entropy(logits, target, client=client)
    (upstream * loss).backward()
    assert logits.grad.data_ptr() in saved
    assert logits.data_ptr() not in saved


@pytest.mark.parametrize("shape", [(32, 10), (1024, 4096)], ids=str)
def test_in_process_the_logits_and_earlier_gradients_stay_as_they_are(shape):
    problems = [labelled(*shape) for _ in range(3)]
    originals = [logits.detach().clone() for logits, _ in problems]
    with connect("inprocess") as client:
        for logits, target in problems:
            remote.cross_entropy(logits, target, reduction="sum", client=client).backward()
    for (logits, target), original in zip(problems, originals, strict=True):
        assert torch.equal(logits, original)
        assert_close(logits.grad, gradient(F.cross_entropy(logits, target, reduction="sum"), logits))


@LOSSES
@pytest.mark.parametrize("upstreams", [(1, 1, 1), (2, 1, 3)], ids=str)
def test_a_retained_graph_gives_the_gradient_again_whatever_became_of_the_last(client, name, upstreams):
    (logits, target), (ours, theirs) = labelled(), both(name, client)
    loss, expected = ours(logits, target), gradient(theirs(logits, target), logits)
    for index, upstream in enumerate(upstreams):
        logits.grad = None
        (upstream * loss).backward(retain_graph=index < 2)
        assert_close(logits.grad, upstream * expected)
        logits.grad.zero_()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@LOSSES
def test_micro_batches_accumulate_to_the_whole_batch(client, name):
    (inputs, target), model = labelled(12), torch.nn.Linear(5, 5)
    ours, theirs = both(name, client)
    for part in slice(0, 3), slice(3, 12):
        loss = ours(model(inputs[part]), target[part], denominator=(target != -100).sum())
        loss /= 2
        loss.backward()
    assert_close(model.weight.grad, gradient(theirs(model(inputs), target) / 2, model.weight))


@LOSSES
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_an_ignored_row_gets_no_gradient_from_an_infinite_upstream(client, name, reduction):
    logits, target = labelled()
    (getattr(remote, name)(logits, target, reduction=reduction, client=client) * torch.inf).sum().backward()
    assert not logits.grad[0].any()
    assert logits.grad[1:].isinf().any(1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "log_softmax"])
def test_autocast(client, name, dtype):
    (inputs, target), (ours, theirs) = labelled(), both(name, client)
    second = 1 if name == "log_softmax" else target
    with torch.autocast("cpu", dtype):
        logits = torch.nn.Linear(5, 5)(inputs)
        output = ours(logits, second)
        assert output.dtype == theirs(logits, second).dtype
    expected = theirs(logits.float(), second).to(output.dtype)
    assert_close(output, expected)
    assert_close(*[gradient(each.flatten()[-1], logits) for each in (output, expected)])


@pytest.mark.parametrize("shape", [(512, 4096), LARGE_HALF], ids=str)
def test_loss_scaling_saves_the_gradients_that_float16_would_lose(client, shape):
    logits, target = labelled(*shape, torch.float16)
    wide = logits.detach().float().requires_grad_()
    unscaled = gradient(F.cross_entropy(wide, target), wide)
    assert (unscaled[1:].half() == 0).float().mean() > 0.1
    with torch.autocast("cpu", torch.float16):
        loss = remote.cross_entropy(logits, target, client=client)
    torch.amp.GradScaler("cpu", init_scale=50_000).scale(loss).backward()
    assert_close(logits.grad.float(), 50_000 * unscaled, rtol=5e-4, atol=3.1e-8)  # half a unit in the last place


def test_large_float16_logits_cost_a_second_call_only_when_the_upstream_gradient_changes(client, calls):
    logits, target = labelled(*LARGE_HALF, torch.float16)
    counts, gradients = [], []
    for upstream in 7, 1000, 1000:
        gradients.append(gradient(upstream * remote.cross_entropy(logits, target, client=client), logits))
        counts.append(calls())
    assert counts[1:] == [2, 1]
    assert torch.equal(*gradients[1:])


@pytest.mark.parametrize(("reduction", "dtype"), [("mean", torch.float64), ("none", torch.float32)], ids=str)
def test_a_steady_upstream_gradient_is_applied_by_the_server_and_any_other_here(client, calls, reduction, dtype):
    logits, target = labelled(256, 1024, dtype)
    unscaled = gradient(F.cross_entropy(logits, target, reduction=reduction).sum(), logits)
    were_scaled_here, saved, first = [], [], {}
    for upstream in 1 / 3, 1 / 3, 1 / 3, 1 / 4, 1 / 4, 1 / 4, 1 / 3, 0, 0, 1e-36, 1e-36, 5:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            loss = remote.cross_entropy(logits, target, reduction=reduction, client=client)
        arrived = max(saved, key=torch.numel).clone()
        found = gradient(upstream * loss.sum(), logits)
        assert_close(found, upstream * unscaled, rtol=100 * torch.finfo(dtype).eps, atol=1e-36)
        assert torch.equal(found, first.setdefault(upstream, found))
        were_scaled_here.append(not torch.equal(found, arrived))
        saved.clear()
    assert were_scaled_here[:7] == [True] * 5 + [False, True]
    assert calls() == 12


def test_each_client_guesses_the_upstream_gradient_for_itself(client, unix_server, calls):
    logits, target = labelled(*LARGE_HALF, torch.float16)
    counts = []
    with connect(unix_server.address) as other:
        for each, upstream in [(client, 128), (other, 256)] * 2:
            gradient(upstream * remote.cross_entropy(logits, target, client=each), logits)
            counts.append(calls())
    assert counts[1:] == [2, 1, 1]


def test_large_float16_losses_by_position_are_right_whether_or_not_the_guess_is(client, calls):
    logits, target = labelled(*LARGE_HALF, torch.float16)
    counts, even = [], torch.full(target.shape, 512.0, dtype=torch.float16)
    for upstream in even, even, even * (torch.arange(len(even)) % 2 == 0):
        found = gradient(
            remote.cross_entropy(logits, target, reduction="none", client=client), logits, grad_outputs=upstream
        )
        counts.append(calls())
        exact = client.cross_entropy(logits, target, reduction="none", grad_output=upstream).grad
        calls()
        assert torch.equal(found, torch.from_numpy(exact))
    assert counts[1:] == [1, 2]


def test_grad_scaler_skips_and_takes_the_same_steps_as_with_pytorch(client):
    (inputs, target), results = labelled(), []
    for function in both("cross_entropy", client):
        torch.manual_seed(1)
        model, scaler = torch.nn.Linear(5, 5), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = function(model(inputs.detach()), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append([model.weight, scaler.get_scale()])
    assert 2**12 < results[0][1] < 2**20
    assert_close(*results, atol=1e-4, rtol=0)


def small_model(client):
    """A function of a table by way of each kind of rule, and the same in PyTorch."""
    indices, target = torch.randint(7, (6,)), torch.randint(5, (6,))

    def with_ops(module, **options):
        def function(table):
            rows = module.embedding(indices, module.tanh(table), **options)
            scores = module.log_softmax(rows.sin(), 1, **options)
            return module.cross_entropy(rows * 2, target, **options) + module.nll_loss(scores, target, **options) / 3

        return function

    return torch.randn(7, 5, requires_grad=True), with_ops(remote, client=client), with_ops(F)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(client, reentrant):
    table, ours, theirs = small_model(client)
    loss = checkpoint(ours, table, use_reentrant=reentrant)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(table.grad, 2 * gradient(theirs(table), table))


# Dynamo itself reads `.grad` of the tensors that cross a graph break, and hides this warning unless it is an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_torch_compile_compiles_around_the_calls(client):
    table, ours, theirs = small_model(client)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    step = torch.compile(lambda table: ours(table).backward(), backend=backend)
    step(table)
    compiled = len(graphs)
    step(table)
    assert_close(table.grad, 2 * gradient(theirs(table), table))
    assert len(graphs) == compiled
    assert all(op in "".join(graphs) for op in ("tanh", "sin"))


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "log_softmax"])
def test_double_backward_is_refused_and_never_passes_for_zero(client, name):
    (logits, target), (ours, theirs) = labelled(), both(name, client)
    second = 1 if name == "log_softmax" else target
    first = gradient(ours(logits, second).sum(), logits, create_graph=True)
    assert_close(first, gradient(theirs(logits, second).sum(), logits))
    with pytest.raises(NotImplementedError, match=f"{name}: lossd computes first derivatives only"):
        gradient(first.square().sum() + logits.sum(), logits)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # by PyTorch's own first dual tensor
def test_forward_mode_is_refused_and_never_passes_for_zero(client):
    logits, target = labelled()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(logits.detach(), torch.ones_like(logits))
        with pytest.raises(NotImplementedError, match="forward mode"):
            remote.cross_entropy(dual, target, client=client)


def test_changing_what_the_backward_pass_needs_is_noticed(client):
    (logits, target), table = labelled(), torch.randn(3, 2, requires_grad=True)
    hidden, rows, bag = logits * 1, table * 1, torch.tensor([[0, 1]])
    for output, needed in [
        (lambda: remote.cross_entropy(logits, target, client=client), target),
        (lambda: remote.nll_loss(logits, target, client=client), target),
        (lambda: remote.call("relu", input=hidden, client=client), hidden),
        (lambda: remote.embedding(bag, table, client=client), bag),
        (lambda: remote.embedding_bag(bag, rows, mode="max", client=client), rows),
    ]:
        loss = output().sum()
        needed.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits_tables_and_results_may_change_as_in_pytorch(client, dtype):
    table, indices, results = torch.randn(7, 5).to(dtype).requires_grad_(), torch.arange(4), []
    for module, options in (remote, {"client": client}), (F, {}):
        copy = table * 1
        rows = module.embedding(indices, copy, **options).mul_(2)
        loss = module.cross_entropy(rows, indices, **options)
        copy.zero_()
        rows.zero_()
        results.append(gradient(loss, table))
    assert_close(*results, **({"atol": 0.01, "rtol": 0} if dtype == torch.bfloat16 else {}))


def test_a_sparse_gradient_suits_sparse_adam(client):
    start, tables = torch.randn(9, 3), []
    for function in both("embedding", client):
        tables.append(start.clone().requires_grad_())
        optimizer = torch.optim.SparseAdam([tables[-1]], lr=0.1)
        for rows in [4, 1, 4], [1, 7]:
            function(torch.tensor(rows), tables[-1], sparse=True).square().sum().backward()
        optimizer.step()
    assert_close(*tables)


def test_results_and_gradients_return_to_their_inputs_device(client, other_device):
    table, ours, theirs = small_model(client)
    moved = table.detach().to(other_device).requires_grad_()
    loss = ours(moved)
    loss.backward()
    assert loss.device == moved.grad.device == moved.device
    assert remote.one_hot(torch.arange(3).to(other_device), client=client).device == moved.device
    assert_close(moved.grad.cpu(), gradient(theirs(table), table))
