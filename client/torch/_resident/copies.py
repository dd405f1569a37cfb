"""Copies that a state dict holds, where PyTorch's would hold the parameter's or the optimizer's own memory."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lossd.client.torch._internals import version


def _checksum(tensor: Tensor) -> int:
    return xxh3_64_intdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)


class Copy:
    def __init__(self, tensor: Tensor, revision: int | None) -> None:
        """`revision` is the parameter's that it holds, or None if it cannot be written back."""
        self.tensor, self.revision = weakref.ref(tensor), revision
        self.values = tensor.detach()  # which share its memory and its count of changes, and can outlive it
        self.version = version(tensor)
        self.checksum: int | None = _checksum(self.values)

    def is_edited(self) -> bool:
        """PyTorch does not count changes through `data` or NumPy, so the first look compares the bytes too."""
        if version(self.values) != self.version or (self.checksum and self.checksum != _checksum(self.values)):
            return True
        self.checksum = None
        return False

    def note_written(self, revision: int) -> None:
        self.revision, self.version, self.checksum = revision, version(self.values), None


class Copies(list[Copy]):
    """Notices edits such as `model.state_dict()[name].zero_()`, which are meant for what is on the server."""

    def watch(self, tensor: Tensor, revision: int | None = None) -> Tensor:
        self.append(Copy(tensor, revision))
        return tensor

    def among(self, values: Iterable[object], revision: int) -> Tensor | None:
        """A copy of that revision, if one of the values is that."""
        current = {id(each): each for copy in self if copy.revision == revision and (each := copy.tensor()) is not None}
        return next((current[id(value)] for value in values if id(value) in current), None) if current else None

    def edited(self) -> list[Copy]:
        """It forgets the others once nobody else has them."""
        edited = [copy for copy in self if copy.is_edited()]
        self[:] = [copy for copy in self if copy in edited or copy.tensor() is not None]
        return edited

    def forget_edited(self) -> bool:
        """Tells whether there were any."""
        for copy in (edited := self.edited()):
            self.remove(copy)
        return bool(edited)
