"""A plain PyTorch model with two tables, to train with them offloaded and left local."""

import torch
from torch import nn

import lossd.client.torch as remote

ROWS, WIDTH = 13, 4
EXACT = {"rtol": 1e-9, "atol": 1e-11}  # of float64


class Recommender(nn.Module):
    def __init__(self, *, sparse=False, dtype=torch.float64):
        super().__init__()
        self.users = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=sparse, dtype=dtype)
        self.items = nn.EmbeddingBag(ROWS, WIDTH, sparse=sparse, dtype=dtype)
        self.top = nn.Linear(WIDTH, 1, dtype=dtype)

    def forward(self, ids, *, with_users=True):
        hidden = self.items(ids) + (self.users(ids[:, 0]) if with_users else 0)
        return (self.top(hidden.sin()) - 3).square().mean()


def new_model(client=None, seed=0, *, sparse=False, dtype=torch.float64, **options):
    torch.manual_seed(seed)
    model = Recommender(sparse=sparse, dtype=dtype)
    return remote.offload(model, client=client, **options) if client else model


def ids(step, rank=0):
    return torch.randint(ROWS, (5, 3), generator=torch.Generator().manual_seed(10 * step + rank))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(ids(step)).backward()
        optimizer.step()


def values(model):
    """Without `state_dict`, which some tests are about."""
    return {
        name: each.get() if isinstance(each, remote.Parameter) else each.detach().clone()
        for name, each in model.named_parameters()
    }


def assert_alike(script, client, tolerance=EXACT, **options):
    """`script(model)` changes the tables, and gives the same result and weights whether or not they are offloaded."""
    ours, theirs = new_model(client, **options), new_model(**options)
    before = values(theirs)
    torch.testing.assert_close(script(ours), script(theirs), **tolerance)
    assert not torch.equal(before["items.weight"], theirs.items.weight)
    torch.testing.assert_close(values(ours), values(theirs), **tolerance)
