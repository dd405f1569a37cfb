"""Train SASRec with sampled negatives on one resident table, which is both its item embedding and its head.

    python examples/sasrec.py                            # on synthetic histories
    python examples/sasrec.py ml-100k/u.data --epochs 40  # or a MovieLens ratings.dat or ratings.csv

The same model then trains in plain PyTorch. Each user's last item is held out, and ranked among all that they have not
seen. Needs the extra `torch`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lossd.client.torch as remote
from lossd.client import connect

WIDTH, LENGTH, BATCH, NEGATIVES, K = 48, 40, 128, 256, 10
PADDING = 0  # items count from 1


def read_histories(path):
    """Each user's items in the order of time, from lines of user, item, rating and time."""
    with path.open(encoding="utf-8-sig") as file:
        lines = (re.sub("::|,", " ", line) for line in file if line[:1].isdigit())  # which a header does not start with
        users, items, times = np.loadtxt(lines, usecols=(0, 1, 3), ndmin=2, unpack=True)
    order = np.lexsort([times, users])
    items = 1 + np.unique(items, return_inverse=True)[1][order]
    histories = [each for each in np.split(items, 1 + np.flatnonzero(np.diff(users[order]))) if len(each) > 2]
    if not histories or max(map(np.max, histories)) < K:
        raise ValueError(f"it needs {K} items, and a user with three ratings")
    return histories


def synthetic_histories(users=512, items=400):
    """Each item is mostly followed by one of three others."""
    rng = np.random.default_rng(0)
    followers, steps = rng.integers(items, size=(items, 3)), [rng.integers(items, size=users)]
    for _ in range(LENGTH):
        usual = followers[steps[-1], rng.integers(3, size=users)]
        steps.append(np.where(rng.random(users) < 0.9, usual, rng.integers(items, size=users)))
    return [1 + each[: rng.integers(10, LENGTH)] for each in np.column_stack(steps)]


def latest(histories, length):
    """Padded at the end, where causal attention never looks."""
    rows = [np.pad(each[-length:], (0, max(0, length - len(each)))) for each in histories]
    return torch.from_numpy(np.stack(rows))


class SasRec(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items = nn.Embedding(1 + items, WIDTH, padding_idx=PADDING, sparse=True)
        nn.init.normal_(self.items.weight, std=0.05)
        self.positions = nn.Parameter(0.05 * torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, 0.2, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)

    def forward(self, ids):
        states = F.dropout(WIDTH**0.5 * self.items(ids) + self.positions, 0.2, self.training)
        return self.encoder(states, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)


def served_loss(hidden, table, target, negatives, log_q):
    return remote.sampled_cross_entropy(hidden, table, target, negatives, log_q, ignore_index=PADDING)


def local_loss(hidden, table, target, negatives, log_q):
    hidden, target = hidden[target != PADDING], target[target != PADDING]
    own = (hidden * F.embedding(target, table, sparse=True)).sum(1, keepdim=True)
    others = hidden @ F.embedding(negatives, table, sparse=True).T - log_q
    logits = torch.cat([own, others.masked_fill(negatives == target[:, None], -torch.inf)], dim=1)
    return F.cross_entropy(logits, torch.zeros_like(target))


def served_best(hidden, table, seen):
    return remote.call("linear_top_k", input=hidden, linear_weight=table, k=K, exclude=seen, outputs="indices")[1]


def local_best(hidden, table, seen):
    return (hidden @ table.T).scatter(1, seen, -torch.inf).topk(K).indices


def train(model, histories, epochs, loss_of):
    """Yields each epoch's mean loss. Negatives are drawn by popularity, which `log_q` corrects for."""
    table, windows = model.items.weight, latest(histories, LENGTH + 1)
    counts = torch.from_numpy(np.bincount(np.concatenate(histories), minlength=len(table))).float()
    others = [each for each in model.parameters() if each is not table]
    optimizers = torch.optim.SparseAdam([table], lr=0.005), torch.optim.Adam(others, lr=0.005)
    model.train()
    for _ in range(epochs):
        losses = []
        for batch in windows[torch.randperm(len(windows))].split(BATCH):
            negatives = torch.multinomial(counts, NEGATIVES, replacement=True)
            log_q = (NEGATIVES * counts[negatives] / counts.sum()).log()
            loss = loss_of(model(batch[:, :-1]), table, batch[:, 1:], negatives, log_q)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        yield np.mean(losses)


@torch.no_grad()
def evaluate(model, histories, held_out, best_of):
    model.eval()
    hits = []
    for start in range(0, len(histories), BATCH):
        batch = histories[start : start + BATCH]
        ids, seen = latest(batch, LENGTH), latest(batch, 1 + max(map(len, batch)))  # so the padding is among them
        hidden = model(ids)[torch.arange(len(ids)), (ids != PADDING).sum(1) - 1]
        hits.append(best_of(hidden, model.items.weight, seen) == held_out[start : start + BATCH, None])
    hits = torch.cat(hits).float().mean(0)
    return {f"recall at {K}": hits.sum().item(), f"NDCG at {K}": (hits / torch.arange(2, K + 2).log2()).sum().item()}


def run(histories, epochs, client=None):
    torch.manual_seed(0)
    model = SasRec(items=max(map(np.max, histories)))
    if client:
        remote.offload(model, exists="replace", client=client)
    loss_of, best_of = (served_loss, served_best) if client else (local_loss, local_best)
    earlier, last = [each[:-1] for each in histories], torch.tensor([each[-1] for each in histories])
    losses = list(train(model, earlier, epochs, loss_of))
    results = {"first epoch's loss": losses[0], "last epoch's loss": losses[-1]}
    results |= evaluate(model, earlier, last, best_of)
    if client:
        model.items.weight.delete()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="MovieLens's u.data, ratings.dat or ratings.csv")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        histories = read_histories(arguments.ratings) if arguments.ratings else synthetic_histories()
    except (OSError, ValueError) as error:
        parser.error(f"cannot read ratings from {arguments.ratings}: {error}")
    print(f"{len(histories):,} users, {max(map(np.max, histories)):,} items, {arguments.epochs} epochs", flush=True)
    with connect(run="sasrec") as client:
        ours, theirs = run(histories, arguments.epochs, client), run(histories, arguments.epochs)

    print(f"{'':20}{'lossd':>10}{'PyTorch':>10}")
    for name in ours:
        print(f"{name:20}{ours[name]:10.4f}{theirs[name]:10.4f}")
    # Rounding grows over many steps, and may move an item across the tenth place.
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=5e-3, check_dtype=False)
