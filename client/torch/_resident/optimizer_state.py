"""A resident parameter's optimizer state, in the form in which PyTorch's optimizers hold and save it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lossd.client import OptimizerState
from lossd.client.torch._tensors import to_tensor
from lossd.protos.errors import InvalidArgument

from .module_state import fetched
from .parameter import Parameter
from .proxy import Placeholder, Proxy, one_element
from .references import Reference, is_saved_by_reference

State = dict[str, Any]


class ServerState(Placeholder):
    """Stands in `optimizer.state` for an array that the server holds."""

    advice = "The optimizer's state_dict() has its values. To reset it, clear the parameter's entry in optimizer.state."


def is_on_server(state: State) -> bool:
    return any(isinstance(value, ServerState) for value in state.values())


def _with_count(state: State, algorithm: str, steps: int) -> State:
    if algorithm != "sgd":
        state["step"] = steps if algorithm == "sparseadam" else torch.tensor(float(steps), device="cpu")
    return state


def is_mirror(state: State, parameter: Parameter) -> bool:
    """Whether it is just what `mirror` would make it."""
    handle = parameter.handle
    for name in handle.state_names:
        if type(state.get(name)) is not ServerState:
            return False
    return len(state) <= len(handle.state_names) + 1 and float(state.get("step", handle.steps)) == handle.steps


def mirror(optimizer: Optimizer, parameter: Parameter, algorithm: str) -> None:
    """Show in `optimizer.state` what the server holds. Tools take an optimizer without state for a new one."""
    handle = parameter.handle
    if handle.steps and handle.state_names:
        state = optimizer.state[parameter]
        shape = parameter.shape[:1] if algorithm == "rowwiseadagrad" else parameter.shape
        for name in handle.state_names:
            if type(state.get(name)) is not ServerState or state[name].shape != shape:
                element = one_element(0, parameter.dtype, parameter.device)
                state[name] = ServerState.like(element, shape, f"{name} of {parameter.label}")
        if type(count := state.get("step")) is Tensor:
            count.fill_(handle.steps)
        else:
            _with_count(state, algorithm, handle.steps)


@torch.inference_mode(False)  # whose tensors do not count their changes
def fetch(parameter: Parameter) -> State:
    """The tensors, or a reference under each of their names."""
    handle = parameter.handle
    if is_saved_by_reference(parameter):
        tensors = {name: Reference.saving(parameter).as_tensor() for name in handle.state_names}
    else:
        arrays = parameter.client.get_optimizer_state(handle).arrays
        tensors = {name: fetched(parameter, to_tensor(array, torch.device("cpu"))) for name, array in arrays.items()}
    parameter.stepping.copies.edited()  # which frees those of earlier state dicts
    watched = {name: parameter.stepping.copies.watch(tensor) for name, tensor in tensors.items()}
    return _with_count(watched, handle.algorithm, handle.steps)


def materialize(parameter: Parameter, state: State) -> State:
    """State that an optimizer made for itself before any step, as Adagrad does."""

    def plain(value: Any) -> Any:
        if not isinstance(value, Placeholder):
            return value
        if is_saved_by_reference(parameter) or value.fill is None:
            return Reference.empty(parameter).as_tensor()
        return torch.full(value.shape, value.fill, dtype=value.dtype, device="cpu")

    return {name: plain(value) for name, value in state.items()}


def has_steps(state: State) -> bool:
    """SGD does not count its steps, but has a momentum only after one."""
    return bool(state["step"] if "step" in state else any(value is not None for value in state.values()))


def upload(optimizer: Optimizer, parameter: Parameter, algorithm: str, state: State) -> None:
    """Make that the server's state, once however many ranks do."""
    arrays = {name: value for name, value in state.items() if name != "step" and value is not None}
    if any(isinstance(value, Proxy) for value in arrays.values()):
        raise InvalidArgument(
            f"the optimizer's state of {parameter.label} was replaced in part, or by tensors without values. "
            "Use load_state_dict, or to reset it, clear its entry in optimizer.state."
        )
    if reference := next(map(Reference.inside, arrays.values()), None):
        reference.restore(parameter, "optimizer_state")
    else:
        steps = int(state.get("step", 1))
        parameter.client.set_optimizer_state(parameter.handle, OptimizerState(algorithm, steps, arrays))
    parameter.stepping.stepped_by = weakref.ref(optimizer)
    parameter.stepping.copies.forget_edited()
