"""The reference is a local table of just the rows that are looked up."""

import re
from pathlib import Path

import torch
from common import RESUMES
from torch import nn

import lossd.client.torch as remote

ROWS, WIDTH = 2**24, 64
IDS = torch.randint(ROWS, (200,), generator=torch.Generator().manual_seed(0)).unique()


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        model(rows[10 * step :][:100].view(-1, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


with torch.device("meta"):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 1))
remote.offload(model).to_empty(device="cpu")
model[1].reset_parameters()
if RESUMES:
    model.load_state_dict(torch.load("model.pt"))
    assert torch.equal(model[0].weight.get(rows=IDS), torch.load("rows.pt"))

before = model[0].weight.get(rows=IDS)
reference = nn.Sequential(nn.EmbeddingBag.from_pretrained(before.clone(), freeze=False), nn.Linear(WIDTH, 1))
reference[1].load_state_dict(model[1].state_dict())
train(model, IDS)
train(reference, torch.arange(len(IDS)))
after = model[0].weight.get(rows=IDS)
assert (after - before).abs().max() > 1e-4
torch.testing.assert_close(after, reference[0].weight.data, rtol=0, atol=1e-6)
if not RESUMES:
    torch.save(model.state_dict(), "model.pt")
    torch.save(after, "rows.pt")

peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
assert peak < 1e9
print(f"compared, with a peak of {peak / 1e6:.0f} MB")
