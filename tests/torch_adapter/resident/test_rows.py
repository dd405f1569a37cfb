"""Row-wise Adagrad, and reading, writing and adding rows, through the adapter."""

import pytest
import torch
import torch.nn.functional as F
from support.models import EXACT, ROWS, WIDTH, assert_alike, ids, new_model, train, values
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument, Normal


def test_row_wise_adagrad_follows_its_formula():
    table = torch.ones(3, 2, requires_grad=True)
    optimizer = remote.RowWiseAdagrad([table], lr=0.5, eps=0, weight_decay=0.2)
    F.embedding(torch.tensor([1, 1]), table).backward(torch.tensor([[1.0, 3], [0, 4]]))
    optimizer.step()
    assert optimizer.state[table]["sum"].tolist() == [0, 25, 0]
    assert_close(table.data, torch.tensor([[1, 1], [0.8, 0.2], [1, 1]]))
    with pytest.raises(InvalidArgument, match="lr is -1"):
        remote.RowWiseAdagrad([table], lr=-1)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("options", [{}, {"lr": 0.3, "eps": 0.1, "weight_decay": 0.2, "maximize": True}], ids=str)
def test_row_wise_adagrad_trains_and_saves_alike_with_and_without_offloading(client, sparse, options):
    def script(model):
        train(model, first := remote.RowWiseAdagrad(model.parameters(), **options), range(2))
        (second := remote.RowWiseAdagrad(model.parameters())).load_state_dict(first.state_dict())
        train(model, second, range(2, 4))
        return second.state_dict()["state"]

    assert_alike(script, client, sparse=sparse)


def test_a_remote_optimizer_takes_row_wise_adagrad_for_a_group(client):
    ours, theirs = new_model(client), new_model()
    train(ours, remote.Optimizer(None, {"params": ours.items.weight, "algorithm": "rowwise_adagrad"}), range(2))
    train(theirs, remote.RowWiseAdagrad(theirs.items.parameters()), range(2))
    assert_close(values(ours), values(theirs), **EXACT)


def test_rows_are_read_and_written(client):
    table = remote.Parameter("table", torch.zeros(4, 2), client=client)
    table.write(torch.tensor([3, 1]), [[1, 2], [3, 4]])
    assert table.get(rows=[[1], [3]]).tolist() == [[[3, 4]], [[1, 2]]]
    assert table[1:].get(rows=[2]).tolist() == [[1, 2]]
    with pytest.raises(InvalidArgument, match="ids"):
        table.write([1, 1], torch.ones(2, 2))


def test_a_table_that_grows_trains_as_one_that_had_its_rows_from_the_start(client):
    results = []
    for rows in ROWS, 2 * ROWS:
        table = remote.Parameter("table", Normal((rows, WIDTH)), exists="replace", client=client)
        optimizer = torch.optim.Adagrad([table], lr=0.1, initial_accumulator_value=0.5)
        for step in range(4):
            if step == 2:
                table.resize(2 * ROWS)
            F.embedding(ids(step) * (1 + step // 2), table).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert table.shape == optimizer.state[table]["sum"].shape == (2 * ROWS, WIDTH)
        results.append([table.get(), optimizer.state_dict()["state"]])
    assert_close(*results, rtol=0, atol=0)


def test_a_write_or_a_resize_after_a_backward_pass_is_refused(client):
    table = remote.Parameter("table", torch.zeros(4, 2), client=client)
    F.embedding(torch.tensor([0]), table).sum().backward()
    for change in lambda: table.write([1], [[1, 1]]), lambda: table.resize(5):
        with pytest.raises(Conflict, match="zero_grad"):
            change()
    assert (table.shape, table.get().any()) == ((4, 2), False)
