"""The heads' losses under autograd, on resident heads and on those that are sent along."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import references
from torch.testing import assert_close

import lossd.client.torch as remote
from lossd.client import InvalidArgument

CLASSES, WIDTH, POSITIONS = 90, 48, (4, 20)  # enough for the products to be saved
MARGINS = {"cosine": True, "logit_scale": 8, "angular_margin": 0.5, "margin": 0.1}
NEGATIVES = {"none": None, "shared": (30,), "own": (*POSITIONS, 5)}


def served(client, negatives, *arguments, **options):
    if negatives is None:
        return remote.linear_cross_entropy(*arguments, client=client, **options)
    return remote.sampled_cross_entropy(*arguments, negatives, negatives / 50, client=client, **options)


def local(negatives, *arguments, **options):
    if negatives is None:
        return references.linear_cross_entropy(*arguments, **options)["output"]
    return references.sampled_cross_entropy(*arguments, negatives, log_q=negatives / 50, **options)["output"]


def train(loss_of, parameter, shape, reduction, options):
    """A table that is both the lookup and the head, with two micro-batches a step."""
    torch.manual_seed(0)
    table, body = parameter("table", torch.randn(CLASSES, WIDTH).double() / 3), torch.randn(WIDTH, WIDTH).double() / 7
    bias = {} if options else {"linear_bias": parameter("bias", torch.randn(CLASSES).double())}
    optimizer = torch.optim.Adagrad([table, body.requires_grad_(), *bias.values()], initial_accumulator_value=0.1)
    for _ in range(2):
        losses = []
        for _ in range(2):
            ids, target = torch.randint(CLASSES, (2, *POSITIONS))
            target[0, :3], negatives = -100, shape and torch.randint(CLASSES, shape)
            hidden = F.embedding(ids, table) @ body
            losses.append(loss_of(negatives, hidden, table, target, reduction=reduction, **bias, **options))
        for loss in losses:
            loss.backward(torch.rand_like(loss))
        optimizer.step()
        optimizer.zero_grad()
    return (
        losses,
        body,
        [each.get() if isinstance(each, remote.Parameter) else each for each in (table, *bias.values())],
    )


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize(("reduction", "options"), [("mean", {}), ("none", {}), ("sum", MARGINS)])
@pytest.mark.parametrize("negatives", NEGATIVES)
def test_a_tied_table_trains_as_it_does_locally(client, negatives, reduction, options, is_resident):
    def leaf(name, values):
        return values.requires_grad_()

    parameter = functools.partial(remote.Parameter, client=client) if is_resident else leaf
    ours = train(functools.partial(served, client), parameter, NEGATIVES[negatives], reduction, options)
    assert_close(ours, train(local, leaf, NEGATIVES[negatives], reduction, options))


@pytest.mark.parametrize("negatives", ["shared", "own"])
def test_a_sampled_head_needs_no_dense_gradient(client, negatives):
    table = remote.Parameter("table", torch.randn(50_000, 8), client=client)
    optimizer, before = remote.RowWiseAdagrad([table], lr=0.1), table.get()
    ids, target = torch.randint(50_000, (2, *POSITIONS))
    drawn = torch.randint(50_000, NEGATIVES[negatives])
    remote.sampled_cross_entropy(F.embedding(ids, table) / 8, table, target, drawn).backward()
    optimizer.step()
    changed = (table.get() != before).any(dim=1).nonzero().flatten()
    assert_close(changed, torch.cat([ids.flatten(), target.flatten(), drawn.flatten()]).unique())
    assert client.list_parameters()["table"].nbytes < 1.2 * before.nbytes


def test_a_sparse_gradient_of_a_local_head(client):
    head, negatives = torch.randn(9, 3, requires_grad=True), torch.tensor([7, 2, 7])
    remote.sampled_cross_entropy(torch.randn(2, 3), head, [4, 2], negatives, sparse=True, client=client).backward()
    assert head.grad.coalesce().indices().tolist() == [[2, 4, 7]]


def test_a_head_that_is_sent_along_is_sent_once_for_a_reduced_loss(client, calls):
    hidden, head = torch.randn(5, 3, requires_grad=True), torch.randn(9, 3, requires_grad=True)
    target = torch.tensor([0, -100, 3, 8, 1])
    for reduction, expected in ("mean", 1), ("none", 2):
        loss = remote.linear_cross_entropy(hidden, head, target, reduction=reduction, client=client)
        gradients = torch.autograd.grad(loss.sum() * torch.inf, [hidden, head])
        assert calls() == expected
        assert not gradients[0][1].any()
        assert not gradients[1].isfinite().any()


def test_in_float16_only_the_gradient_of_a_zero_row_is_kept_from_overflowing(client):
    hidden, head = (torch.tensor([[0, 0], [1, 2.0]], dtype=torch.float16, requires_grad=True) for _ in range(2))
    head.data[1, 0] = -1
    loss = remote.linear_cross_entropy(hidden, head, [1, 0], cosine=True, client=client)
    assert all(each.isfinite().all() for each in torch.autograd.grad(loss, [hidden, head], retain_graph=True))
    assert torch.autograd.grad(loss * torch.inf, hidden)[0].isfinite().tolist() == [[True, True], [False, False]]


def test_log_q_gets_no_gradient(client):
    with pytest.raises(InvalidArgument, match="log_q requires a gradient, but gets none"):
        remote.sampled_cross_entropy([[1.0]], [[1.0]], [0], [0], torch.zeros(1, requires_grad=True), client=client)
