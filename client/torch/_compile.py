"""Keeps `torch.compile` out of the adapter."""

from collections.abc import Callable
from typing import Any, cast

import torch


def eager[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compile` breaks its graph here, and does not trace into the SDK."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
