"""All that the adapter changes in PyTorch for the whole process, which it does at the first resident parameter."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import module_state, stock


@functools.cache
def install_hooks() -> None:
    register_module_parameter_registration_hook(module_state.note_parameter)
    register_optimizer_step_pre_hook(stock.before_step)
    # PyTorch has hooks for these two on each optimizer only, and none that would tell of a new one.
    _wrap("state_dict", stock.state_dict)
    _wrap("load_state_dict", stock.load_state_dict)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(Optimizer, name)
    setattr(Optimizer, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
