"""A resident parameter's `grad`, under PyTorch's clipping, scaling and zeroing."""

import math

import pytest
import torch
from support.models import assert_alike, ids, new_model, train
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from lossd.client import Conflict, InvalidArgument


def grads(model):
    return [each.grad for each in model.parameters()]


def clamp_then_scale(model):
    for grad in grads(model):
        grad.data.clamp_(-0.02, 0.05).mul_(-3).clamp_(max=0.04)


def divide(model):
    for each in model.parameters():
        each.grad /= torch.tensor(4.0)


TREATMENTS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    "norm, foreach": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True),
    "inf-norm": lambda model: nn.utils.clip_grad_norm_(model.items.parameters(), 0.01, "inf"),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.03),
    "value, foreach": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.03, foreach=True),
    "clamp, then scale": clamp_then_scale,
    "divide": divide,
    "measure a converted one": lambda model: model.items.weight.grad.float().norm() > 0.1,
    "multiply by 0": lambda model: [grad.clamp_(-1, 1).mul_(0).norm() for grad in grads(model)],
    "zero one": lambda model: model.users.weight.grad.zero_().norm(),
    "drop one": lambda model: model.users.zero_grad(),
    "set zeros": lambda model: setattr(model.users.weight, "grad", torch.zeros(13, 4, dtype=torch.float64)),
}


@pytest.mark.parametrize("treatment", TREATMENTS)
@pytest.mark.parametrize("then", ["step", "measure", "add"])
def test_clipping_and_scaling(client, treatment, then):
    def script(model):
        optimizer, seen = SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1), []
        for step in range(3):
            optimizer.zero_grad()
            model(ids(step)).backward()
            seen.append(TREATMENTS[treatment](model))
            if then == "add":
                model(ids(step + 5)).backward()
            if then != "step":
                seen += [
                    (grad.norm(), grad.detach().norm(math.inf), torch.linalg.norm(grad))
                    for grad in grads(model)
                    if grad is not None
                ]
            optimizer.step()
        return seen

    assert_alike(script, client)


@pytest.mark.parametrize("spoiler", [1, math.inf, math.nan])
def test_finiteness(client, spoiler):
    def tests(model):
        (model.users(torch.tensor([1, 2])) * torch.tensor([[1], [spoiler]])).sum().backward()
        grad = model.users.weight.grad
        return [bool(each) for each in (grad.isfinite().all(), torch.isnan(grad).any() or torch.any(grad.isinf()))]

    assert tests(new_model(client)) == tests(new_model()) == [spoiler == 1, spoiler != 1]


REFUSED = {
    "1-norm": lambda p: nn.utils.clip_grad_norm_([p], 1, 1),
    "by rows": lambda p: p.grad.norm(dim=1),
    "spectral": lambda p: torch.linalg.norm(p.grad, 2),
    "a mask": lambda p: p.grad.mul_(torch.ones(13, 1)),
    "noise": lambda p: p.grad.add_(torch.randn(13, 4)),
    "a range without 0": lambda p: p.grad.clamp_(min=1),
    "values": lambda p: p.grad.abs().mean(),
    "an update by hand": lambda p: torch.zeros(13, 4).sub_(0.1 * p.grad),
}


@pytest.mark.parametrize("use", REFUSED)
def test_the_rest_is_refused(client, use):
    model = new_model(client)
    model(ids(0)).backward()
    with pytest.raises(InvalidArgument, match=r"cannot use the gradient of the parameter 'items\.weight'.* It can be"):
        REFUSED[use](model.items.weight)
    with pytest.raises(InvalidArgument, match="setting grad to anything but None or zeros"):
        model.items.weight.grad = torch.ones(13, 4)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by", ["model", "optimizer", "fused optimizer"])
def test_zero_grad_drops_a_batch_of_nans_and_decides_whether_an_unused_table_decays(client, by, set_to_none):
    def script(model):
        optimizer = AdamW(model.parameters(), lr=0.1, weight_decay=0.5, fused=by.startswith("fused"))
        for step in range(5):
            (model(ids(step), with_users=step < 3) * (math.nan if step == 1 else 1)).backward()
            if step != 1:
                optimizer.step()
            (model if by == "model" else optimizer).zero_grad(set_to_none)
            assert (model.users.weight.grad is None) == set_to_none

    assert_alike(script, client)


def test_what_needs_the_gradient_after_its_step_says_to_call_zero_grad(client):
    model = new_model(client)
    optimizer = SGD(model.parameters(), lr=0.1)
    model(ids(0)).backward()
    norm = model.users.weight.grad.norm()
    optimizer.step()
    assert model.users.weight.grad.norm() == norm
    for use in lambda: model.users.weight.grad.norm(math.inf), optimizer.step:
        with pytest.raises(Conflict, match=r"frees it at a step.* call zero_grad\(\)"):
            use()
    model(ids(1)).backward()
    for use in model.users.weight.grad.norm, optimizer.step:
        with pytest.raises(Conflict, match=r"call zero_grad\(\)"):
            use()


def test_a_backward_pass_between_a_step_and_zero_grad_does_no_harm(client):
    """As when a generator's loss passes through a discriminator."""

    def script(model):
        optimizer = AdamW(model.parameters(), lr=0.1)
        for step in range(3):
            train(model, optimizer, [step])
            model(ids(9)).backward()

    assert_alike(script, client)


def test_a_gradient_that_was_kept_does_not_pass_for_a_later_one(client):
    model = new_model(client)
    model(ids(0)).backward()
    kept = model.users.weight.grad
    model.zero_grad()
    model(ids(1)).backward()
    with pytest.raises(Conflict, match="is gone"):
        kept.norm()


def test_a_table_that_is_frozen_between_forward_and_backward_gets_no_gradient(client):
    def script(model):
        loss = model(ids(0))
        model.users.requires_grad_(False)
        loss.backward()
        SGD(model.parameters(), lr=0.1).step()

    assert_alike(script, client)


def test_a_write_between_forward_and_backward_is_refused_where_the_backward_pass_reads_the_table(client):
    model = new_model(client)
    table, hidden = model.items.weight, torch.ones(1, 4, dtype=torch.float64)
    lookup, head = model(ids(0)), nn.functional.linear_cross_entropy(hidden, table, torch.tensor([0]))
    table.data.fill_(1)
    with pytest.raises(Conflict, match="was written to between forward and backward"):
        head.backward()
    lookup.backward()


def test_backward_adds_only_to_its_inputs(client):
    def script(model):
        model(ids(0)).backward(inputs=[model.items.weight, model.top.bias])
        torch.autograd.grad(model(ids(1)), model.top.weight)
        assert model.users.weight.grad is None
        SGD(model.parameters(), lr=0.1).step()

    assert_alike(script, client)


def test_an_optimizer_that_steps_in_the_backward_pass(client):
    def script(model):
        optimizers = {each: AdamW([each], lr=0.1) for each in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for each in model.parameters():
            each.register_post_accumulate_grad_hook(update)
        for step in range(3):
            model(ids(step)).backward()

    assert_alike(script, client)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler_skips_a_step_for_an_overflow_in_a_table(client, fused, clips):
    def script(model):
        optimizer, scaler = AdamW(model.parameters(), lr=0.1, fused=fused), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(model(ids(step)) + (1e38 if step == 1 else 0) * model.users(ids(0)).sum()).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15

    assert_alike(script, client, {"rtol": 1e-5, "atol": 1e-5}, dtype=torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(client, reentrant):
    def script(model):
        one = torch.ones((), requires_grad=True)
        checkpoint(lambda factor: factor * model(ids(0)), one, use_reentrant=reentrant).backward()
        SGD(model.parameters(), lr=0.1).step()

    assert_alike(script, client)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # which Dynamo reads
@pytest.mark.parametrize("compiled", ["model", "whole step"])
def test_torch_compile(client, compiled):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def script(model):
        torch.compiler.reset()
        optimizer, forward = SGD(model.parameters(), lr=0.1), torch.compile(model, backend=backend)

        def step(batch):
            optimizer.zero_grad()
            (forward if compiled == "model" else model)(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        run, counts = step if compiled == "model" else torch.compile(step, backend=backend), []
        for number in range(4):
            run(ids(number))
            counts.append(len(graphs))
        assert counts[1] == counts[-1]
        assert "sin" in "".join(graphs)
        graphs.clear()

    assert_alike(script, client)
