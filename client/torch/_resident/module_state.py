"""Puts resident parameters into their module's `state_dict`, and takes them out of one that it loads."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lossd.protos.errors import InvalidArgument

from .parameter import Parameter
from .proxy import Proxy
from .references import Reference, is_saved_by_reference
from .view import View

_hooked: weakref.WeakSet[Module] = weakref.WeakSet()


def note_parameter(module: Module, name: str, parameter: Tensor | None) -> None:
    if isinstance(parameter, Parameter):
        parameter.stepping.is_in_module = True
        if module not in _hooked:
            _hooked.add(module)
            module.register_state_dict_post_hook(_save)  # type: ignore[no-untyped-call]
            module.register_load_state_dict_pre_hook(_load)  # type: ignore[no-untyped-call]


def _resident(module: Module, prefix: str, state: dict[str, Any]) -> Iterator[tuple[str, Parameter]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(parameter, Parameter) and prefix + name in state:
            yield prefix + name, parameter


@torch.inference_mode(False)  # whose tensors do not count their changes
def _add_entry(state: dict[str, Any], key: str, parameter: Parameter) -> None:
    parameter.catch_up()
    if is_saved_by_reference(parameter):
        state[key] = parameter.copies.watch(Reference.saving(parameter).as_tensor())
    elif (tied := parameter.copies.among(state.values(), parameter.revision())) is not None:
        state[key] = tied
    else:
        state[key] = parameter.copies.watch(fetched(parameter, parameter.get()), parameter.revision())


def _save(module: Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key, parameter in _resident(module, prefix, state):
        if parameter.link.is_deleted:
            del state[key]
        elif state[key] is not parameter:  # as it is with keep_vars=True
            _add_entry(state, key, parameter)


def fetched(parameter: Parameter, values: Tensor) -> Tensor:
    """On the CPU, and never in a narrower type than the server's, from which training must be able to go on."""
    return values.to(torch.promote_types(values.dtype, parameter.dtype))


def _load(module: Module, state: dict[str, Any], prefix: str, *further: object) -> None:
    """`state` is a copy of the caller's. PyTorch then copies the parameter to itself, or reports a problem."""
    for key, parameter in _resident(module, prefix, state):
        saved = state[key]
        if isinstance(saved, Proxy):
            if not isinstance(saved, View) or saved.parameter is not parameter:
                saved.refuse("load_state_dict")
        elif Reference.inside(saved) or (isinstance(saved, Tensor) and saved.shape == parameter.shape):
            parameter.copies.forget_edited()
            parameter.link.write(parameter.attach)
            parameter.change(lambda parameter=parameter, saved=saved: _restore(parameter, saved))  # type: ignore[misc]
            state[key] = parameter


def _restore(parameter: Parameter, saved: Tensor) -> None:
    reference = Reference.inside(saved)
    if parameter.handle.is_from_file:
        if reference.checkpoint if reference else not torch.equal(saved.cpu(), parameter.link.read().to(saved.dtype)):
            raise InvalidArgument(
                f"{parameter.label} comes from a file that the server loaded, and the state has other values."
            )
    elif not reference:
        parameter.client.assign(parameter.handle, saved.to(parameter.link.dtype))
    elif reference.checkpoint:
        reference.restore(parameter, "value")
    else:
        raise InvalidArgument(
            f"the state has no values for {parameter.label}: it was saved while {reference.name!r} came from a file of "
            "the server's. Start the server with that --load again."
        )
