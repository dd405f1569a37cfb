"""Train a DLRM-style click model whose 26 tables live on the server, step for step with plain PyTorch.

Needs the extra `torch`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import lossd.client.torch as remote
from lossd.cli.tables import MULTI_HOT, batches, capped
from lossd.client import connect

ROWS, WIDTH, DENSE, BATCH, STEPS = capped(100_000), 16, 13, 256, 40


class Dlrm(nn.Module):
    """The dot products of all pairs among the pooled features and the dense ones decide on a click."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="mean", sparse=True) for rows in ROWS)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.Tanh(), nn.Linear(32, WIDTH))
        self.pairs = torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, offset=1)
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], 64), nn.Tanh(), nn.Linear(64, 1))

    def pool(self, ids):
        return torch.cat([table(bags) for table, bags in zip(self.tables, ids, strict=True)], dim=1)

    def forward(self, dense, ids):
        dense = self.bottom(dense)
        features = torch.cat([dense, self.pool(ids)], dim=1).unflatten(1, (-1, WIDTH))
        products = (features @ features.mT)[:, *self.pairs]
        return self.top(torch.cat([dense, products], dim=1))[:, 0]


def clicks():
    """They depend on a dense feature, and on the ids of two small tables."""
    generator = torch.Generator().manual_seed(0)
    for arrays in batches(BATCH, ROWS, MULTI_HOT):
        dense, ids = torch.randn(BATCH, DENSE, generator=generator), list(map(torch.from_numpy, arrays))
        odds = dense[:, 0] + 3 * (ids[5][:, 0] % 2) - 3 * (ids[8][:, 0] % 2)
        yield dense, ids, torch.bernoulli(odds.sigmoid(), generator=generator)


def train(model):
    dense_parameters = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = (
        remote.RowWiseAdagrad(model.tables.parameters(), lr=0.05, eps=1e-4),
        torch.optim.SGD(dense_parameters, lr=0.5),
    )
    for dense, ids, clicked in itertools.islice(clicks(), STEPS):
        loss = F.binary_cross_entropy_with_logits(model(dense, ids), clicked)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield loss.item()


torch.manual_seed(0)
local = Dlrm()
with connect(run="dlrm") as client:
    served = remote.offload(copy.deepcopy(local), exists="replace", client=client)
    # That alone would do. This looks all 26 features up in one call, where the modules make one each.
    served.pool = lambda ids: remote.embedding_bags(ids, list(served.tables.parameters()), mode="mean")

    print(f"{'':16}{'lossd':>10}{'PyTorch':>10}")
    for step, (ours, theirs) in enumerate(zip(train(served), train(local), strict=True), 1):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
        if step == 1 or step % 5 == 0:
            print(f"{f'loss at step {step}':16}{ours:10.4f}{theirs:10.4f}")
    torch.testing.assert_close(served.state_dict(), local.state_dict(), rtol=0, atol=1e-4)
    for table in served.tables.parameters():
        table.delete()
