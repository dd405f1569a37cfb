"""PyTorch's own optimizers step a resident parameter."""

import gc

import pytest
import torch
from support.models import EXACT, assert_alike, ids, new_model, train, values
from support.servers import run_python
from support.training import OPTIMIZERS
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

import lossd.client.torch as remote
from lossd.client import AlreadyExists, Conflict, InvalidArgument, connect


def tables(model):
    return [model.users.weight, model.items.weight]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_algorithm_with_accumulation_and_a_scheduler(client, name):
    kind, options = OPTIMIZERS[name]

    def script(model):
        optimizer = kind(tables(model) if kind is SparseAdam else model.parameters(), **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(6):
            for part in range(2):
                model(ids(step, part), with_users=step % 3 != 0).backward()
            optimizer.step()
            model.zero_grad()
            scheduler.step()
        return [float(optimizer.state[each].get("step", -1)) for each in tables(model)]

    assert_alike(script, client, sparse=kind is SparseAdam)


class Renamed(AdamW):
    pass


def decay_groups(model):
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == flag] for flag in (True, False))
    return [
        AdamW([{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "weight_decay": 0, "lr": 0.01}], lr=0.1)
    ]


SET_UPS = {
    "foreach": lambda model: [AdamW(model.parameters(), lr=0.1, foreach=True)],
    "fused": lambda model: [AdamW(model.parameters(), lr=0.1, fused=True)],
    "a tensor for lr": lambda model: [Adam(model.named_parameters(), lr=torch.tensor(0.125, dtype=torch.float64))],
    "maximize": lambda model: [SGD(model.parameters(), lr=0.01, maximize=True)],
    "a subclass": lambda model: [Renamed(model.parameters(), lr=0.1)],
    "an initial value that PyTorch passes over": lambda model: [
        Adagrad([{"params": model.parameters(), "initial_accumulator_value": 3}])
    ],
    "weight decay groups": decay_groups,
    "several": lambda model: [
        Adagrad(model.users.parameters(), lr=0.3),
        Adam([model.items.weight]),
        RMSprop(model.top.parameters()),
    ],
}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_ways_to_set_optimizers_up(client, set_up):
    def script(model):
        optimizers = SET_UPS[set_up](model)
        for step in range(3):
            model(ids(step)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert_alike(script, client)


def test_a_table_that_a_closure_thaws_is_stepped_and_a_hook_may_replace_the_closure(client):
    def script(model):
        optimizer = Adam(model.items.requires_grad_(False).parameters(), lr=0.1)

        def closure():
            model.requires_grad_()(ids(0)).backward()

        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": closure}))
        optimizer.step()

    assert_alike(script, client)


@pytest.mark.parametrize("change", ["count", "initial sum", "twice"])
def test_an_optimizer_that_the_server_cannot_follow_is_refused(client, change):
    model = new_model(client)
    optimizer, table = Adagrad(model.parameters()), model.items.weight
    if change == "count":
        train(model, optimizer, [0])
        optimizer.state[table]["step"].zero_()
    elif change == "initial sum":
        optimizer.state[table]["sum"] = torch.ones(table.shape)
    else:
        optimizer.param_groups[0]["params"].append(table)
    with pytest.raises((Conflict, InvalidArgument), match=r"changed in part|set before any step|has it twice"):
        train(model, optimizer, [1])


def test_a_later_rank_that_reads_before_there_is_a_process_group_is_told_so(client, monkeypatch):
    new_model(client)
    monkeypatch.setenv("LOCAL_RANK", "1")
    model = new_model(client)
    nn.init.zeros_(model.items.weight)
    for _ in range(2):
        with pytest.raises(AlreadyExists, match="call init_process_group before you read it"):
            model.items.weight.get()
    client.delete("items.weight")
    assert not model.items.weight.get().any()


def test_closures_hooks_and_groups_that_come_later(client):
    def script(model):
        optimizer, seen = AdamW(model.top.parameters(), lr=0.1), []
        optimizer.add_param_group({"params": tables(model), "lr": 0.2})
        optimizer.register_step_pre_hook(lambda *_: seen.append(values(model)))
        optimizer.register_step_post_hook(lambda *_: seen.append(values(model)))

        def closure():
            optimizer.zero_grad()
            (loss := model(ids(0))).backward()
            return loss

        with torch.no_grad():
            return optimizer.step(closure), optimizer.step(closure=closure), seen

    assert_alike(script, client)


@pytest.mark.parametrize("how", ["a new optimizer", "another algorithm", "cleared state"])
def test_training_starts_afresh_where_it_would_locally(client, how):
    def script(model):
        optimizer = Adam(model.parameters(), lr=0.1)
        train(model, optimizer, range(2))
        if how == "cleared state":
            optimizer.state.clear()
        else:
            optimizer = (Adam if how == "a new optimizer" else Adagrad)(model.parameters(), lr=0.1)
        optimizer.zero_grad()
        model(ids(2), with_users=False).backward()
        optimizer.step()
        train(model, optimizer, range(3, 5))

    assert_alike(script, client)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", [Adam, Adagrad])
def test_an_optimizer_from_before_offload_goes_on(client, kind, steps_before):
    ours, theirs = new_model(), new_model()
    for model in ours, theirs:
        optimizer = kind(model.parameters(), lr=0.1)
        train(model, optimizer, range(steps_before))
        optimizer.zero_grad()
        if model is ours:
            remote.offload(model, client=client)
        train(model, optimizer, range(2, 4))
    assert ours.items.weight.handle.steps == steps_before + 2
    torch.testing.assert_close(values(ours), values(theirs), **EXACT)


class OwnStep(Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [RMSprop, torch.optim.LBFGS, OwnStep])
def test_any_other_optimizer_is_refused_before_it_changes_anything(client, kind):
    model = new_model(client)
    before = values(model)
    with pytest.raises(InvalidArgument, match=f"{kind.__name__} cannot step .* one of SGD, Adam, AdamW"):
        train(model, kind(model.parameters()), [0])
    torch.testing.assert_close(values(model), before, rtol=0, atol=0)
    model.users.requires_grad_(False), model.items.requires_grad_(False)
    train(model, RMSprop(model.parameters()), [0])


def test_a_step_that_the_server_refuses_changes_neither_side(client):
    def script(model):
        optimizer = SGD([{"params": tables(model)}, {"params": model.top.parameters()}], lr=0.1)
        model(ids(0)).backward()
        if isinstance(model.items.weight, remote.Parameter):
            optimizer.param_groups[0]["lr"] = -1
            with pytest.raises(InvalidArgument, match="lr is -1"):
                optimizer.step()
            optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()

    assert_alike(script, client)


def test_an_optimizer_whose_state_another_has_replaced_says_so(client):
    model = new_model(client)
    first, second = Adam(model.parameters()), Adam(model.parameters())
    train(model, first, [0])
    train(model, second, [1])
    for use in lambda: train(model, first, [2]), first.state_dict:
        with pytest.raises(Conflict, match="another optimizer has stepped it"):
            use()
    with pytest.raises(InvalidArgument, match=r"exp_avg of the parameter .* state_dict\(\) has its values"):
        second.state[model.items.weight]["exp_avg"].zero_()


def test_tables_of_two_clients_need_an_optimizer_each(client):
    with connect(client.address, run=f"{client.run} too") as other:
        model = remote.offload(new_model(client, only="users"), client=other)
        with pytest.raises(InvalidArgument, match="of several clients"):
            train(model, SGD(model.parameters()), [0])


@pytest.mark.parametrize("style", ["wrapped", "side by side"])
def test_a_table_that_reaches_a_remote_optimizer_and_a_stock_one_is_stepped_once(client, style):
    ours, theirs = new_model(client), new_model()
    group, stock = {"params": tables(ours), "algorithm": "adagrad", "lr": 0.3}, Adam(ours.named_parameters(), lr=0.1)
    both = {
        ours: [remote.Optimizer(stock, group)] if style == "wrapped" else [stock, remote.Optimizer(None, group)],
        theirs: [Adam(theirs.top.parameters(), lr=0.1), Adagrad(tables(theirs), lr=0.3)],
    }
    for model, optimizers in both.items():
        for step in range(3):
            model(ids(step)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(values(ours), values(theirs), **EXACT)


def test_a_forgotten_remote_optimizer_does_not_keep_a_table_from_training_in_silence(client):
    model = new_model(client)
    forgotten = remote.Optimizer(None, {"params": tables(model), "algorithm": "sgd"})
    with pytest.raises(Conflict, match=r"in a remote\.Optimizer that has not stepped"):
        train(model, Adam(model.parameters()), range(2))
    del forgotten
    gc.collect()
    train(model, Adam(model.parameters()), range(2))
    assert model.items.weight.handle.steps == 2


def test_offload_chooses_names_and_keeps_ties(client):
    model = nn.ModuleDict({"a": nn.Embedding(3, 2), "b": nn.Embedding(3, 2), "c": new_model()})
    model.b.weight = model.a.weight
    assert remote.offload(model, only=["b", "c.top.bias"], prefix="x/", client=client) is model
    assert (list(client.list_parameters()), model.a.weight is model.b.weight) == (["x/a.weight", "x/c.top.bias"], True)
    remote.offload(model, only=lambda name, weight: "users" in name and len(weight) > 5, client=client)
    assert [name for name, each in model.named_parameters() if type(each) is nn.Parameter] == [
        "c.items.weight",
        "c.top.weight",
    ]


def with_a_gradient():
    (model := new_model())(ids(0)).backward()
    return model


def with_a_hook():
    (model := new_model()).items.weight.register_hook(print)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Linear(1, 1), {}, "has no nn.Embedding"),
        (new_model, {"only": "user"}, "'user', which is no parameter"),
        (new_model, {"checkpoint": "disk"}, "must be 'auto' or 'server'"),
        (with_a_gradient, {}, r"Call zero_grad\(\) first"),
        (with_a_hook, {}, "hooks for its gradient"),
        (lambda: nn.Linear(1, 1, device="meta"), {"only": "weight"}, "on the meta device"),
    ],
)
def test_offload_refuses_before_it_moves_anything(client, make, options, message):
    with pytest.raises(InvalidArgument, match=message):
        remote.offload(make(), client=client, **options)
    assert not client.list_parameters()


class Narrow(nn.Embedding):
    def reset_parameters(self):
        nn.init.uniform_(self.weight, -0.1, 0.1)


def test_the_server_draws_a_table_on_the_meta_device_as_its_module_would(client):
    def make(**options):
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(1000, 8, padding_idx=-1), Narrow(1000, 8), nn.Linear(8, 1))
        return remote.offload(model, client=client, **options).to_empty(device="cpu")

    normal, narrow, _, _ = values(model := make()).values()
    assert not normal[-1].any()
    assert normal[:-1].std().item() == pytest.approx(1, abs=0.03)
    assert 0.099 < narrow.abs().max() <= 0.1
    assert model[0](torch.tensor([3])).device.type == "cpu"
    assert torch.equal(make(exists="attach")[1].weight.get(), narrow)


def test_a_process_without_a_resident_parameter_has_no_hook(client):
    source = """
        import torch
        from torch.nn.modules import module
        from torch.optim import Optimizer, optimizer

        def hooks():
            registries = optimizer._global_optimizer_pre_hooks, module._global_parameter_registration_hooks
            return *map(len, registries), Optimizer.state_dict, Optimizer.load_state_dict

        before = hooks()
        import lossd.client.torch as remote

        remote.cross_entropy(torch.ones(1, 2, requires_grad=True), torch.tensor([0])).backward()
        print(hooks() == before)
        remote.Parameter("table", torch.ones(1)).delete()
        print(any(now == then for now, then in zip(hooks(), before)))
    """
    assert run_python(source, env={"LOSSD_ADDRESS": client.address}).split() == ["True", "False"]
