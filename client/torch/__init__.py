"""lossd's ops for PyTorch, with autograd and `torch.nn.functional`'s signatures.

import lossd.client.torch as F

F.cross_entropy(logits, target).backward()
"""

from typing import Any

import torch.nn.functional as _local

from ._bags import embedding_bags
from ._clients import default_client
from ._embeddings import embedding, embedding_bag, one_hot
from ._launch.shards import start_shards
from ._losses import cross_entropy, linear_cross_entropy, log_softmax, nll_loss, sampled_cross_entropy
from ._modules import CrossEntropyLoss, NLLLoss
from ._ops import call
from ._resident import edits as _edits  # noqa: F401  # which registers functions
from ._resident.join import joinable
from ._resident.offload import offload
from ._resident.optimizer import Optimizer
from ._resident.parameter import Parameter
from ._resident.rowwise_adagrad import RowWiseAdagrad

__all__ = [
    "CrossEntropyLoss",
    "NLLLoss",
    "Optimizer",
    "Parameter",
    "RowWiseAdagrad",
    "call",
    "cross_entropy",
    "default_client",
    "embedding",
    "embedding_bag",
    "embedding_bags",
    "joinable",
    "linear_cross_entropy",
    "log_softmax",
    "nll_loss",
    "offload",
    "one_hot",
    "sampled_cross_entropy",
    "start_shards",
]


def __getattr__(name: str) -> Any:
    """The rest of `torch.nn.functional` stays PyTorch's own, so that this module can take its place in a script."""
    if name.startswith("_") or not hasattr(_local, name):
        raise AttributeError(f"neither {__name__} nor torch.nn.functional has the attribute {name!r}")
    return getattr(_local, name)
