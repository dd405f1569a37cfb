"""In the first epoch the last rank has the most batches, and in the second the first. One has none at all."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as distributed
from common import RESUMES, Recommender, compare, examples, placed, seed, weights
from torch.distributed.algorithms.join import Join

import lossd.client.torch as remote
from lossd.client import InvalidArgument

distributed.init_process_group("gloo")
RANK, WORLD_SIZE = distributed.get_rank(), distributed.get_world_size()
BATCHES = [[3, 5], [4, 0]] if WORLD_SIZE == 2 else [[0, 3, 5], [4, 1, 2]]


def train(case, way):
    seed()
    model = placed(Recommender(sparse=case == "sparse"), way, case)
    before, logged = weights(model), {}
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=case == "unused")
    # PyTorch leaves the optimizer state of a rank that has joined behind, so only one epoch can have any.
    momentum, epochs = (0.5, BATCHES[:1]) if case == "momentum" else (0, BATCHES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=momentum)
    if RESUMES:
        for each, state in zip([model, optimizer], torch.load(f"{case} {way}.pt"), strict=True):
            each.load_state_dict(state)
    for counts in epochs:
        with Join([ddp, remote.joinable(ddp)], divide_by_initial_world_size=case != "mean of the rest"):
            for step in range(3 if case == "sparse" else counts[RANK]):  # PyTorch cannot join with sparse gradients
                optimizer.zero_grad()
                for part in range(2 if case == "no_sync" else 1):
                    with ddp.no_sync() if case == "no_sync" and not part else contextlib.nullcontext():
                        with_users = case != "unused" or (step != 1 and (step + RANK) % 2 == 0)
                        ddp(examples(4, 100 * step + 10 * part + RANK), with_users).backward()
                if case == "momentum" and RANK == WORLD_SIZE - 1:  # which alone logs it, while the others go on to step
                    logged[f"norm {step}"] = model.items.weight.grad.norm(torch.inf)
                if case not in ("sparse", "momentum"):
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
                optimizer.step()
    if RANK == WORLD_SIZE - 1:
        torch.save([model.state_dict(), optimizer.state_dict()], f"{case} {way}.pt")
    distributed.barrier()
    return before, weights(model) | logged


for case in "momentum", "mean of the rest", "no_sync", "unused", "sparse":
    compare(functools.partial(train, case), case)
alone = distributed.new_subgroups(1)[0]
with pytest.raises(InvalidArgument, match="Give offload or Parameter the same process_group"):
    torch.nn.parallel.DistributedDataParallel(placed(Recommender(), "auto"), process_group=alone)(examples(1))
distributed.destroy_process_group()
