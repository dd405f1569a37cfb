"""State dicts hold all of a resident parameter's state: as tensors, or as the name of a server's checkpoint."""

import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.models import EXACT, ROWS, WIDTH, assert_alike, ids, new_model, train, values
from support.servers import Server
from support.training import OPTIMIZERS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, get_state_dict, set_state_dict
from torch.optim import Adagrad, Adam, SparseAdam
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument, NotFound, connect
from lossd.client.torch._resident import parameter as parameter_module


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def job(name, client=None, **options):
    kind, settings = OPTIMIZERS[name]
    model = new_model(client, sparse=kind is SparseAdam, **options)
    return model, kind(
        [model.users.weight, model.items.weight] if kind is SparseAdam else model.parameters(), **settings
    )


def save(job):
    return through_a_file([each.state_dict() for each in job])


def load(job, saved):
    for each, state in zip(job, through_a_file(saved), strict=True):  # which PyTorch would go on to change
        each.load_state_dict(state)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_small_ones_are_pytorchs_own_so_they_load_both_ways(client, name, steps):
    ours, theirs = job(name, client), job(name)
    for each in ours, theirs:
        train(*each, range(steps))
    saved, expected = save(ours), save(theirs)
    assert {type(each) for each in ours[0].state_dict().values()} == {torch.Tensor}
    assert saved[1]["param_groups"] == expected[1]["param_groups"]
    assert_close([saved[0], saved[1]["state"]], [expected[0], expected[1]["state"]], **EXACT)

    resumed = job(name, client, seed=1, prefix="resumed.")
    train(*resumed, [7])
    load(resumed, expected)
    for each in resumed, theirs:
        train(*each, range(2, 4))
    assert_close(values(resumed[0]), values(theirs[0]), **EXACT)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", ["sgd", "sgd with momentum", "adam", "adagrad"])
def test_a_reference_resumes_in_another_run_and_is_written_once(client, name, steps):
    ours, theirs = job(name, client, checkpoint="Server"), job(name)
    for each in ours, theirs:
        train(*each, range(steps))
    saved = save(ours)
    written = client.list_checkpoints()
    assert_close(save(ours)[0], saved[0])
    assert (len(written), client.list_checkpoints()) == (1, written)
    train(*ours, [8])
    with connect(client.address, run=f"{client.run} resumed") as other:
        resumed = job(name, other, seed=1, prefix="renamed.")
        for each in resumed, ours:
            load(each, saved)
        for each in resumed, ours, theirs:
            train(*each, range(2, 4))
        assert_close([values(resumed[0]), values(ours[0])], [values(theirs[0])] * 2, **EXACT)


def test_past_the_limit_no_value_passes_through_the_worker(client, monkeypatch):
    monkeypatch.setattr(parameter_module, "MOST_BYTES_COPIED", 2 * ROWS * WIDTH * 8 - 1)
    model, optimizer = job("adam", client)
    train(model, optimizer, [0])
    before = values(model)
    with monkeypatch.context() as patch:
        for call in "get", "get_optimizer_state", "assign", "set_optimizer_state":
            patch.setattr(client, call, None)
        weights, state = safetensors.torch.save(model.state_dict()), optimizer.state_dict()
        train(model, optimizer, [1])
        model.load_state_dict({name: each.double() for name, each in safetensors.torch.load(weights).items()})
        optimizer.load_state_dict(state)
    assert_close(values(model), before, rtol=0, atol=0)


def test_a_reference_to_a_checkpoint_that_is_gone_fails_clearly_and_never_loads_locally(client):
    model, optimizer = job("adam", client, checkpoint="server")
    train(model, optimizer, [0])
    saved = save([model, optimizer])
    train(model, optimizer, [1])
    (name,) = client.list_checkpoints()
    client.delete_checkpoint(name)
    for each, state in zip([model, optimizer], saved, strict=True):
        with pytest.raises(NotFound, match=name):
            each.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"size mismatch for users\.weight"):
        new_model().load_state_dict(saved[0])


def test_pytorch_reports_what_is_missing_or_of_another_shape(client):
    model = new_model(client)
    state = model.state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for items\.weight"):
        model.load_state_dict(state | {"items.weight": torch.ones(2, WIDTH)})
    del state["users.weight"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["users.weight"]


def test_assign_and_keep_vars_leave_the_parameter_in_place(client):
    model, other = new_model(client), new_model(seed=1)
    table = model.items.weight
    model.load_state_dict(other.state_dict(), assign=True)
    assert model.items.weight is table is model.state_dict(keep_vars=True)["items.weight"]
    assert_close(values(model), values(other), rtol=0, atol=0)


def test_an_attribute_of_any_module_is_saved_and_ties_share_their_tensor(client):
    module = nn.Module()
    module.first = module.second = remote.Parameter("table", torch.ones(2, 2), client=client)
    with torch.inference_mode():
        state = module.state_dict()
    assert state["first"] is state["second"]
    module.load_state_dict(dict.fromkeys(state, torch.eye(2)))
    assert module.first.get().tolist() == [[1, 0], [0, 1]]


def test_a_16_bit_model_saves_the_servers_wider_values(client):
    model = new_model(client, dtype=torch.float32).bfloat16()
    assert_close(model.state_dict()["items.weight"], new_model(dtype=torch.float32).items.weight.data, rtol=0, atol=0)


def test_editing_a_state_dict_in_place_edits_the_model(client):
    def script(model):
        model.state_dict()["items.weight"][3].fill_(2)
        model.state_dict()["items.weight"].data[4] = 3
        losses, state = [model(ids(0))], model.state_dict()
        state["items.weight"].numpy()[5] = 4
        for _ in range(2):
            state["users.weight"] *= 2
            losses.append(model(ids(0)))
        return losses

    assert_alike(script, client)


@pytest.mark.parametrize("what", ["an outdated entry", "a reference", "the optimizer's"])
def test_an_edit_that_cannot_reach_the_server_is_refused(client, what):
    model, optimizer = job("adam", client, checkpoint="server" if what == "a reference" else "auto")
    entry = model.state_dict()["items.weight"]
    train(model, optimizer, [0])
    (optimizer.state_dict()["state"][0]["exp_avg"] if what == "the optimizer's" else entry).zero_()
    with pytest.raises(Conflict, match=r"changed in place, but that cannot reach the server.* Use load_state_dict"):
        train(model, optimizer, [1])


def test_an_average_of_references_is_refused(client):
    model, optimizer = job("sgd", client, checkpoint="server")
    first = model.state_dict()
    train(model, optimizer, [0])
    with pytest.raises(InvalidArgument, match="has been changed, as by averaging"):
        model.load_state_dict({name: each / 2 + first[name] / 2 for name, each in model.state_dict().items()})


def test_a_deleted_table_is_left_out(client):
    model = new_model(client)
    model.items.weight.delete()
    assert list(model.state_dict()) == ["users.weight", "top.weight", "top.bias"]


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("tables_only", [False, True])
def test_get_optimizer_state_dict_does_to_training_what_it_does_locally(client, steps_before, tables_only):
    def script(model):
        optimizer = Adam([model.items.weight] if tables_only else model.parameters(), lr=0.1)
        train(model, optimizer, range(steps_before))
        optimizer.zero_grad()
        state = through_a_file(get_optimizer_state_dict(model, optimizer)["state"])
        train(model, optimizer, range(2, 4))
        return state

    assert_alike(script, client)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("checkpoint", ["auto", "server"])
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_torch_distributed_checkpoint_resumes(client, tmp_path, checkpoint, name):
    ours, theirs = job(name, client, checkpoint=checkpoint), job(name)
    train(*ours, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*ours), strict=True)), checkpoint_id=tmp_path)
    resumed = job(name, client, seed=1, checkpoint=checkpoint, exists="replace")
    dcp.load(state := dict(zip("mo", get_state_dict(*resumed), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(*resumed, range(2, 4))
    train(*theirs, range(4))
    assert_close(values(resumed[0]), values(theirs[0]), **EXACT)


@pytest.mark.parametrize("checkpoint", ["auto", "server"])
def test_a_remote_optimizer_holds_the_state_of_tables_that_are_in_a_module(client, checkpoint):
    def make(**options):
        model = new_model(client, checkpoint=checkpoint, **options)
        group = {"params": [model.users.weight, model.items.weight], "algorithm": Adagrad, "lr": 0.3}
        return model, remote.Optimizer(Adam(model.parameters(), lr=0.1), group)

    ours = make()
    fresh = save(ours)
    train(*ours, range(2))
    saved = save(ours)
    train(*ours, range(2, 4))
    expected, resumed = values(ours[0]), make(seed=1, exists="replace")
    for state, start in (saved, 2), (fresh, 0):
        load(resumed, state)
        train(*resumed, range(start, 4))
        assert_close(values(resumed[0]), expected, **EXACT)


def test_an_optimizers_state_from_when_parameters_left_tables_out_still_loads(client):
    ours, theirs = new_model(client), new_model()
    for model in ours, theirs:
        model.users.requires_grad_(False), model.items.requires_grad_(False)
    train(theirs, old := Adam(theirs.top.parameters(), lr=0.1), range(2))
    load([ours, new := Adam(ours.parameters())], save([theirs, old]))
    train(theirs, old, [2])
    train(ours, new, [2])
    assert_close(values(ours), values(theirs), **EXACT)


@pytest.mark.parametrize("checkpoint", ["auto", "server"])
def test_a_table_from_the_servers_file_loads_only_its_own_values(tmp_path, checkpoint):
    safetensors.torch.save_file({"weight": torch.eye(2)}, tmp_path / "table.safetensors")
    with Server("--load", tmp_path / "table.safetensors") as server, connect(server.address) as client:
        table = nn.Embedding(2, 2, device="meta").requires_grad_(False)
        remote.offload(table, exists="attach", checkpoint=checkpoint, client=client)
        table.load_state_dict(table.state_dict())
        assert table(torch.tensor(1)).tolist() == [0, 1]
        with pytest.raises(InvalidArgument, match="comes from a file that the server loaded"):
            table.load_state_dict({"weight": torch.ones(2, 2)})
