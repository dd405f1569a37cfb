"""A torchrun job that saves every few steps, and goes on from its last save. Its batches do not depend on its size.

Arguments: its folder, and shards for each host. A file hold-N in the folder makes it wait before step N.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn

import lossd.client.torch as remote
from lossd.client import Normal, TooLarge

ROWS, WIDTH, LIMIT = 600_000, 64, 2**27  # the table has 146 MiB, and each server 128
STEPS, SAVE_EVERY, BATCH = 12, 4, 64

folder, per_node = Path(sys.argv[1]), int(sys.argv[2])
distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
client = remote.start_shards(run="job", per_node=per_node, memory_limit=LIMIT, state_dir=folder / "state")
with contextlib.suppress(TooLarge):
    client.put(f"a whole table for each shard {rank}", Normal((ROWS * ranks * per_node, WIDTH)))
    sys.exit("a server can hold the whole table")

torch.manual_seed(0)
with torch.device("meta"):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 1))
remote.offload(model, client=client, checkpoint="server").to_empty(device="cpu")
model[1].reset_parameters()
optimizer = remote.RowWiseAdagrad(model.parameters(), lr=0.1)

first = 0
if (last := folder / "last.pt").exists():
    first, model_state, optimizer_state = torch.load(last)
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
ddp = nn.parallel.DistributedDataParallel(model)
if not rank:
    with (folder / "starts").open("a") as starts:
        print(first, client.address.removeprefix("shards="), file=starts)

for step in range(first, STEPS):
    if (hold := folder / f"hold-{step}").exists():
        distributed.barrier()
        if rank == ranks - 1:
            hold.write_text(str(os.getpid()))
        signal.pause()
    generator = torch.Generator().manual_seed(step)
    ids = (torch.rand(BATCH, 20, generator=generator) ** 4 * ROWS).long()  # the first rows are frequent
    labels = torch.rand(BATCH, 1, generator=generator)
    nn.functional.mse_loss(ddp(ids[rank::ranks]), labels[rank::ranks]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if not rank and (step + 1) % SAVE_EVERY == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), folder / "next.pt")
        (folder / "next.pt").replace(last)
        torch.save([model[0].weight.get(), model[1].weight.data], folder / f"weights-{step + 1}.pt")
distributed.destroy_process_group()
