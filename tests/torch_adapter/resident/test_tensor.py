"""What PyTorch code does with a resident parameter gives the local result, or an error that says what to do."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.models import EXACT, ROWS, WIDTH, assert_alike, ids, new_model, train, values
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument, Normal
from lossd.client.torch._resident import parameter as parameter_module

FACTS = {
    "shape": lambda p: (p.shape, p.size(), p.size(-1), p.ndim, p.dim(), len(p), p.stride(), p.data.shape, p[2:5].shape),
    "size": lambda p: (p.numel(), p.nelement(), torch.numel(p), p.nbytes, p.element_size()),
    "type": lambda p: (p.dtype, p.device, p.layout, p.is_floating_point(), p.is_cuda, p.is_meta, p.is_sparse),
    "autograd": lambda p: (p.requires_grad, p.is_leaf, p.grad, p.grad_fn, p.detach().requires_grad),
    "class": lambda p: (isinstance(p, nn.Parameter), torch.is_tensor(p), p in {p}, p.to("cpu") is p),
    "equal": lambda p: (torch.equal(p, p), torch.equal(torch.ones(2), p), p.type(), p.new_tensor([1]).tolist()),
    "as an example": lambda p: (p.new_zeros(2).tolist(), torch.ones(1).to(p).dtype, torch.ones(1).type_as(p).dtype),
}


@pytest.mark.parametrize("fact", FACTS)
def test_it_describes_itself_as_a_local_one(client, fact):
    assert FACTS[fact](new_model(client).items.weight) == FACTS[fact](new_model().items.weight)


def test_printing(client):
    model = new_model(client)
    assert str(model) == str(new_model())
    for text in repr(model.items.weight), f"{model.items.weight.data}", str(dict(model.named_parameters())):
        assert "'items.weight' on a lossd server: (13, 4) of torch.float64" in text


READS = {
    "arithmetic": lambda p: p * 2,
    "in place": lambda p: p.data.mul_(2),
    "reduction": lambda p: p.square().sum(),
    "product": lambda p: torch.ones(WIDTH) @ p.T,
    "in a list": lambda p: torch.cat([torch.ones(1, WIDTH), p]),
    "as a source": lambda p: torch.empty(ROWS, WIDTH).copy_(p),
    "NumPy": lambda p: np.asarray(p.detach().cpu()),
    "a converted copy": lambda p: p.half().zero_(),
    "an element": lambda p: p[0, 0].item(),
    "a row": lambda p: p[0].tolist(),
    "rows by a tensor": lambda p: p[torch.tensor([1])],
    "clone": lambda p: p.detach().clone(),
    "flattening": lambda p: nn.utils.parameters_to_vector([p]),
    "another parameter": lambda p: nn.Parameter(p.data),
    "trunc_normal_": nn.init.trunc_normal_,
    "orthogonal_": nn.init.orthogonal_,
    "eye_": nn.init.eye_,
    "torch.tensor": lambda p: torch.tensor(p[0]),
    "as_tensor": lambda p: torch.as_tensor(p.data, dtype=torch.float32),
    "new_tensor": lambda p: torch.ones(1).new_tensor(p),
    "set_": lambda p: torch.ones(1, dtype=p.dtype).set_(p.data),
    "a copy to keep": lambda p: p.detach().to("cpu", copy=True),
    "equal": lambda p: torch.equal(p, torch.ones(ROWS, WIDTH)),
    "backward": lambda p: torch.autograd.backward([p], [torch.ones(ROWS, WIDTH)]),
}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("read", READS)
def test_any_other_function_of_its_values_is_refused(client, read):
    with pytest.raises(InvalidArgument, match=r"cannot use .*'items.weight'.* get\(\)"):
        READS[read](new_model(client).items.weight)


def test_usual_mistakes_get_a_hint_of_their_own(client):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    weight = remote.offload(model, client=client)[0].weight
    with pytest.raises(InvalidArgument, match=r"linear cannot use .* use torch.nn.functional.linear_cross_entropy"):
        model(torch.tensor([0]))
    with pytest.raises(InvalidArgument, match="hook the lookup's output"):
        weight.register_hook(print)
    with pytest.raises(InvalidArgument, match=r"use backward\(\)"):
        torch.autograd.grad(model[0](torch.tensor([0])).sum(), [weight])
    with pytest.raises(InvalidArgument, match="takes the whole parameter"):
        F.embedding(torch.tensor([0]), weight[1:])
    with pytest.raises(InvalidArgument, match="max_norm would change weight"):
        F.embedding(torch.tensor([0]), weight, max_norm=1)


NEW = torch.arange(ROWS * WIDTH, dtype=torch.float64).reshape(ROWS, WIDTH) / 50
EDITS = {
    "data": lambda p: setattr(p, "data", NEW.clone()),
    "zeros_like": lambda p: setattr(p, "data", torch.zeros_like(p)),
    "copy_": lambda p: p.data.copy_(NEW.float().T.contiguous().T),
    "broadcast": lambda p: p.detach().copy_(NEW[1]),
    "constant_": lambda p: nn.init.constant_(p, 0.3),
    "ones_": nn.init.ones_,
    "zeros_": nn.init.zeros_,
    "a row": lambda p: p.data[-2].fill_(2),
    "a slice": lambda p: p.data[1:8:3, :].copy_(NEW[:3]),
    "ids": lambda p: p.data.__setitem__(torch.tensor([[4], [-1]], dtype=torch.int32), NEW[:2, None]),
    "a list": lambda p: p.data.__setitem__([3, 1], 0),
    "a mask": lambda p: p.data.__setitem__(torch.arange(ROWS) > 9, 1.5),
    "all": lambda p: p.data.__setitem__(..., NEW),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_in_place_reaches_the_server_and_keeps_the_optimizers_state(client, edit):
    def script(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        train(model, optimizer, range(2))
        EDITS[edit](model.items.weight)
        train(model, optimizer, range(2, 4))

    assert_alike(script, client)


def test_swapping_data_never_loses_the_values_that_were_to_come_back(client):
    table = new_model(client).items.weight
    before, backup = table.get(), table.data
    with pytest.raises(InvalidArgument, match=r"would lose the old values\. Keep its get\(\) instead"):
        table.data = NEW
    assert torch.equal(table.get(), before)
    backup = table.data.float()
    table.data.zero_()
    with pytest.raises(InvalidArgument, match="have changed since the copy was asked for"):
        table.data = backup
    del backup
    table.data = table.data.float()
    assert (table.dtype, table.get().any()) == (torch.float32, False)


def test_a_gradient_from_another_autograd_function_is_never_dropped(client):
    class Lookup(torch.autograd.Function):
        forward = staticmethod(lambda ctx, table: F.embedding(torch.tensor(0), table))
        backward = staticmethod(lambda ctx, upstream: upstream.expand(ROWS, WIDTH))

    with pytest.raises(RuntimeError, match="returned an invalid gradient"):
        Lookup.apply(new_model(client).items.weight).sum().backward()


def test_a_table_that_another_autograd_function_has_returned_is_refused(client):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, table: table.detach())
        backward = staticmethod(lambda ctx, upstream: -upstream)

    with pytest.raises(InvalidArgument, match="takes the whole parameter, as it is or detached"):
        F.embedding(ids(0), Reverse.apply(new_model(client).items.weight))


def test_tracing_is_refused(client):
    with pytest.raises(InvalidArgument, match="A trace would keep this call's result"):
        make_fx(new_model(client).users)(ids(0))


def test_data_of_another_shape_or_table_is_refused(client):
    model = new_model(client)
    with pytest.raises(InvalidArgument, match=r"has the shape \(13, 4\), and cannot take data of \(2, 4\)"):
        model.items.weight.data = NEW[:2]
    for source in model.users.weight.data, model.users.weight.float():
        with pytest.raises(InvalidArgument, match=r"copy_ cannot use .*'users\.weight'"):
            model.items.weight.data = source


@pytest.mark.parametrize(
    "name", ["normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "kaiming_normal_", "kaiming_uniform_"]
)
def test_init_functions_draw_on_the_server(client, name):
    table, init = remote.Parameter("table", torch.zeros(2000, 50), client=client), getattr(nn.init, name)
    draws = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        assert init(table) is table
        draws.append(table.get())
    assert (torch.equal(draws[0], draws[1]), torch.equal(draws[0], draws[2])) == (False, True)
    quantiles, local = torch.tensor([0.01, 0.3, 0.5, 0.99]), init(torch.zeros(2000, 50))
    assert_close(draws[0].quantile(quantiles), local.quantile(quantiles), rtol=0, atol=0.06 * local.std().item())


def test_reset_parameters_leaves_the_padding_row_zero(client):
    model = new_model(client)
    before = values(model)["users.weight"]
    model.users.reset_parameters()
    after = values(model)["users.weight"]
    assert not after[0].any()
    assert (after[1:] != before[1:]).all()


def test_requires_grad_freezes_and_thaws(client):
    def script(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for step, flag in enumerate([True, False, True]):
            model.requires_grad_(flag)
            model.top.weight.requires_grad = True
            train(model, optimizer, [step])
            assert (model.items.weight.requires_grad, model.items.weight.grad is not None) == (flag, flag)

    assert_alike(script, client)


def test_a_table_that_was_frozen_on_the_server_says_how_to_thaw_it(client):
    table = remote.offload(nn.Embedding.from_pretrained(torch.ones(3, 2)), client=client)
    assert not table.weight.requires_grad
    with pytest.raises(InvalidArgument, match="offload it with requires_grad=True, and freeze it afterwards"):
        table.requires_grad_()


def test_a_detached_table_gets_no_gradient(client):
    table = new_model(client).items.weight
    assert not F.embedding(ids(0), table.detach()).requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_to_a_type_leaves_the_table_and_converts_its_lookups(client, dtype):
    ours, theirs = (new_model(each, dtype=torch.float32) for each in (client, None))
    table, before = ours.users.weight, values(ours)["users.weight"]
    ours(ids(0)).backward()
    for model in ours, theirs:
        model.to(dtype)
    assert (ours.users.weight is table, table.dtype) == (True, dtype)
    assert torch.equal(ours.users(ids(0)), theirs.users(ids(0)))
    assert torch.equal(table.get(), before)
    assert table.grad.norm() > 0
    ours(ids(0)).backward()


def test_to_a_device_decides_where_lookups_and_the_gradient_are(client, other_device):
    model = new_model(client, dtype=torch.float32)
    table, expected = model.users.weight, model.users(ids(0)).detach()
    rows = model.to(other_device).users(ids(0))
    assert (model.users.weight is table, table.device.type, rows.device.type) == (True, other_device, other_device)
    assert_close(rows.cpu(), expected)
    rows.sum().backward()
    assert table.grad.device.type == other_device


def test_the_gradient_is_on_the_device_of_the_loss_where_grad_scaler_looks_for_it(client, other_device):
    table = remote.Parameter("table", torch.ones(2, 2), client=client)
    F.embedding(torch.tensor([1]).to(other_device), table).sum().backward()
    assert (table.device.type, table.grad.device.type) == ("cpu", other_device)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, reloaded])
def test_a_copy_is_local_and_independent(client, copier):
    def script(model):
        twin = copier(model)
        assert type(twin.items.weight) is nn.Parameter
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), [0])
        train(twin, torch.optim.SGD(twin.parameters(), lr=0.2), [1])
        return dict(twin.state_dict())

    assert_alike(script, client)


@pytest.mark.parametrize("copier", [copy.deepcopy, pickle.dumps])
def test_large_tables_are_not_copied(client, monkeypatch, copier):
    monkeypatch.setattr(parameter_module, "MOST_BYTES_COPIED", 2 * ROWS * WIDTH * 8 - 1)
    with pytest.raises(TypeError, match=r"too large to be copied or pickled\. Save the module's state_dict"):
        copier(new_model(client))


def test_an_average_of_models_works_through_state_dicts_and_otherwise_says_so(client):
    def script(model):
        average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            train(model, optimizer, [step])
            for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
                mean.lerp_(value, 0.1)
        return values(average)

    assert_alike(script, client)
    model = new_model(client, prefix="second.")
    with pytest.raises(InvalidArgument, match=r"such as an average of models.* state_dict\(\)"):
        AveragedModel(model).update_parameters(model)


def test_pytorchs_own_head_takes_it(client):
    def loss(offloads):
        torch.manual_seed(0)
        head, hidden = nn.LinearCrossEntropyLoss(WIDTH, ROWS, dtype=torch.float64), NEW[:3].clone().requires_grad_()
        if offloads:
            remote.offload(head, only="linear.weight", client=client)
        (result := head(hidden, torch.tensor([1, 5, 2]))).backward()
        torch.optim.SGD(head.parameters(), lr=1).step()
        return result, hidden.grad, values(head)

    assert_close(loss(True), loss(False), **EXACT)


def test_a_parameter_that_a_newer_one_has_replaced_does_not_read_that_ones_values(client):
    old = remote.Parameter("table", Normal((3, 2)), client=client)
    remote.Parameter("table", Normal((3, 2)), exists="replace", client=client)
    with pytest.raises(Conflict, match="a newer parameter has replaced 'table'"):
        F.embedding(torch.tensor([0]), old)
