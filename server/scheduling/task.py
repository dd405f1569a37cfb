"""What an op makes of a request, and all that the scheduler knows about it."""

import abc
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from lossd.protos.tensors import Spec
from lossd.server.kernels import Launch


class BatchGroup(NamedTuple):
    """Tasks with equal keys run their n-th slices in one batch, as calls on one head do to share its matrix products.

    `share` is the part of such a batch that this task fills.
    """

    key: Hashable
    share: float


class Task(abc.ABC):
    """A checked request, cut into slices that may run in any order and on several threads at once."""

    slices: int
    slice_bytes: int  # the measure of a slice's work
    batch_group: BatchGroup | None = None

    late_results: Mapping[str, Spec] = MappingProxyType({})
    """Results whose size depends on values. Once admitted they join the others, before the first launch."""

    @abc.abstractmethod
    def launch(self, index: int) -> Launch:
        """The work of one slice. Called only when it runs, so this is where to make its scratch arrays."""

    def collect(self, index: int, launch: Launch) -> None:
        """Called once a slice's launch has written its results."""

    def finish(self) -> "Task | None":
        """Called after the last slice. May return a further task, which needs what this one has computed."""
