"""One optimizer for local and remote parameters."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from lossd.client._checks import checked_flag
from lossd.client._concurrency.signals import uninterrupted
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.client.torch._compile import eager
from lossd.client.torch._internals import UnscalingOptimizer, hooks, mark_stepped
from lossd.protos.errors import Conflict, InvalidArgument, LossdError

from . import optimizer_state
from .algorithms import Group, defaults_of, rule_of
from .claims import Claim, give_up_claimed
from .groups import RemoteGroup
from .parameter import Parameter, drop_gradients, form_cohort
from .steps import OTHER_RANKS, Step, finish_open_steps
from .view import View


def _tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [grad for tensor in _tensors(optimizer) if (grad := tensor.grad) is not None]


def _reserve(rules: dict[Parameter, Group]) -> None:
    if trained := {each.handle: rule for each, rule in rules.items() if each.requires_grad}:
        next(iter(rules)).client.reserve(trained)


def _check_steps(expected: dict[Parameter, int], whose: str) -> None:
    for parameter, steps in expected.items():
        if (found := parameter.handle.steps) != steps:
            raise Conflict(
                f"{parameter.label} is at step {found} on the server, but {whose} is at step {steps}. Load both from "
                "one checkpoint, or make the optimizer with restart=True."
            )


def _expect_terms(cohort: "Iterable[weakref.ref[Parameter]]", reached: Tensor) -> None:
    """Other ranks are in a backward pass too, and may add to a gradient where this one does not."""
    for member in cohort:
        if (
            (each := member()) is not None
            and each.requires_grad
            and (each.gradient is None or not each.gradient.is_on_server)
        ):
            each.open_gradient(reached.device)


class Optimizer(UnscalingOptimizer):
    """Steps the optimizer `local` and the server's `parameters` as one. `local` may be None.

    Remote parameters follow the algorithm and settings of `local`. For others, give groups as PyTorch takes them:
    `{"params": [table], "algorithm": "adagrad", "lr": 0.1}`.

    A step sets the remote gradients to None. No other optimizer steps these parameters, `local` included.

    Parameters that have been stepped before need either `load_state_dict`, to resume, or `restart=True`, to drop
    their optimizer state.
    """

    def __init__(
        self,
        local: torch.optim.Optimizer | None,
        parameters: Parameter | Group | Iterable[Parameter | Group],
        *,
        restart: bool = False,
    ) -> None:
        given = [parameters] if isinstance(parameters, Tensor | dict) else list(parameters)
        groups = [each for each in given if isinstance(each, dict)]
        if bare := [each for each in given if not isinstance(each, dict)]:
            groups.insert(0, {"params": bare})
        self.local, self._restart = local, checked_flag("restart", restart)
        self._claim = Claim(weakref.ref(self))
        self._steps: dict[Parameter, int] = {}  # of each remote parameter, as far as this optimizer knows
        self._groups: list[RemoteGroup] = []
        self._watched: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}
        super().__init__(groups, dict(local.defaults) if local else {})

    @property
    def param_groups(self) -> list[Group]:
        """Those of `local` come first. It replaces them when it loads a state, so they are looked up each time."""
        return [*(self.local.param_groups if self.local else ()), *[group for group, _ in self._groups]]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if groups:  # PyTorch's constructor starts with none
            raise AttributeError("param_groups cannot be replaced. Change a group, or use add_param_group.")

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return self.local.state if self.local else defaultdict(dict)

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if state:
            raise AttributeError("state cannot be replaced. Use load_state_dict.")

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        listed = [given] if isinstance(given, Tensor) else list(given)
        if self.local and not any(isinstance(each, Parameter) for each in listed):
            self.local.add_param_group(param_group | {"params": listed})
        else:
            self._add_remote(listed, {name: value for name, value in param_group.items() if name != "params"})
        if any(parameter.handle.world_size > 1 for parameter in self._steps):
            expect_terms = functools.partial(_expect_terms, next(iter(self._steps)).stepping.cohort)
            for tensor in _tensors(self):
                if tensor in self._watched:
                    self._watched[tensor].remove()
                if tensor.requires_grad:
                    self._watched[tensor] = tensor.register_post_accumulate_grad_hook(expect_terms)  # type: ignore[no-untyped-call]

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        set_to_none = checked_flag("set_to_none", set_to_none)
        with uninterrupted(WRITE_GRACE_SECONDS):
            drop_gradients(list(self._steps))
            if self.local:
                self.local.zero_grad(set_to_none)

    @eager
    def clip_grad_norm_(self, max_norm: float, *, error_if_nonfinite: bool = False) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` of all its parameters, but local gradients may be sparse."""
        finish_open_steps(self._steps)
        grads = _gradients(self)
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = torch.nn.utils.get_total_norm(
            dense, error_if_nonfinite=checked_flag("error_if_nonfinite", error_if_nonfinite)
        )
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # PyTorch's formula
        for grad in grads:
            grad.mul_(factor.to(grad.device))
        return norm

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._claim.calls += 1
        if finish_open_steps(self._steps):  # the caller repeats a step that raised, but was taken
            return None
        with torch.enable_grad():
            loss = closure and closure()
        # GradScaler sets these two. It deletes them after a step that succeeds, but would reuse them after a failure.
        found_inf, grad_scale = vars(self).pop("found_inf", None), vars(self).pop("grad_scale", None)
        if found_inf:
            drop_gradients(list(self._steps))
        else:
            self._update(1.0 if grad_scale is None else 1 / float(grad_scale))
        if found_inf is not None:
            vars(self).update(found_inf=found_inf, grad_scale=grad_scale)
        if self.local:
            mark_stepped(self.local)
        return loss

    def _update(self, scale: float) -> None:
        for group in self._groups:
            group.follow(self.param_groups[0])
        if not self._restart:
            _check_steps(self._known_steps(), "this optimizer")

        def finish() -> None:
            self._adopt_steps()
            for parameter in self._steps:
                parameter.forget_gradient()
            if self.local:
                for grad in _gradients(self.local) if scale != 1 else ():
                    grad.mul_(scale)
                self.local.step()

        rules = {each: rule | {"restart": True} if self._restart else rule for each, rule in self._rules().items()}
        local = [each for each in _tensors(self) if not isinstance(each, View)]
        Step(self, rules, scale, local, finish).take()

    def state_dict(self) -> dict[str, Any]:
        """It holds the state of remote parameters that are in a module, whose own `state_dict` holds their values.

        The others keep both on the server: see `Client.save`.
        """
        try:
            finish_open_steps(self._steps)
        except LossdError:
            if not any(
                each.stepping.open_step for each in self._steps
            ):  # or the state before that step is still worth saving
                raise
        for hook in hooks(self, "state_dict", "pre"):
            hook(self)
        steps = self._known_steps()
        state = {
            "local": self.local and self.local.state_dict(),
            "groups": [{name: value for name, value in group.items() if name != "params"} for group, _ in self._groups],
            "followed": [dict(followed) for _, followed in self._groups],
            "steps": {each.name: count for each, count in steps.items()},
        }
        if in_modules := {each: count for each, count in steps.items() if each.stepping.is_in_module}:
            stepped = {each: count for each, count in in_modules.items() if count}
            _check_steps(stepped, "this optimizer")
            state["remote"] = {each.name: optimizer_state.fetch(each) if each in stepped else {} for each in in_modules}
        return self._through(hooks(self, "state_dict", "post"), state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """For a parameter whose state it does not hold, call it after `Client.load`, or it raises Conflict."""
        state = self._through(hooks(self, "load_state_dict", "pre"), dict(state_dict))
        names = [each.name for each in self._steps]
        if list(state.get("steps", ())) != names or len(state.get("groups", ())) != len(self._groups):
            raise InvalidArgument(f"the state is not that of an optimizer with the remote parameters {names}.")
        steps, held = dict(zip(self._steps, state["steps"].values(), strict=True)), state.get("remote", {})
        for parameter in steps:
            parameter.attach()
        _check_steps({each: count for each, count in steps.items() if each.name not in held}, "the local state")
        for parameter, rule in self._rules().items():
            if parameter.name in held:
                saved = held[parameter.name] | {"step": steps[parameter]}
                optimizer_state.upload(self, parameter, rule["algorithm"], saved)
        _reserve(self._rules())
        self._adopt_steps()
        if self.local:
            self.local.load_state_dict(state["local"])
        for group, *saved in zip(self._groups, state["groups"], state["followed"], strict=True):
            group.load(*saved)
        for hook in hooks(self, "load_state_dict", "post"):
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("an optimizer of remote parameters cannot be copied or pickled. Use its state_dict().")

    def _through(self, chain: Iterable[Callable[..., Any]], state: dict[str, Any]) -> dict[str, Any]:
        for hook in chain:
            state = hook(self, state) or state
        return state

    def _rules(self) -> dict[Parameter, Group]:
        rules = [(group["params"], rule_of(group["algorithm"], group)) for group, _ in self._groups]
        return {parameter: rule for parameters, rule in rules for parameter in parameters}

    def _known_steps(self) -> dict[Parameter, int]:
        return {
            each: each.handle.steps if each.stepping.stepped_by is OTHER_RANKS else count
            for each, count in self._steps.items()
        }

    def _adopt_steps(self) -> None:
        self._restart, self._steps = False, {each: each.handle.steps for each in self._steps}

    def _add_remote(self, parameters: list[Any], own: Group) -> None:
        for each in parameters:
            if not isinstance(each, Parameter):
                raise InvalidArgument(f"a remote group takes only remote Parameters; got a {type(each).__name__}.")
        group = RemoteGroup.of(own, self.local, self.defaults, self.param_groups)
        algorithm, trainable = group.settings["algorithm"], [each for each in parameters if each.link.trainable]
        group.settings["params"] = self._claim_all(trainable, rule_of(algorithm, group.settings))
        self._groups.append(group)
        # Schedulers look here for a momentum, and then in every group.
        self.defaults = self.defaults or dict(defaults_of(algorithm))

    def _claim_all(self, parameters: list[Parameter], rule: Group) -> list[Parameter]:
        steps = dict(self._steps)
        for each in parameters:
            if each in steps or each.client is not next(iter(steps), each).client:
                raise InvalidArgument(f"{each.name!r} is given twice, or has another client than the others.")
            steps[each] = 0
        _reserve(dict.fromkeys(parameters, rule))
        self._steps = steps
        form_cohort(list(steps))
        for each in parameters:
            each.stepping.claim = self._claim
        if self.local:
            give_up_claimed(self.local)
        return parameters
