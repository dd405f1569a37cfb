"""Copies of a parameter that were handed out where PyTorch would hand out the parameter's own memory."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lossd.client.torch._internals import version


@dataclass(eq=False)
class _Copy:
    tensor: weakref.ref[Tensor]
    alias: Tensor  # which shares its memory and its count of changes, and can outlive it
    version: int
    is_current: bool = True

    def is_edited(self) -> bool:
        return version(self.alias) != self.version


class Copies:
    """Notices edits such as `model.state_dict()[name].zero_()`, which are meant for the parameter."""

    def __init__(self) -> None:
        self._copies: set[_Copy] = set()

    def watch(self, tensor: Tensor) -> None:
        self._copies.add(copy := _Copy(weakref.ref(tensor), tensor.detach(), version(tensor)))
        weakref.finalize(tensor, _forget_unless_edited, weakref.ref(self), weakref.ref(copy)).atexit = False

    def among(self, values: Iterable[object]) -> Tensor | None:
        """A current copy, if one of the values is that."""
        current = {
            id(tensor): tensor
            for copy in list(self._copies)
            if copy.is_current and (tensor := copy.tensor()) is not None
        }
        return next((current[id(value)] for value in values if id(value) in current), None) if current else None

    def outdate(self) -> None:
        """The parameter has changed."""
        for copy in list(self._copies):
            copy.is_current = False

    def take_edited(self) -> list[tuple[Tensor, bool]]:
        """Each with whether it was current. They are watched no longer."""
        edited = [copy for copy in list(self._copies) if copy.is_edited()] if self._copies else []
        self._copies.difference_update(edited)
        return [(copy.alias, copy.is_current) for copy in edited]

    def forget_unless_edited(self, copy: _Copy) -> None:
        if not copy.is_edited():
            self._copies.discard(copy)


def _forget_unless_edited(owner: weakref.ref[Copies], watched: weakref.ref[_Copy]) -> None:
    if (copies := owner()) and (copy := watched()):
        copies.forget_unless_edited(copy)
