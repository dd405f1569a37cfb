"""The optimizers that the server has, under PyTorch's classes and settings."""

import functools
import inspect
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from lossd.protos.errors import InvalidArgument

from .rowwise_adagrad import RowWiseAdagrad

Group = dict[str, Any]

ALGORITHMS: dict[str, type[Optimizer]] = {
    kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, Adagrad, SparseAdam, RowWiseAdagrad)
}
NAMES = ", ".join(kind.__name__ for kind in ALGORITHMS.values())

_NOT_MATHEMATICS = {"foreach", "fused", "capturable", "differentiable"}


@functools.cache
def algorithm_of(kind: Any) -> str | None:
    """A subclass counts, unless it has a `step` of its own."""
    for base in kind.__mro__:
        if ALGORITHMS.get(name := base.__name__.lower()) is base:
            return name if inspect.unwrap(kind.step) is inspect.unwrap(ALGORITHMS[name].step) else None
    return None


def named_algorithm(given: object) -> str:
    name = algorithm_of(given) if isinstance(given, type) else str(given).lower().replace("_", "")
    if name not in ALGORITHMS:
        raise InvalidArgument(
            f"remote parameters cannot use {getattr(given, '__name__', given)}. Give their group an 'algorithm' of its "
            f"own: one of {NAMES}."
        )
    return name


@functools.cache
def defaults_of(algorithm: str) -> Group:
    return ALGORITHMS[algorithm]([torch.empty(0, device="cpu")]).defaults  # type: ignore[call-arg]


@functools.cache
def settings_of(algorithm: str) -> tuple[str, ...]:
    """The keys of a group that the server needs."""
    fixed = {"decoupled_weight_decay"} if algorithm == "adamw" else set()
    return tuple(sorted(defaults_of(algorithm).keys() - _NOT_MATHEMATICS - fixed))


def rule_of(algorithm: str, group: Group) -> Group:
    return {"algorithm": algorithm} | {name: group[name] for name in settings_of(algorithm)}
