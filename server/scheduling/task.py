"""All that the scheduler knows about a call's work: it is an iterator of stages.

Ops write it as a generator. Each `yield` hands over a stage, and returns once all of that stage has run.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lossd.protos.tensors import Spec
from lossd.server.kernels import Launch


class BatchGroup(NamedTuple):
    """Stages with equal keys run their n-th slices in one batch, as calls on one head do to share its matrix products.

    `share` is the part of such a batch that this stage fills.
    """

    key: Hashable
    share: float


@dataclass(slots=True)
class Stage:
    """Slices of work, perhaps none, that may run in any order and on several threads at once."""

    slices: int
    slice_bytes: int  # the measure of a slice's work

    launch: Callable[[int], Launch]
    """The work of one slice. Called only when it runs, so this is where to make its scratch arrays."""

    collect: Callable[[int, Launch], None] | None = None
    """Called on the same thread, once a slice's launch has written its results."""

    batch_group: BatchGroup | None = None

    is_even: bool = False
    """Whether its time follows its bytes, at about the speed of memory, so that those tell a short stage."""

    late_results: Mapping[str, Spec] | None = None
    """Of a first stage: results whose size depends on values. Once admitted they join the others, before it runs."""

    prefix_bytes: Callable[[int], int] | None = None
    """Of a first stage: slices 0 to i touch only the first `prefix_bytes(i)` bytes of the input that its program
    `streams`, and of any result that lies over that input."""


type Stages = Iterator[Stage]

NO_WORK = Stage(0, 0, list[Launch]().__getitem__)
