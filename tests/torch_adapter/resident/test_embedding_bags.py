"""remote.embedding_bags, on resident tables, local ones and both."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import Conflict, InvalidArgument

SHAPES = (6, 3), (5, 2)
IDS, OFFSETS = torch.tensor([[0, 2], [2, 2], [5, 1]]), torch.tensor([0, 0, 3])
FLAT = torch.tensor([4, 0, 4, 1], dtype=torch.int32)


def new_tables(client=None, resident=()):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in SHAPES]
    return [
        remote.Parameter(f"t{number}", each, client=client) if number in resident else each.requires_grad_()
        for number, each in enumerate(values)
    ]


def all_at_once(tables, weights):
    inputs = [IDS, (FLAT, OFFSETS, weights), IDS.tolist()]
    return remote.embedding_bags(inputs, [*tables, tables[0]], ["mean", "sum", "max"], [2, None, None])


def one_by_one(tables, weights):
    first = F.embedding_bag(IDS, tables[0], mode="mean", padding_idx=2)
    second = F.embedding_bag(FLAT.long(), tables[1], OFFSETS, mode="sum", per_sample_weights=weights)
    return torch.cat([first, second, F.embedding_bag(IDS, tables[0], mode="max")], 1)


def train(tables, look_up):
    weights = torch.tensor([1.0, -2, 0.5, 3], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([*tables, weights], lr=0.1, momentum=0.5)
    for _ in range(3):
        for _ in range(2):
            (pooled := look_up(tables, weights)).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(tables, 2.0)
        optimizer.step()
        optimizer.zero_grad()
    return pooled, weights


@pytest.mark.parametrize("resident", [(0, 1), (1,), ()])
def test_it_trains_as_a_bag_for_each_feature_does(client, resident):
    assert_close(train(new_tables(client, resident), all_at_once), train(new_tables(), one_by_one))


@pytest.mark.parametrize("resident", [(0, 1), (1,), ()])
def test_bad_input_is_named(client, resident):
    tables = new_tables(client, resident)
    with pytest.raises(InvalidArgument, match=r"in feature 1, ids\[2, 0\] is 5, .* its table has 5 rows"):
        remote.embedding_bags([IDS, IDS], tables)
    with pytest.raises(InvalidArgument, match="feature 1 has 2 bags, but feature 0 has 3"):
        remote.embedding_bags([IDS, IDS[:2]], tables)


def test_a_frozen_table_is_left_alone_and_the_result_follows_the_type_of_the_tables(client):
    module = torch.nn.ParameterList(new_tables(client, (0, 1))).to(torch.bfloat16)
    module[1].requires_grad_(False)
    before, optimizer = [each.get() for each in module], torch.optim.SGD(module.parameters(), lr=1)
    pooled = remote.embedding_bags([IDS[:1, :1]] * 2, module)
    assert pooled.dtype == torch.bfloat16
    pooled.sum().backward(retain_graph=True)
    optimizer.step()
    assert [(old - each.get()).sum().item() for old, each in zip(before, module, strict=True)] == pytest.approx([3, 0])
    with pytest.raises(Conflict, match="stepped between forward and backward"):
        pooled.sum().backward()


def test_frozen_and_trainable_16_bit_tables_go_together(client):
    local = torch.randn(2, 5, 3).half()
    tables = [remote.Parameter(str(n), each, requires_grad=bool(n), client=client) for n, each in enumerate(local)]
    pooled = remote.embedding_bags([torch.tensor([[4]])] * 2, tables)
    assert torch.equal(pooled, local[:, 4].reshape(1, 6).float())
