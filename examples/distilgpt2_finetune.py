"""Fine-tune distilgpt2 on Python's language reference, with its tied embedding and head on the server.

A copy trains beside it in plain PyTorch, and the two must agree at every step.
Needs the extra `examples`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

import copy
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import lossd.client.torch as remote
from lossd.client import connect

MODEL, STEPS, BATCH, LENGTH, RATE = "distilbert/distilgpt2", 6, 2, 64, 1e-4

text = " ".join(topics["types"].split())
size = (STEPS + 1) * BATCH * (LENGTH + 1)
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", truncation=True, max_length=size).input_ids
held_out, *batches = tokens.view(BATCH, STEPS + 1, LENGTH + 1).unbind(1)


def served_loss(batch):
    hidden = body(inputs_embeds=remote.embedding(batch[:, :-1], head)).last_hidden_state
    return remote.linear_cross_entropy(hidden, head, batch[:, 1:])


def local_loss(batch):
    return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())


def step(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def report(label, served, local):
    print(f"{label:16} loss {served:.4f} (PyTorch {local:.4f})")
    assert math.isclose(served, local, rel_tol=1e-4)
    return served


@torch.no_grad()
def evaluate(label):
    return report(label, served_loss(held_out).item(), local_loss(held_out).item())


model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # without dropout, so that the runs can be compared
local_optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)

with connect(run="distilgpt2") as client:
    body = copy.deepcopy(model.transformer)
    head = remote.Parameter("wte", body.wte.weight, exists="replace", client=client)
    del body.wte
    served_optimizer = remote.Optimizer(torch.optim.AdamW(body.parameters(), lr=RATE), [head])
    print(f"the worker trains {body.num_parameters():,} weights, and the server {head.shape.numel():,}")

    before = evaluate("held out, before")
    for number, batch in enumerate(batches, 1):
        report(f"step {number}", step(served_loss(batch), served_optimizer), step(local_loss(batch), local_optimizer))
    assert evaluate("held out, after") < before
    head.delete()
