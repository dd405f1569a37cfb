"""A plain model, and the ways in which each script trains it."""

import sys

import torch
from torch import nn

import lossd.client.torch as remote
from lossd.client import connect

RESUMES = int(sys.argv[1] == "resume")
ROWS = 50
WAYS = "local", "auto", "server"  # with the tables left local, or offloaded with that `checkpoint`


class Recommender(nn.Module):
    def __init__(self, *, sparse=False):
        super().__init__()
        self.users = nn.Embedding(ROWS, 8, padding_idx=0, sparse=sparse)
        self.items = nn.EmbeddingBag(ROWS, 8, sparse=sparse)
        self.top = nn.Linear(8, 1)

    def forward(self, ids, with_users=True):
        hidden = self.items(ids) + (self.users(ids[:, 0]) if with_users else 0)
        return (self.top(hidden.sin()).float() - ids[:, 1:2] / 10).square().mean()


def seed():
    """A resumed job starts from other weights, so it matches only if it has loaded all of them."""
    torch.manual_seed(RESUMES)


def placed(model, way, case=""):
    if way == "local":
        return model
    return remote.offload(model, checkpoint=way, client=connect(run=f"{case} {way}", timeout=60))


def examples(count, stream=0):
    return torch.randint(ROWS, (count, 4), generator=torch.Generator().manual_seed(stream))


def weights(model):
    return {
        name: each.get() if isinstance(each, remote.Parameter) else each.detach().clone()
        for name, each in model.named_parameters()
    }


def compare(train, case="", ways=WAYS, tolerance=1e-5):
    """`train(way)` gives the weights after it. The tables must have moved by far more than the tolerance."""
    (before, expected), *others = map(train, ways)
    assert all((expected[name] - before[name]).abs().max() > 20 * tolerance for name in before if "weight" in name)
    for way, (_, found) in zip(ways[1:], others, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=f"{case}, {way}: {{}}".format)
    print("compared", case)
