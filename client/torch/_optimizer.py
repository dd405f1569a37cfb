"""One optimizer for local and remote parameters."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lossd.client._checks import checked_flag
from lossd.client._concurrency.signals import BrokenOff, breaking_off, uninterrupted
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.protos.errors import Conflict, InvalidArgument, LossdError, Unavailable

from ._autograd import eager
from ._internals import UnscalingOptimizer, hooks, mark_stepped, version
from ._members import Group, Members
from ._parameters import Parameter

_ALGORITHMS: dict[str, type[torch.optim.Optimizer]] = {
    kind.__name__.lower(): kind
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SparseAdam)
}
_NOT_MATHEMATICS = {"foreach", "fused", "capturable", "differentiable"}


def _algorithm(given: object) -> str:
    for name, kind in _ALGORITHMS.items():
        if given is kind or str(given).lower().replace("_", "") == name:
            return name
    raise InvalidArgument(
        f"remote parameters cannot use {getattr(given, '__name__', given)}. Give their group an 'algorithm' of its "
        f"own: one of {', '.join(kind.__name__ for kind in _ALGORITHMS.values())}."
    )


def _tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [grad for tensor in _tensors(optimizer) if (grad := tensor.grad) is not None]


def _by_value(settings: Group) -> Group:
    """Schedulers change a tensor in place, so two groups that shared one would each change it."""

    def plain(value: Any) -> Any:
        return (
            tuple(map(plain, value)) if type(value) is tuple else value.item() if isinstance(value, Tensor) else value
        )

    return {name: plain(value) for name, value in settings.items()}


class _OpenStep(NamedTuple):
    """A step whose remote half has no answer yet, and what its local half needs."""

    scale: float
    steps: dict[str, int]  # before it
    gradients: list[tuple[Tensor, int]]  # each with its count of changes in place


class Optimizer(UnscalingOptimizer):
    """Steps the optimizer `local` and the server's `parameters` as one. `local` may be None.

    Remote parameters follow the algorithm and settings of `local`. For others, give groups as PyTorch takes them:
    `{"params": [table], "algorithm": "adagrad", "lr": 0.1}`.

    A step uses up the remote gradients, and leaves alone a remote parameter that got none, as PyTorch does after
    `zero_grad(set_to_none=True)`.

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
        given = [parameters] if isinstance(parameters, Parameter | dict) else list(parameters)
        groups = [each for each in given if isinstance(each, dict)]
        if bare := [each for each in given if not isinstance(each, dict)]:
            groups.insert(0, {"params": bare})
        self.local, self._members = local, Members(restart=checked_flag("restart", restart))
        self._open_step: _OpenStep | None = None
        self._groups: list[tuple[Group, Group]] = []  # each with the settings that it follows, as they last were
        self._watched: set[Tensor] = set()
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
        listed = [given] if isinstance(given, Parameter | Tensor) else list(given)
        if self.local and not any(isinstance(each, Parameter) for each in listed):
            self.local.add_param_group(param_group | {"params": listed})
        else:
            self._add_remote(listed, {name: value for name, value in param_group.items() if name != "params"})
        if self.local and any(parameter.handle.world_size > 1 for parameter in self._members):
            for tensor in {each for each in _tensors(self.local) if each.requires_grad} - self._watched:
                tensor.register_post_accumulate_grad_hook(self._members.note_backward)  # type: ignore[no-untyped-call]
                self._watched.add(tensor)

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        set_to_none = checked_flag("set_to_none", set_to_none)
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._settle()
            self._members.drop_gradients()
            if self.local:
                self.local.zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float, *, error_if_nonfinite: bool = False) -> Tensor:
        """Clip the local and remote gradients by their joint 2-norm, and return that."""
        self._settle()
        self._members.measure()
        grads = _gradients(self)
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = torch.nn.utils.get_total_norm(
            dense, error_if_nonfinite=checked_flag("error_if_nonfinite", error_if_nonfinite)
        )
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # PyTorch's formula, whose own code takes no sparse gradient
        for grad in grads:
            grad.mul_(factor.to(grad.device))
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The remote step comes first, so that if it is refused nothing has changed. Ctrl-C waits for both."""
        if self._settle():  # so this is that step again
            return None
        with torch.enable_grad():
            loss = closure and closure()
        # GradScaler sets these two. It deletes them after a step that succeeds, but would reuse them after a failure.
        found_inf, grad_scale = vars(self).pop("found_inf", None), vars(self).pop("grad_scale", None)
        if found_inf:
            self._members.drop_gradients()
        else:
            self._update(1.0 if grad_scale is None else 1 / float(grad_scale))
        if found_inf is not None:
            vars(self).update(found_inf=found_inf, grad_scale=grad_scale)
        if self.local:
            mark_stepped(self.local)
        return loss

    @eager
    def _update(self, scale: float) -> None:
        self._follow()
        self._members.check_steps()
        # A signal's handler may save a checkpoint, so it runs between two attempts rather than in the middle of one.
        started = time.monotonic()
        while not self._attempt(scale, time.monotonic() - started):
            continue

    def _attempt(self, scale: float, seconds_spent: float) -> bool:
        """Tells whether the step was taken, which only BrokenOff can prevent without an error."""
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._open_step = step = _OpenStep(scale, self._members.steps(), self._local_gradients())
            try:
                with breaking_off():
                    self._members.step(scale, seconds_spent, if_in_doubt=self._settle)
            except BrokenOff:
                return self._settle()
            except BaseException as error:
                with contextlib.suppress(LossdError):  # then the optimizer's next call finds out
                    if not isinstance(error, Unavailable) and self._settle() and isinstance(error, LossdError):
                        return True
                raise
            if self._open_step is step:  # or a handler has settled it
                self._open_step = None
                self._update_local(scale)
        return True

    def _update_local(self, scale: float) -> None:
        if self.local:
            for grad in _gradients(self.local) if scale != 1 else ():
                grad.mul_(scale)
            self.local.step()

    def _local_gradients(self) -> list[tuple[Tensor, int]]:
        return [(grad, version(grad)) for grad in _gradients(self.local)] if self.local else []

    @eager
    def _settle(self) -> bool:
        """If the server has taken a step that raised, take its local half. Tells whether that was so."""
        if (step := self._open_step) is None:
            return False
        with uninterrupted(WRITE_GRACE_SECONDS):
            is_taken = self._members.settle()
            if self._open_step is not step:  # a signal's handler has settled it meanwhile
                return is_taken or self._members.steps() != step.steps
            self._open_step = None
            if is_taken:
                before, now = (
                    [(id(grad), n) for grad, n in each] for each in (step.gradients, self._local_gradients())
                )
                if before != now:
                    raise Conflict(
                        "the server has taken the step that raised, but the local gradients have changed since, so the "
                        "local parameters cannot follow. Resume from a checkpoint."
                    )
                self._update_local(step.scale)
        return is_taken

    def state_dict(self) -> dict[str, Any]:
        """The remote parameters' values and state stay on the server: see `Client.save`."""
        try:
            self._settle()
        except LossdError:
            if self._open_step is None:  # or the server is gone, and the state before that step is still worth saving
                raise
        for hook in hooks(self, "state_dict", "pre"):
            hook(self)
        state = {
            "local": self.local and self.local.state_dict(),
            "groups": [{name: value for name, value in group.items() if name != "params"} for group, _ in self._groups],
            "followed": [dict(followed) for _, followed in self._groups],
            "steps": self._members.steps(),
        }
        return self._through(hooks(self, "state_dict", "post"), state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call it after `Client.load`. Raises Conflict unless the server's parameters are at the same step."""
        state = self._through(hooks(self, "load_state_dict", "pre"), dict(state_dict))
        names = list(self._members.steps())
        if list(state.get("steps", ())) != names or len(state.get("groups", ())) != len(self._groups):
            raise InvalidArgument(f"the state is not that of an optimizer with the remote parameters {names}.")
        self._members.resume(state["steps"].values())
        self._open_step = None
        if self.local:
            self.local.load_state_dict(state["local"])
        for (group, followed), saved, saved_followed in zip(
            self._groups, state["groups"], state["followed"], strict=True
        ):
            group.update(_by_value(saved))
            followed.clear()
            followed.update(_by_value(saved_followed))
        for hook in hooks(self, "load_state_dict", "post"):
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("an optimizer of remote parameters cannot be copied or pickled. Use its state_dict().")

    def _through(self, chain: Iterable[Callable[..., Any]], state: dict[str, Any]) -> dict[str, Any]:
        for hook in chain:
            state = hook(self, state) or state
        return state

    def _add_remote(self, parameters: list[Any], own: Group) -> None:
        for each in parameters:
            if not isinstance(each, Parameter):
                raise InvalidArgument(f"a remote group takes only remote Parameters; got a {type(each).__name__}.")
        algorithm = _algorithm(own.pop("algorithm", type(self.local) if self.local else "an unnamed algorithm"))
        kind = _ALGORITHMS[algorithm]
        inherited, changing = self._inheritance() if type(self.local) is kind else ({}, set())
        defaults = kind([torch.empty(0)]).defaults  # type: ignore[call-arg]
        if unknown := own.keys() - defaults.keys() - {"name", "initial_lr"}:
            raise InvalidArgument(f"{kind.__name__} has no setting {sorted(unknown)[0]!r}.")
        self.defaults = self.defaults or defaults  # schedulers look here for a momentum, and then in every group
        shared = self._shared_tensors(own)
        group: Group = _by_value(self.defaults | defaults | inherited) | own | _by_value(shared)
        group["algorithm"] = algorithm
        first = self.local.param_groups[0] if self.local else {}
        changing = changing - own.keys() | {name for name, value in shared.items() if value is first.get(name)}
        settings = defaults.keys() - _NOT_MATHEMATICS - ({"decoupled_weight_decay"} if algorithm == "adamw" else set())
        trainable = [each for each in parameters if each.handle.trainable]
        group["params"] = self._members.add(trainable, group, sorted(settings))
        self._groups.append((group, {name: group[name] for name in settings & changing}))

    def _shared_tensors(self, settings: Group) -> Group:
        """Those of the settings that are another group's tensor, such as its learning rate."""
        others = {id(value) for group in self.param_groups for value in group.values() if isinstance(value, Tensor)}
        return {name: value for name, value in settings.items() if id(value) in others}

    def _inheritance(self) -> tuple[Group, set[str]]:
        """The local optimizer's settings, and those of them that its first group stands for."""
        assert self.local
        defaults, (first, *others) = self.local.defaults, self.local.param_groups
        at_start = first | {"lr": first.get("initial_lr", first["lr"])}
        shown = {name for name in defaults if not others or at_start[name] == defaults[name]}
        return defaults | {name: first[name] for name in shown}, shown

    def _follow(self) -> None:
        """Pass on changes to the first local group, as by a scheduler of `local`, unless a remote group has its own."""
        for group, followed in self._groups:
            for name, last in list(followed.items()):
                if "initial_lr" in group or group[name] != last:
                    del followed[name]
                else:
                    group[name] = followed[name] = _by_value(self.param_groups[0])[name]
