"""What an op makes of a request, and all that the scheduler knows about it."""

import abc
from collections.abc import Mapping
from types import MappingProxyType

from ..protos.tensors import Spec
from .kernels import Launch


class Task(abc.ABC):
    """A checked request, cut into slices that may run in any order and on several threads at once."""

    slices: int
    slice_bytes: int  # the measure of a slice's work

    late_results: Mapping[str, Spec] = MappingProxyType({})
    """Results whose size depends on values. Once admitted they join the others, before the first launch."""

    @abc.abstractmethod
    def launch(self, index: int) -> Launch:
        """The work of one slice. Called only when it runs, so this is where to make its scratch arrays."""

    def collect(self, index: int, launch: Launch) -> None:
        """Called once a slice's launch has written its results."""

    def finish(self) -> "Task | None":
        """Called after the last slice. May return a further task, which needs what this one has computed."""
