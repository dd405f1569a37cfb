"""Resident heads through the adapter over TCP, against PyTorch in process on the same cores, and faiss beside top-k."""

import argparse
import functools

import faiss
import torch
import torch.nn.functional as F
from harness import (
    alternate,
    check_equal,
    compare_steps,
    compiled,
    latency,
    lossd_server,
    print_against_best,
    print_comparison,
    print_heading,
)

import lossd.client.torch as remote
from lossd.client import Normal, connect


def problem(rows, width, classes):
    torch.manual_seed(0)
    hidden = torch.randn(rows, width, requires_grad=True)
    return hidden, torch.randn(classes, width) / width**0.5, torch.randint(classes, (rows,))


def sampled(client, rows, width, classes, count, *, are_shared):
    hidden, weight, target = problem(rows, width, classes)
    negatives = torch.randint(classes, (count,) if are_shared else (rows, count))
    ids = torch.cat([target, negatives]) if are_shared else torch.column_stack([target, negatives])

    def loss_of(picked):
        if are_shared:
            own, others = (hidden * picked[:rows]).sum(1), hidden @ picked[rows:].T
        else:
            own, others = (picked @ hidden[:, :, None])[:, :, 0].split([1, count], dim=1)
        others = others.masked_fill(negatives == target[:, None], -torch.inf)
        return (torch.logaddexp(own.flatten(), others.logsumexp(1)) - own.flatten()).mean()

    def theirs(loss, table, sparse):
        return loss(F.embedding(ids, table, sparse=sparse))

    peers = {
        f"{name}, {'sparse' if sparse else 'dense and fused'}": (
            functools.partial(theirs, loss, sparse=sparse),
            {} if sparse else {"fused": True},
        )
        for name, loss in {"PyTorch eager": loss_of, "`torch.compile`": compiled(loss_of)}.items()
        for sparse in (True, False)
    }
    ours = functools.partial(remote.sampled_cross_entropy, hidden, target=target, negatives=negatives)
    drawn = f"{count} shared negatives" if are_shared else f"{count} negatives each"
    work = f"an Adagrad step, {rows} positions with {drawn}, {classes:,}×{width}"
    compare_steps(client, work, weight, ours, peers, torch.optim.Adagrad, lr=0.01, initial_accumulator_value=1e-6)


own_negatives = functools.partial(sampled, are_shared=False)
shared_negatives = functools.partial(sampled, are_shared=True)


def growth(client, rows, width, count, few, many):
    """The same sampled step on more classes. Its peer is the step on fewer."""
    hidden = torch.randn(rows, width, requires_grad=True)
    tables = [remote.Parameter(f"of {n}", Normal((n, width), std=0.1), client=client) for n in (many, few)]

    def stepper(table):
        optimizer = remote.RowWiseAdagrad([table])
        target, negatives = torch.randint(len(table), (rows,)), torch.randint(len(table), (rows, count))

        def step():
            remote.sampled_cross_entropy(hidden, table, target, negatives).backward()
            optimizer.step()
            optimizer.zero_grad()

        return functools.partial(latency, step)

    work = f"a row-wise Adagrad step, {rows} positions with {count} negatives each, {many:,}×{width}"
    times = alternate(*map(stepper, tables), rounds=3)
    print_comparison(work, f"lossd on {few:,}", *times)
    for table in tables:
        table.delete()


@torch.no_grad()
def top_k(client, rows, width, classes, *ks):
    hidden, weight, _ = problem(rows, width, classes)
    head, index = remote.Parameter("head", weight, exists="replace", client=client), faiss.IndexFlatIP(width)
    index.add(weight.numpy())
    for k in ks:

        def ours(k=k):
            return remote.call("linear_top_k", input=hidden, linear_weight=head, k=k, outputs="indices")

        def plain(k=k):
            return (hidden @ weight.T).topk(k)

        search = functools.partial(index.search, hidden.detach().numpy(), k)
        check_equal([ours()[0]] * 2, [plain()[0], search()[0]])
        mine, *others = alternate(*[functools.partial(latency, each) for each in (ours, plain, search)], rounds=3)
        for peer, times in zip(["PyTorch eager", "faiss, flat"], others, strict=True):
            print_comparison(f"top {k} of {rows}×{width} by {classes:,}", peer, mine, times)
    head.delete()


def trained(client, rows, width, classes):
    hidden, weight, target = problem(rows, width, classes)

    def plain(head):
        return F.cross_entropy(F.linear(hidden, head), target)

    fused = {"fused": True}
    peers = {"PyTorch eager, fused": (plain, fused), "`torch.compile`, fused": (compiled(plain), fused)}
    ours = functools.partial(remote.linear_cross_entropy, hidden, target=target)
    work = f"an AdamW step of a full head, {rows}×{width} by {classes:,}"
    compare_steps(client, work, weight, ours, peers, torch.optim.AdamW, lr=1e-3)


def frozen(client, rows, width, classes):
    hidden, weight, target = problem(rows, width, classes)
    head = remote.Parameter("head", weight, requires_grad=False, exists="replace", client=client)

    def with_gradient(loss_of):
        return (loss := loss_of()).detach(), *torch.autograd.grad(loss, hidden)

    def plain():
        return F.cross_entropy(F.linear(hidden, weight), target, reduction="sum")

    def chunked():
        options = torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden, weight, target, reduction="sum", options=options)

    peers = {"PyTorch eager": plain, "`torch.compile`": compiled(plain), "PyTorch chunked": chunked}
    ours = functools.partial(remote.linear_cross_entropy, hidden, head, target, reduction="sum")
    check_equal(with_gradient(ours), with_gradient(plain))
    calls = [functools.partial(with_gradient, each) for each in (ours, *peers.values())]
    mine, *others = alternate(*[functools.partial(latency, call) for call in calls], rounds=3)
    print_against_best(f"a frozen head, {rows}×{width} by {classes:,}", mine, dict(zip(peers, others, strict=True)))
    head.delete()


# The sizes of each kind of work, and those nearby.
CASES = {
    "own": (own_negatives, [(4096, 64, 1_000_000, 128)], [(3000, 48, 700_000, 200), (6000, 100, 1_500_000, 64)]),
    "shared": (
        shared_negatives,
        [(4096, 64, 1_000_000, 8192)],
        [(3000, 48, 700_000, 5000), (2048, 100, 1_500_000, 12000)],
    ),
    "growth": (growth, [(4096, 32, 128, 1_000_000, 10_000_000)], []),
    "top-k": (top_k, [(256, 32, 500_000, 10, 100, 1000)], [(100, 64, 800_000, 20, 500), (500, 48, 200_000, 20, 500)]),
    "trained": (trained, [(1024, 128, 100_000)], [(700, 96, 130_000), (1500, 192, 50_257)]),
    "frozen": (frozen, [(2048, 128, 100_000)], [(1500, 96, 130_000), (1024, 768, 50_257)]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--nearby", action="store_true", help="other shapes")
    arguments = parser.parse_args()
    print_heading("Work", "Peer", "lossd", "Peer's time", "Ratio (range over rounds)")
    with lossd_server("tcp") as (address, _), connect(address) as client:
        for kind in arguments.kinds or CASES:
            case, headline, nearby = CASES[kind]
            for sizes in nearby if arguments.nearby else headline:
                case(client, *sizes)
