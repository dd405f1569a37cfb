"""Train a next-item model whose million-row table, both lookup and head, lives on the server.

The same model then trains in plain PyTorch. Each run has a process of its own, so that their peak memory can be
compared. Needs the extra `torch`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

import resource
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F

import lossd.client.torch as remote
from lossd.client import Normal, connect

ITEMS, WIDTH, BATCH, HISTORY, STEPS = 1_000_000, 32, 64, 4, 10
START = Normal((ITEMS, WIDTH), std=0.1, seed=0)  # the server draws it, so the remote worker never holds the table


def sessions():
    """Most start at one of a few popular items, and each item has one that follows it."""
    items = [(ITEMS ** torch.rand(BATCH) ** 3).long() - 1]
    for _ in range(HISTORY):
        items.append((7919 * items[-1] + 1) % ITEMS)
    return torch.stack(items[:-1], dim=1), items[-1]


def train(table):
    """The losses, and this process's peak memory in bytes."""
    torch.manual_seed(0)
    body = torch.nn.GRU(WIDTH, WIDTH, batch_first=True)
    optimizer, losses = torch.optim.Adam([*body.parameters(), table], lr=0.03), []
    for _ in range(STEPS):
        history, following = sessions()
        states, _ = body(F.embedding(history, table))
        loss = F.linear_cross_entropy(states[:, -1], table, following)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train_remotely():
    with connect(run="next-item") as client:
        table = remote.Parameter("items", START, exists="replace", client=client)
        results = train(table)
        print(f"the server holds {table.handle.nbytes / 1e6:.0f} MB: the table, its gradient and Adam's state")
        table.delete()
    return results


def train_locally():
    with connect(run="next-item") as client:  # only to start from the same values
        table = torch.from_numpy(client.get(client.put("items", START, exists="replace"))).requires_grad_()
        client.delete("items")
    return train(table)


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        ours, our_peak = processes.submit(train_remotely).result()
        theirs, their_peak = processes.submit(train_locally).result()

    print(f"{'':20}{'lossd':>10}{'PyTorch':>10}")
    for step, (served, local) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{f'loss at step {step}':20}{served:10.4f}{local:10.4f}")
    print(f"{'worker peak, MB':20}{our_peak / 1e6:10.0f}{their_peak / 1e6:10.0f}")
    # Longer runs drift apart, since PyTorch's float32 loss loses digits in a peaked softmax of a million terms.
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
