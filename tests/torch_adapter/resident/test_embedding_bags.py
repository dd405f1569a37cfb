"""remote.embedding_bags, on resident tables, local ones and both."""

import secrets

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.features import as_leaves, random_call, random_tables
from support.tables import tidy_client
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


def as_tensors(given):
    return tuple(map(torch.from_numpy, given)) if isinstance(given, tuple) else torch.from_numpy(given)


def each_by_itself(inputs, tables, mode, padding_idx):
    parts = []
    for given, table, own_mode, padding in zip(inputs, tables, mode, padding_idx, strict=True):
        ids, offsets, weights = (*given, None)[:3] if isinstance(given, tuple) else (given, None, None)
        parts.append(
            F.embedding_bag(ids, table, offsets, mode=own_mode, per_sample_weights=weights, padding_idx=padding)
        )
    return torch.cat(parts, 1)


@pytest.mark.parametrize("look_up", [remote.embedding_bags, each_by_itself])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_travel_once_are_pooled_and_summed_here(tcp_server, look_up, seed):
    rng, shapes = np.random.default_rng(seed), [(4, 48), (9000, 48), (40, 48 if seed % 2 else 7)]
    arrays, call = random_tables(rng, shapes), random_call(rng, shapes, 700, longest=80 if seed == 3 else 5)
    leaves, upstream = as_leaves(arrays), torch.randn(700, 144 + shapes[2][1])
    (expected := call.in_torch(leaves)).backward(upstream.double())
    with tidy_client(tcp_server.address, secrets.token_hex(4)) as client:
        tables = [remote.Parameter(str(number), each, client=client) for number, each in enumerate(arrays)]
        pooled = look_up(**call._replace(inputs=list(map(as_tensors, call.inputs))).arguments(tables))
        pooled.backward(upstream)
        torch.optim.SGD(tables, lr=1).step()
        assert_close(pooled, expected.float(), rtol=1e-5, atol=1e-4)
        for table, leaf in zip(tables, leaves, strict=True):
            assert_close(table.get(), (leaf - leaf.grad).float(), rtol=1e-5, atol=1e-4)


def test_a_hot_row_is_summed_here_as_exactly_as_pairwise(tcp_server):
    threads = torch.get_num_threads()
    with tidy_client(tcp_server.address, secrets.token_hex(4)) as client:
        table = remote.Parameter("t", torch.zeros(2, 4), client=client)
        F.embedding(torch.ones(300_001, dtype=torch.int64), table).backward(torch.full((300_001, 4), 0.1))
        torch.optim.SGD([table], lr=1).step()
        assert_close(table.get()[1], torch.full((4,), -30000.1))
    assert torch.get_num_threads() == threads


def test_a_lookup_whose_rows_were_dropped_since_is_refused_in_its_backward_pass(client):
    (table, _), ids = new_tables(client, (0,)), torch.tensor([5])
    rows = F.embedding(ids, table)
    table.resize(3)
    with pytest.raises(InvalidArgument, match="is 5"):
        rows.sum().backward()
