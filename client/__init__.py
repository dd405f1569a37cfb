"""The lossd SDK.

with connect() as client:
    out = client.cross_entropy(logits, target)  # out.loss, out.grad, out.total_weight
"""

from lossd.protos.errors import (
    AlreadyExists,
    Cancelled,
    Conflict,
    DeadlineExceeded,
    InvalidArgument,
    LossdError,
    NotFound,
    Overloaded,
    StorageError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from lossd.protos.tensors import Spec

from ._client import Client, connect
from ._contents import OptimizerState
from ._handles import Handle, Normal, Uniform
from ._parameters import Checkpoint
from ._private import PrivateServer
from ._results import Results
from ._transports.grpc.credentials import TLS

__all__ = [
    "TLS",
    "AlreadyExists",
    "Cancelled",
    "Checkpoint",
    "Client",
    "Conflict",
    "DeadlineExceeded",
    "Handle",
    "InvalidArgument",
    "LossdError",
    "Normal",
    "NotFound",
    "OptimizerState",
    "Overloaded",
    "PrivateServer",
    "Results",
    "Spec",
    "StorageError",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Uniform",
    "connect",
]
