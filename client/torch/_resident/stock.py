"""Lets PyTorch's own optimizers step, save and load resident parameters."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lossd.client.torch._compile import eager
from lossd.client.torch._internals import step_without_hooks
from lossd.protos.errors import Conflict, InvalidArgument

from . import optimizer_state
from .algorithms import NAMES, Group, algorithm_of, rule_of
from .claims import check_claimants_step, give_up_claimed
from .optimizer import Optimizer as RemoteOptimizer
from .optimizer_state import has_steps, is_mirror, is_on_server
from .parameter import Parameter
from .proxy import Placeholder
from .steps import OTHER_RANKS, Step, finish_open_steps, is_stepped_by
from .view import View

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _with_groups(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    """A twin that shares its state."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def _local(group: Group) -> list[Tensor]:
    return [each for each in group["params"] if not isinstance(each, View)]


def _algorithm(optimizer: Optimizer, parameter: Parameter) -> str:
    kind: Any = type(optimizer)
    if not (algorithm := algorithm_of(kind)):
        raise InvalidArgument(
            f"{kind.__name__} cannot step {parameter.label}, which is on a lossd server. Give that to an "
            f"optimizer of its own: one of {NAMES}."
        )
    return algorithm


def _owns_state(optimizer: Optimizer, parameter: Parameter) -> bool:
    """Whether the server's state is the one that this optimizer goes on from."""
    state = optimizer.state.get(parameter, {})
    if parameter.stepping.stepped_by is OTHER_RANKS:
        return True
    if is_stepped_by(parameter, optimizer) and is_mirror(state, parameter):
        return True
    if is_on_server(state):
        raise Conflict(
            f"the server's optimizer state of {parameter.label} is not this optimizer's: another optimizer has stepped "
            "it, it was replaced or loaded, or optimizer.state was changed in part. Step it with one optimizer, and "
            "resume that with load_state_dict. To reset it, clear its entry in optimizer.state."
        )
    return False


_redirections: weakref.WeakKeyDictionary[Optimizer, RemovableHandle] = weakref.WeakKeyDictionary()


@eager
def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Makes `_redirect` the optimizer's last hook, so that the others see the call as it was made."""
    if earlier := _redirections.pop(optimizer, None):
        earlier.remove()
    if isinstance(optimizer, RemoteOptimizer):
        return
    parameters = give_up_claimed(optimizer)
    check_claimants_step(optimizer)
    if parameters:
        _redirections[optimizer] = optimizer.register_step_pre_hook(_redirect)


@eager
def _redirect(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """A hook cannot surround `step`, so this has it run on a twin without parameters, whose closure takes the step."""
    tensors = [each for group in optimizer.param_groups for each in group["params"]]
    parameters = [each.parameter for each in tensors if isinstance(each, View)]
    kind: Any = type(optimizer)
    if not algorithm_of(kind) and not any(each.requires_grad or each.grad is not None for each in parameters):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    step = functools.partial(_step, optimizer, _algorithm(optimizer, parameters[0]), parameters, closure)
    return (_with_groups(optimizer, []), step), {}


@eager
def _step(optimizer: Optimizer, algorithm: str, parameters: list[Parameter], closure: Callable[[], Any] | None) -> Any:
    if finish_open_steps(parameters):  # the caller repeats a step that raised, but was taken
        return None
    loss = closure and closure()
    local = _with_groups(optimizer, [group | {"params": _local(group)} for group in optimizer.param_groups])
    # GradScaler sets these two on a fused optimizer, and leaves the unscaling and the skipping to it.
    found_inf, grad_scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
    rules = {} if found_inf else _rules(optimizer, algorithm)

    def finish() -> None:
        for parameter in rules:
            if is_stepped_by(parameter, optimizer):
                optimizer_state.mirror(optimizer, parameter, algorithm)
        step_without_hooks(local)

    tensors = [each for group in local.param_groups for each in group["params"]]
    Step(optimizer, rules, 1 if grad_scale is None else 1 / float(grad_scale), tensors, finish).take()
    return loss


def _rules(optimizer: Optimizer, algorithm: str) -> dict[Parameter, Group]:
    rules: dict[Parameter, Group] = {}
    # Adagrad makes its state when it is made itself, and so passes over a group's own initial value.
    fixed = {name: value for name, value in optimizer.defaults.items() if name == "initial_accumulator_value"}
    for group in optimizer.param_groups:
        rule = rule_of(algorithm, group | fixed)
        for parameter in group["params"]:
            if not isinstance(parameter, View) or not (parameter.requires_grad or parameter.grad is not None):
                continue
            assert isinstance(parameter, Parameter)
            if group.get("differentiable") or parameter in rules:
                parameter.refuse("an optimizer that is differentiable or has it twice", "Give it to a plain one, once.")
            state = optimizer.state.get(parameter)
            if state and not is_on_server(state):
                _take_local_state(optimizer, parameter, state)
            if _owns_state(optimizer, parameter) or not parameter.handle.steps:
                rules[parameter] = rule
            elif parameter.grad is not None or parameter.handle.world_size > 1:
                rules[parameter] = rule | {"restart": True}
    return rules


def _take_local_state(optimizer: Optimizer, parameter: Parameter, state: optimizer_state.State) -> None:
    """That of steps from before `offload`, or Adagrad's initial one."""
    if has_steps(state):
        _load_state(optimizer, parameter, state)
    elif (sums := state.get("sum")) is not None:
        initial = optimizer.defaults.get("initial_accumulator_value", 0)
        if sums.fill != initial if isinstance(sums, Placeholder) else (sums != initial).any():
            parameter.refuse("an optimizer whose state was set before any step", "Use initial_accumulator_value.")


def _load_state(optimizer: Optimizer, parameter: Parameter, state: optimizer_state.State) -> None:
    algorithm = _algorithm(optimizer, parameter)
    optimizer_state.upload(optimizer, parameter, algorithm, state)
    optimizer.state.pop(parameter, None)
    optimizer_state.mirror(optimizer, parameter, algorithm)


def _by_id(optimizer: Optimizer, saved_groups: list[Group]) -> dict[Any, Parameter]:
    """The resident parameters under their keys in a state dict, or none if its groups are not the optimizer's."""
    ours, saved = ([group["params"] for group in groups] for groups in (optimizer.param_groups, saved_groups))
    if list(map(len, ours)) != list(map(len, saved)):
        return {}
    pairs = zip(itertools.chain(*saved), itertools.chain(*ours), strict=True)
    return {key: each for key, each in pairs if isinstance(each, Parameter)}


def state_dict(original: Callable[[Optimizer], dict[str, Any]], optimizer: Optimizer) -> dict[str, Any]:
    if not (parameters := give_up_claimed(optimizer)):
        return original(optimizer)
    finish_open_steps(parameters)
    saved = original(optimizer)
    for key, parameter in _by_id(optimizer, saved["param_groups"]).items():
        if _owns_state(optimizer, parameter) and parameter.handle.state_names:
            saved["state"][key] = optimizer_state.fetch(parameter)
        elif key in saved["state"]:
            saved["state"][key] = optimizer_state.materialize(parameter, saved["state"][key])
    return saved


def load_state_dict(
    original: Callable[[Optimizer, dict[str, Any]], None], optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    if not give_up_claimed(optimizer):
        return original(optimizer, state_dict)
    groups, states = _with_resident_slots(optimizer, state_dict["param_groups"]), dict(state_dict["state"])
    resident = {parameter: states.pop(key, {}) for key, parameter in _by_id(optimizer, groups).items()}
    for parameter in resident:
        parameter.link.write(parameter.attach)
    finish_open_steps(parameter for parameter in resident if parameter.stepping.open_step)
    before = {parameter: optimizer.state.get(parameter, {}) for parameter in resident}
    original(optimizer, state_dict | {"param_groups": groups, "state": states})
    for parameter, state in resident.items():
        parameter.stepping.stepped_by = None
        parameter.stepping.copies.forget_edited()
        if has_steps(state):
            optimizer.state[parameter] = state  # which the next step uploads, if this process cannot yet
            parameter.link.write(functools.partial(_load_state, optimizer, parameter, state))
        elif state and not has_steps(before[parameter]):
            optimizer.state[parameter] = before[parameter]
    return None


def _with_resident_slots(optimizer: Optimizer, saved_groups: list[Group]) -> list[Group]:
    """In 0.1.0 a module's `parameters()` left resident ones out, so the states that it saved have no place for them."""
    if [len(_local(group)) for group in optimizer.param_groups] != [len(group["params"]) for group in saved_groups]:
        return saved_groups

    def with_slots(group: Group, saved: Group) -> Group:
        keys = iter(saved["params"])
        slots = [("resident", id(each)) if isinstance(each, View) else next(keys) for each in group["params"]]
        return {name: value for name, value in saved.items() if name != "param_names"} | {"params": slots}

    return list(map(with_slots, optimizer.param_groups, saved_groups))
