"""Keeps `torch.compile` out of the adapter."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compile` breaks its graph here, and does not trace into the SDK."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
