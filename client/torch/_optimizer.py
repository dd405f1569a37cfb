"""One optimizer for local and remote parameters."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...protos.errors import Conflict, InvalidArgument
from .._client import Client
from .._handles import Handle
from ._parameters import Parameter

Group = dict[str, Any]

_ALGORITHMS: dict[str, type[torch.optim.Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SparseAdam)
}
_NOT_MATHEMATICS = {"foreach", "fused", "capturable", "differentiable"}


class _StandIn(Tensor):
    """Stands for a remote parameter in `param_groups`. Its `grad` is the norm of the remote gradient.

    That is all that GradScaler and clipping need: they find an overflow in it, and by scaling it in place they
    tell the step how to scale the remote gradient.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    measure: Callable[[], Tensor | None]

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return self.measure()


@dataclass(eq=False)
class _Member:
    parameter: Parameter
    group: Group
    settings: list[str]  # the group's keys that the server needs
    steps: int = 0  # that this optimizer knows of
    norm: float = 0.0  # of the gradient, as measured
    scaled_norm: Tensor | None = None  # from then until the round ends

    def rule(self) -> Group:
        measurable = self.scaled_norm is not None and 0 < self.norm < math.inf
        scale = float(self.scaled_norm) / self.norm if self.scaled_norm is not None and measurable else 1.0
        return {name: self.group[name] for name in ("algorithm", *self.settings)} | {"scale": scale}


def _algorithm(given: object) -> str:
    for name, kind in _ALGORITHMS.items():
        if given is kind or str(given).lower().replace("_", "") == name:
            return name
    raise InvalidArgument(
        f"remote parameters cannot use {getattr(given, '__name__', given)}. Give their group an 'algorithm' of its "
        f"own: one of {', '.join(kind.__name__ for kind in _ALGORITHMS.values())}."
    )


class Optimizer(torch.optim.Optimizer):
    """Steps the optimizer `local` and the server's `parameters` as one. `local` may be None.

    Remote parameters follow the algorithm and settings of `local`. For others, give groups as PyTorch takes them:
    `{"params": [table], "algorithm": "adagrad", "lr": 0.1}`. A step uses up the remote gradients.

    Parameters that have been stepped before need either `load_state_dict`, to resume, or `restart=True`, to drop
    their optimizer state.
    """

    def __init__(
        self,
        local: torch.optim.Optimizer | None,
        parameters: Parameter | Iterable[Parameter | Group],
        *,
        restart: bool = False,
    ) -> None:
        given = [parameters] if isinstance(parameters, Parameter) else list(parameters)
        groups = [each for each in given if isinstance(each, dict)]
        if bare := [each for each in given if not isinstance(each, dict)]:
            groups.insert(0, {"params": bare})
        self.local, self._restart = local, restart
        self._members: list[_Member] = []
        self._groups: list[tuple[Group, Group]] = []  # each with the settings that it follows, as they last were
        super().__init__(groups, dict(local.defaults) if local else {})
        self._gather()

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        listed = [given] if isinstance(given, Parameter | Tensor) else list(given)
        if self.local and not any(isinstance(each, Parameter) for each in listed):
            self.local.add_param_group(param_group | {"params": listed})
        else:
            self._add_remote(listed, {name: value for name, value in param_group.items() if name != "params"})
        self._gather()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._has_gradient():
            self._end_round(lambda client, handles: client.skip(handles))
        if self.local:
            self.local.zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float, *, error_if_nonfinite: bool = False) -> Tensor:
        """Clip the local and remote gradients by their joint 2-norm, and return that."""
        self._measure()
        tensors = [tensor for group in self.param_groups for tensor in group["params"]]
        grads = [grad for tensor in tensors if (grad := tensor.grad) is not None]
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = torch.nn.utils.get_total_norm(dense, error_if_nonfinite=error_if_nonfinite)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # PyTorch's formula, whose own code takes no sparse gradient
        for grad in grads:
            grad.mul_(factor.to(grad.device))
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The remote step comes first, so that if it is refused nothing has changed."""
        with torch.enable_grad():
            loss = closure and closure()
        self._follow()
        if not self._restart:
            self._check_steps([member.steps for member in self._members], "this optimizer")
        rules = [member.rule() | {"restart": self._restart} for member in self._members]
        self._end_round(lambda client, handles: client.step(dict(zip(handles, rules))))
        self._restart = False
        for member in self._members:
            member.steps = member.parameter.handle.steps
        if self.local:
            self.local.step()
            self.local._opt_called = True  # type: ignore[attr-defined]  # or a scheduler of its own would warn
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The remote parameters' values and state stay on the server: see `Client.save`."""
        return {
            "local": self.local and self.local.state_dict(),
            "groups": [{name: value for name, value in group.items() if name != "params"} for group, _ in self._groups],
            "followed": [dict(followed) for _, followed in self._groups],
            "steps": {member.parameter.name: member.steps for member in self._members},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it after `Client.load`. Raises Conflict unless the server's parameters are at the same step."""
        names = [member.parameter.name for member in self._members]
        if list(state_dict.get("steps", ())) != names or len(state_dict["groups"]) != len(self._groups):
            raise InvalidArgument(f"the state is not that of an optimizer with the remote parameters {names}.")
        for member in self._members:
            member.parameter.attach()
            member.scaled_norm = None
        self._check_steps(state_dict["steps"].values(), "the local state")
        if self.local:
            self.local.load_state_dict(state_dict["local"])
        for (group, followed), saved, saved_followed in zip(self._groups, state_dict["groups"], state_dict["followed"]):
            group.update(saved)
            followed.clear()
            followed.update(saved_followed)
        for member in self._members:
            member.steps = member.parameter.handle.steps
        self._restart = False
        self._gather()

    def _gather(self) -> None:
        self.param_groups = [*(self.local.param_groups if self.local else ()), *[group for group, _ in self._groups]]
        if self.local:
            self.state = self.local.state

    def _add_remote(self, parameters: list[Any], own: Group) -> None:
        known = [member.parameter for member in self._members]
        for each in parameters:
            if not isinstance(each, Parameter):
                raise InvalidArgument(f"a remote group takes only remote Parameters; got a {type(each).__name__}.")
            if each in known or each.client is not (known or [each])[0].client:
                raise InvalidArgument(f"{each.name!r} is given twice, or has another client than the others.")
            known.append(each)
        algorithm = _algorithm(own.pop("algorithm", type(self.local) if self.local else "an unnamed algorithm"))
        kind = _ALGORITHMS[algorithm]
        inherited, changing = self._inheritance() if type(self.local) is kind else ({}, set())
        defaults = kind([torch.empty(0)]).defaults  # type: ignore[call-arg]
        if unknown := own.keys() - defaults.keys() - {"name", "initial_lr"}:
            raise InvalidArgument(f"{kind.__name__} has no setting {sorted(unknown)[0]!r}.")
        group: Group = defaults | inherited | own | {"algorithm": algorithm, "params": []}
        settings = defaults.keys() - _NOT_MATHEMATICS - ({"decoupled_weight_decay"} if algorithm == "adamw" else set())
        for parameter in parameters:
            if parameter.handle.trainable:
                self._members.append(member := _Member(parameter, group, sorted(settings)))
                group["params"].append(self._stand_in(member))
        self._groups.append((group, {name: group[name] for name in settings & changing - own.keys()}))

    def _inheritance(self) -> tuple[Group, set[str]]:
        """The local optimizer's settings, and those of them that its first group stands for."""
        assert self.local
        defaults, (first, *others) = self.local.defaults, self.local.param_groups
        at_start = first | {"lr": first.get("initial_lr", first["lr"])}
        shown = {name for name in defaults if not others or at_start[name] == defaults[name]}
        return defaults | {name: first[name] for name in shown}, shown

    def _stand_in(self, member: _Member) -> Tensor:
        def measure() -> Tensor | None:
            if self._has_gradient():
                self._measure()
            return member.scaled_norm

        stand_in = Tensor._make_subclass(_StandIn, torch.zeros(1, dtype=torch.float64, device="cpu"))
        stand_in.measure = measure
        return stand_in

    def _follow(self) -> None:
        """Pass on changes to the first local group, as by a scheduler of `local`, unless a remote group has its own."""
        for group, followed in self._groups:
            for name, last in list(followed.items()):
                if "initial_lr" in group or group[name] != last:
                    del followed[name]
                else:
                    group[name] = followed[name] = self.param_groups[0][name]

    def _check_steps(self, expected: Iterable[int], whose: str) -> None:
        for member, steps in zip(self._members, expected):
            if (found := member.parameter.handle.steps) != steps:
                raise Conflict(
                    f"the parameter {member.parameter.name!r} is at step {found} on the server, but {whose} is at "
                    f"step {steps}. Load both from one checkpoint, or make the optimizer with restart=True."
                )

    def _has_gradient(self) -> bool:
        return any(member.parameter.has_gradient or member.scaled_norm is not None for member in self._members)

    def _measure(self) -> None:
        if self._members and self._members[-1].scaled_norm is None:
            squares = self._members[0].parameter.client.sync([member.parameter.handle for member in self._members])
            for member, square in zip(self._members, squares):
                member.norm = math.sqrt(square)
                member.scaled_norm = torch.tensor([member.norm], dtype=torch.float64, device="cpu")

    def _end_round(self, decide: Callable[[Client, list[Handle]], None]) -> None:
        if self._members:
            decide(self._members[0].parameter.client, [member.parameter.handle for member in self._members])
        for member in self._members:
            member.parameter.has_gradient, member.scaled_norm = False, None
