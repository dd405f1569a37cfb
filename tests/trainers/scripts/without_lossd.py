"""Loads the folders that `with_transformers.py` has saved."""

import sys

import torch
from transformers import AutoModelForCausalLM

sys.modules["lossd"] = None
offloaded, local = (AutoModelForCausalLM.from_pretrained(f"{way} model").state_dict() for way in ("auto", "local"))
torch.testing.assert_close(offloaded, local, rtol=0, atol=1e-5)
