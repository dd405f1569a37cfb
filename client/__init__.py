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
    Unauthenticated,
    Unavailable,
)
from ..protos.tensors import Spec
from ._client import Client, connect
from ._credentials import TLS
from ._private import PrivateServer
from ._results import Results

__all__ = [
    "TLS",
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
    "Unauthenticated",
    "Unavailable",
    "connect",
]
