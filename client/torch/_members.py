"""An optimizer's remote parameters: how PyTorch's tools see their gradients, and how their round ends."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lossd.client._client import Client
from lossd.client._concurrency.signals import uninterrupted
from lossd.client._handles import Handle
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.protos.errors import Conflict, InvalidArgument

from ._autograd import eager
from ._internals import TensorSubclass
from ._parameters import Parameter

Group = dict[str, Any]


class _StandIn(TensorSubclass):
    """Stands for a remote parameter in `param_groups`. Its `grad` is the norm of the remote gradient.

    That is all that GradScaler and clipping need: they find an overflow in it, and by scaling it in place they
    tell the step how to scale the remote gradient.
    """

    measure: Callable[[], Tensor | None]

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return self.measure()


@dataclass(eq=False)
class _Member:
    parameter: Parameter
    group: Group
    settings: list[str]  # the group's keys that the server needs
    steps: int = 0  # that the optimizer knows of
    norm: float = 0.0  # of the gradient, as measured
    scaled_norm: Tensor | None = None  # from then until the round ends

    def factor(self) -> float:
        """By which the gradient has been scaled since it was measured."""
        return float(self.scaled_norm) / self.norm if self.scaled_norm is not None and 0 < self.norm < math.inf else 1.0

    def rule(self, scale: float = 1.0) -> Group:
        return {name: self.group[name] for name in ("algorithm", *self.settings)} | {"scale": scale * self.factor()}


def _reserve(members: list[_Member]) -> None:
    if rules := {each.parameter.handle: each.rule() for each in members if each.parameter.requires_grad}:
        members[0].parameter.client.reserve(rules)


class Members:
    """With several ranks, all of them measure, step and drop gradients together."""

    def __init__(self, *, restart: bool) -> None:
        self._members: list[_Member] = []
        self._restart = restart
        self._others_may_have_added = False

    def __iter__(self) -> Iterator[Parameter]:
        return (member.parameter for member in self._members)

    def add(self, parameters: list[Parameter], group: Group, settings: list[str]) -> list[Tensor]:
        """Returns their stand-ins."""
        known = list(self)
        for each in parameters:
            if each in known or (known and each.client is not known[0].client):
                raise InvalidArgument(f"{each.name!r} is given twice, or has another client than the others.")
            known.append(each)
        members = [_Member(each, group, settings) for each in parameters]
        _reserve(members)
        self._members += members
        return list(map(self._stand_in, members))

    def _stand_in(self, member: _Member) -> Tensor:
        def measure() -> Tensor | None:
            if self._has_gradient():
                self.measure()
            return member.scaled_norm

        stand_in = _StandIn.of(torch.zeros(1, dtype=torch.float64, device="cpu"))
        stand_in.measure = measure
        return stand_in

    def note_backward(self, local: Tensor) -> None:
        """Other ranks are in a backward pass too, and may add to a remote gradient where this one does not."""
        self._others_may_have_added = True

    @eager
    def measure(self) -> None:
        if self._members and self._members[-1].scaled_norm is None:
            with uninterrupted(WRITE_GRACE_SECONDS):
                for member, square in zip(self._members, self._client().sync(self._handles()), strict=True):
                    member.norm = math.sqrt(square)
                    member.scaled_norm = torch.tensor([member.norm], dtype=torch.float64, device="cpu")
                    member.parameter.reopen = self._reopen if member.parameter.handle.world_size == 1 else None

    def _reopen(self) -> None:
        """A backward pass follows clipping, as when a loop is run again after an interrupt."""
        with uninterrupted(WRITE_GRACE_SECONDS):
            self._client().scale({member.parameter.handle: member.factor() for member in self._members})
            self._forget_round()

    @eager
    def drop_gradients(self) -> None:
        with uninterrupted(WRITE_GRACE_SECONDS):
            if self._members and self._has_gradient():
                self._client().skip(self._handles())
            self._end_round()

    def check_steps(self) -> None:
        if not self._restart:
            self._check_steps(self.steps().values(), "this optimizer")

    @eager
    def step(self, scale: float, seconds_spent: float, if_in_doubt: Callable[[], bool]) -> None:
        """If it raises, the next forward pass with one of the parameters calls `if_in_doubt` first."""
        try:
            if rules := {member.parameter.handle: member.rule(scale) for member in self._members}:
                client = self._client()
                client.step(rules, restart=self._restart, timeout=max(0, client.timeout - seconds_spent))
        except BaseException:
            for parameter in self:
                parameter.settle = if_in_doubt
            raise
        self._end_round()
        self._adopt_steps()

    @eager
    def settle(self) -> bool:
        """Whether a step that raised was taken all the same."""
        if is_taken := bool(self._members) and self._client().settle(self._handles()):
            self._end_round()
            self._adopt_steps()
        return is_taken

    def steps(self) -> dict[str, int]:
        return {member.parameter.name: member.steps for member in self._members}

    def resume(self, steps: Iterable[int]) -> None:
        before = self._handles()
        for parameter in self:
            parameter.attach()
        if self._handles() != before:  # some were loaded, so what was measured is gone
            self._forget_round()
        self._check_steps(steps, "the local state")
        _reserve(self._members)
        self._adopt_steps()

    def _client(self) -> Client:
        return self._members[0].parameter.client

    def _handles(self) -> list[Handle]:
        return [parameter.handle for parameter in self]

    def _has_gradient(self) -> bool:
        return self._others_may_have_added or any(
            member.parameter.has_gradient or member.scaled_norm is not None for member in self._members
        )

    def _end_round(self) -> None:
        self._forget_round()
        for parameter in self:
            parameter.has_gradient, parameter.settle = False, None

    def _forget_round(self) -> None:
        self._others_may_have_added = False
        for member in self._members:
            member.scaled_norm = member.parameter.reopen = None

    def _check_steps(self, expected: Iterable[int], whose: str) -> None:
        for parameter, steps in zip(self, expected, strict=True):
            if (found := parameter.handle.steps) != steps:
                raise Conflict(
                    f"the parameter {parameter.name!r} is at step {found} on the server, but {whose} is at "
                    f"step {steps}. Load both from one checkpoint, or make the optimizer with restart=True."
                )

    def _adopt_steps(self) -> None:
        self._restart = False
        for member in self._members:
            member.steps = member.parameter.handle.steps
