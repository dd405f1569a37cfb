"""The lossd SDK.

with connect() as client:
    out = client.cross_entropy(logits, target)  # out.loss, out.grad, out.total_weight
"""

from ..protos.errors import (
    Cancelled,
    DeadlineExceeded,
    InvalidArgument,
    LossdError,
    Overloaded,
    TooLarge,
    Unavailable,
)
from ..protos.tensors import Spec
from ._client import Client, connect
from ._private import PrivateServer
from ._results import Results

__all__ = [
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "InvalidArgument",
    "LossdError",
    "Overloaded",
    "PrivateServer",
    "Results",
    "Spec",
    "TooLarge",
    "Unavailable",
    "connect",
]
