"""The service's results as PyTorch tensors. The SDK itself reads tensors on their way out."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.client._arrays import as_array
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import BFLOAT16, Array


class Like(NamedTuple):
    """What a gradient has in common with its input."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def to_tensor(array: Array, device: torch.device) -> Tensor:
    """On the CPU it shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return to_tensor(np.empty(0, dtype), torch.device("cpu")).dtype


def to_gradient(result: Any, like: Like) -> Tensor:
    """One of Backward's results: an array, or the `indices` and `values` of a table's rows."""
    if isinstance(result, np.ndarray):
        return to_tensor(result, like.device)
    indices, values = to_tensor(result.indices, like.device), to_tensor(result.values, like.device)
    return torch.sparse_coo_tensor(indices[None], values, like.shape, is_coalesced=True, check_invariants=False)


def tensor_of(name: str, value: Any, elements: str) -> Tensor:
    """A tensor as it is, or a copy of anything else that the SDK reads."""
    if isinstance(value, Tensor):
        return value
    array = as_array(name, value, elements)
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
        raise InvalidArgument(f"{quoted(name)} must be a tensor of numbers; got {quoted(value)}.")
    return to_tensor(array.astype(array.dtype.newbyteorder("=")), torch.device("cpu"))


def is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
