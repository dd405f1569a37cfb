"""Send distilgpt2's logits for a page of text through lossd, and compare the answer with PyTorch's.

Needs the extra `examples`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from lossd.client import connect

MODEL = "distilbert/distilgpt2"

page = " ".join(topics["objects"].split()[:500])
tokens = AutoTokenizer.from_pretrained(MODEL)(page, return_tensors="pt").input_ids
with torch.no_grad():
    logits = AutoModelForCausalLM.from_pretrained(MODEL)(tokens[:, :-1]).logits
target = tokens[:, 1:]

with connect() as client:
    out = client.cross_entropy(logits, target, axis=-1, outputs="argmax")

exact = logits.double().requires_grad_()
loss = F.cross_entropy(exact.transpose(1, 2), target)
loss.backward()

print(f"logits {tuple(logits.shape)}; {np.mean(out.argmax == target.numpy()):.0%} of next tokens guessed")
print(f"loss: lossd {out.loss:.6f}, PyTorch in float64 {loss.item():.6f}")
print(f"gradients differ by at most {np.abs(out.grad - exact.grad.numpy()).max():.1e}")
np.testing.assert_allclose(out.loss, loss.item(), rtol=1e-6)
np.testing.assert_allclose(out.grad, exact.grad.numpy(), rtol=1e-5, atol=1e-12)
