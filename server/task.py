"""What an op makes of a request, and all that the scheduler knows about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .kernels import Launch


def _nothing() -> None:
    pass


class Step(NamedTuple):
    """The work of one slice. `then` runs on the host once the launch has written its results."""

    launch: Launch
    rows: int
    then: Callable[[], None] = _nothing


@dataclass(slots=True)
class Task:
    """A checked request, cut into slices that may run in any order and on several threads at once."""

    slices: int
    slice_bytes: int  # the measure of a slice's work
    step: Callable[[int], Step]  # makes a slice's scratch arrays, so it is called only when the slice runs
    finish: Callable[[], None] = _nothing  # after the last slice
