"""A model with a tied table and head, trained both with PyTorch alone and with those on a server."""

import torch
import torch.nn.functional as F

import lossd.client.torch as remote

ITEMS, WIDTH, STEPS = 23, 6, 50

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.2}),
    "sgd with momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    "nesterov": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    "adam": (torch.optim.Adam, {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.01, "amsgrad": True}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "weight_decay": 0.1}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.2, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    "sparse adam": (torch.optim.SparseAdam, {"lr": 0.02, "eps": 1e-3}),
}


def batch(step, part, rank=0):
    """A rank has no rows at all now and then."""
    generator, rows = torch.Generator().manual_seed(1000 * step + 10 * part + rank), 0 if rank and step % 7 == 3 else 5
    return torch.randint(ITEMS, (rows, 3), generator=generator), torch.randint(ITEMS, (rows,), generator=generator)


class Model:
    """Without a client it is all local. SparseAdam takes no head's gradient, so there the head is not tied."""

    def __init__(self, kind, options, client=None, dtype=torch.float64, wrap=lambda body: body, exists="error"):
        torch.manual_seed(0)
        self.is_sparse, self.ops = kind is torch.optim.SparseAdam, remote if client else F
        self.body = torch.nn.Linear(WIDTH, WIDTH, dtype=dtype)
        self.wrapped = wrap(self.body)
        shapes = {"table": (ITEMS, WIDTH)} | ({"head": (ITEMS, WIDTH)} if self.is_sparse else {}) | {"bias": (ITEMS,)}
        initial = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
        self.big = {
            name: remote.Parameter(name, value, client=client, exists=exists) if client else value.requires_grad_()
            for name, value in initial.items()
        }
        table, *others = self.big.values()
        dense_kind, dense_options = OPTIMIZERS["adamw"] if self.is_sparse else (kind, options)
        if client:
            first = {"params": [table], "algorithm": kind, **options} if self.is_sparse else table
            self.optimizers = [remote.Optimizer(dense_kind(self.body.parameters(), **dense_options), [first, *others])]
        else:
            self.optimizers = [
                kind([table], **options),
                dense_kind([*self.body.parameters(), *others], **dense_options),
            ]
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.98) for each in self.optimizers]

    def loss(self, history, target):
        table = self.big["table"]
        looked_up = self.ops.embedding_bag(history, table, sparse=self.is_sparse)
        hidden = self.wrapped(looked_up + self.ops.embedding(history[:, 0], table, sparse=self.is_sparse)).tanh()
        head = self.big.get("head", table)
        return self.ops.linear_cross_entropy(hidden, head, target, linear_bias=self.big["bias"], reduction="sum") / 10

    def clip(self, most):
        if self.ops is remote:
            return self.optimizers[0].clip_grad_norm_(most)
        grads = [each.grad for each in (*self.body.parameters(), *self.big.values())]
        norm = torch.nn.utils.get_total_norm([grad.to_dense() for grad in grads])
        for grad in grads:
            grad.mul_(min(1, most / (norm + 1e-6)))
        return norm

    def train(self, steps, ranks=(0,)):
        """Two micro-batches a step, of each of `ranks`, whose mean gradient is clipped. Returns its norms."""
        norms = []
        for step in steps:
            for part in range(2):
                for rank in ranks:
                    (self.loss(*batch(step, part, rank)) / len(ranks)).backward()
            norms.append(float(self.clip(1.0)))
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        return norms

    def values(self):
        big = {name: each.get() if self.ops is remote else each.detach() for name, each in self.big.items()}
        return big | self.body.state_dict()
