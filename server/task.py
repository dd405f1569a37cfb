"""What an op makes of a request, and all that the scheduler knows about it."""

import abc

from .kernels import Launch


class Task(abc.ABC):
    """A checked request, cut into slices that may run in any order and on several threads at once."""

    slices: int
    slice_bytes: int  # the measure of a slice's work

    @abc.abstractmethod
    def launch(self, index: int) -> Launch:
        """The work of one slice. Called only when it runs, so this is where to make its scratch arrays."""

    def collect(self, index: int, launch: Launch) -> None:
        """Called once a slice's launch has written its results."""

    def finish(self) -> None:
        """Called after the last slice."""
