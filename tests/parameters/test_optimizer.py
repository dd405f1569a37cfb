"""`remote.Optimizer` among PyTorch's own tools."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument

HISTORY, TARGET = torch.tensor([1, 2, 3]), torch.tensor([4, 5, 1])


@pytest.fixture
def device_server(tcp_server):
    return tcp_server


class Model:
    """All local without a client. Without `trains_body`, the table is all that the optimizer has."""

    def __init__(self, client=None, kind=torch.optim.AdamW, *, trains_body=True, lr=float):
        torch.manual_seed(0)
        self.body, self.table = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.randn(9, 4))
        self.ops, local = F, [*self.body.parameters()] * trains_body
        self.optimizer = kind([*local, self.table], lr=0.1)
        if client:
            self.ops, self.table = remote, remote.Parameter("table", self.table, client=client)
            group = {"params": self.table} | ({} if local else {"algorithm": kind, "lr": 0.1})
            self.optimizer = remote.Optimizer(kind(local, lr=lr(0.1)) if local else None, group)

    def head(self, hidden):
        return self.ops.linear_cross_entropy(self.body(hidden), self.table, TARGET)

    def loss(self):
        return self.head(self.ops.embedding(HISTORY, self.table))

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def values(self):
        return [self.table.get() if self.ops is remote else self.table.detach(), *self.body.state_dict().values()]


def assert_trains_alike(train, client, *, tolerance=1e-5, **options):
    ours, theirs = Model(client, **options), Model(**options)
    before = ours.values()[0]
    for model in ours, theirs:
        train(model)
    assert (ours.values()[0] - before).abs().max() > 5 * tolerance
    torch.testing.assert_close(ours.values(), theirs.values(), rtol=0, atol=tolerance)


SCHEDULERS = {
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=9),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, 2),
    "sequential": lambda each: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingWarmRestarts(each, 2)], [2]
    ),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("scheduled", "lr"),
    [("both", float), ("local", float), ("remote alone", float), ("both", torch.tensor), ("local", torch.tensor)],
)
def test_schedulers(client, name, scheduled, lr):
    def train(model):
        optimizer = getattr(model.optimizer, "local", model.optimizer) if scheduled == "local" else model.optimizer
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(5):
            model.loss().backward()
            model.step()
            scheduler.step(*[step] * (name == "plateau"))

    assert_trains_alike(train, client, trains_body=scheduled != "remote alone", lr=lr)


def test_a_scheduler_that_cycles_momentum_passes_over_a_group_without_one(client):
    table, local = remote.Parameter("table", torch.zeros(1, 1), client=client), torch.zeros(1, requires_grad=True)
    optimizer = remote.Optimizer(torch.optim.Adam([local]), {"params": table, "algorithm": "Adagrad"})
    lr_scheduler.OneCycleLR(optimizer, 25.0, total_steps=9)
    remote.embedding(torch.tensor([0]), table).sum().backward()
    optimizer.step()
    assert table.get().item() == pytest.approx(-1)


def test_an_overflow_is_dropped_though_only_the_module_clears_its_gradients(client):
    def train(model):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            scaler.scale(model.loss() * (1e38 if step == 1 else 1)).backward()
            scaler.step(model.optimizer)
            scaler.update()
            model.body.zero_grad()
            if model.ops is F:
                model.table.grad = None
        assert scaler.get_scale() == 2**15
        model.loss().backward()
        model.step()

    assert_trains_alike(train, client, kind=torch.optim.SGD)


def test_a_scaled_step_that_was_refused_can_be_taken_again(client):
    def train(model):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model.loss()).backward()
        if model.ops is remote:
            model.optimizer.param_groups[-1]["lr"] = -1
            with pytest.raises(InvalidArgument, match="lr is -1"):
                scaler.step(model.optimizer)
            model.optimizer.param_groups[-1]["lr"] = 0.1
        scaler.step(model.optimizer)

    assert_trains_alike(train, client, kind=torch.optim.SGD)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_adds_each_gradient_once(client, reentrant):
    def train(model):
        checkpoint(model.head, model.ops.embedding(HISTORY, model.table), use_reentrant=reentrant).backward()
        model.step()

    assert_trains_alike(train, client, kind=torch.optim.SGD)


def test_autocast(client):
    def train(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.loss()
        loss.backward()
        model.step()

    assert_trains_alike(train, client, kind=torch.optim.SGD, tolerance=2e-3)  # bfloat16's 2⁻⁸ of a step of 0.1 or so


def test_a_closure_a_retained_graph_and_pytorchs_own_clipping(client):
    def train(model):
        def closure():
            model.optimizer.zero_grad()
            (loss := model.loss()).backward(retain_graph=True)
            loss.backward()
            torch.nn.utils.clip_grad_norm_([each for group in groups for each in group["params"]], 1.0)
            return loss.item()

        groups = model.optimizer.param_groups
        assert model.optimizer.step(closure) > model.optimizer.step(closure)

    assert_trains_alike(train, client, kind=torch.optim.SGD)


def test_a_backward_pass_after_clipping_adds_to_the_clipped_gradient(client):
    def train(model):
        for most in 0.5, 1.0:
            model.loss().backward()
            torch.nn.utils.clip_grad_norm_(
                [each for group in model.optimizer.param_groups for each in group["params"]], most
            )
        model.step()

    assert_trains_alike(train, client, kind=torch.optim.SGD)


def test_the_state_goes_through_torch_save_even_in_mid_step(client):
    def train(model):
        for _ in range(2):
            model.loss().backward()
            torch.save(model.optimizer.state_dict(), file := io.BytesIO())
            model.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            model.step()

    assert_trains_alike(train, client)


def test_hooks_run(client):
    optimizer, seen = Model(client).optimizer, []
    names = [f"{call}_{when}" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: seen.append(name))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == names


def test_groups_that_the_local_optimizer_gains_later_are_clipped_too(client):
    optimizer, late = Model(client).optimizer, torch.zeros(1, requires_grad=True)
    optimizer.local.load_state_dict(optimizer.local.state_dict())
    optimizer.local.add_param_group({"params": late})
    (3 * late).backward()
    assert optimizer.clip_grad_norm_(1.0) == 3
    assert optimizer.param_groups[0] is optimizer.local.param_groups[0]
    assert "algorithm: adamw" in repr(optimizer)


def test_what_cannot_be_copied_says_what_to_do(client):
    model = Model(client)
    with pytest.raises(TypeError, match="Use its state_dict"):
        copy.deepcopy(model.optimizer)


def test_taking_over_needs_an_initial_value(client):
    model = Model(client)
    with pytest.raises(InvalidArgument, match="needs an initial value"):
        remote.Parameter("table", exists="take_over", client=client)
    remote.Parameter("table", torch.zeros(9, 4), exists="take_over", client=client)
    with pytest.raises(Conflict, match="taken over"):
        model.loss().backward()


def test_a_learning_rate_tensor_that_two_groups_share_is_scheduled_once_for_each(client):
    rate, local = torch.tensor(1.0), torch.zeros(1, requires_grad=True)
    table = remote.Parameter("table", torch.zeros(1, 1), client=client)
    optimizer = remote.Optimizer(torch.optim.SGD([local], lr=rate), {"params": [table], "lr": rate})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (remote.embedding(torch.tensor(0), table) + local).backward()
        optimizer.step()
        scheduler.step()
    assert local.item() == table.get().item() == -1.75
