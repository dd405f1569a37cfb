"""Back ends for a test's server, which stand in front of the device's and act before its kernels."""

import dataclasses
from pathlib import Path

from lossd.server.kernels import DoesNotFit

from .servers import FIND_SUPPORT


class Hooked:
    """Calls `hook(backend, launch)` where the launch's kernel would start."""

    def __init__(self, backend, hook):
        self._backend, self._hook = backend, hook

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, launches):
        def kernel(backend, *arguments, **arrays):
            for launch in launches:
                self._hook(backend, launch)
            launches[0].kernel(backend, *arguments, **arrays)

        self._backend.run([dataclasses.replace(launch, kernel=kernel) for launch in launches])


def hooked(hook):
    """The options of a Server whose hook is this expression, which may use this module's names."""
    return {
        "prelude": f"{FIND_SUPPORT}from support.hooks import *",
        "backend": f"lambda backend: Hooked(backend, {hook})",
    }


def failing_steps(plan):
    """Each upload of a step's row list, and each update, takes a character from the file, and fails at an x."""

    def take_turn():
        faults = Path(plan).read_text()
        Path(plan).write_text(faults[1:])
        if faults.startswith("x"):
            raise DoesNotFit("a planted fault")

    def hook(backend, launch):
        if "optimize" not in vars(backend):
            optimize = backend.optimize
            backend.optimize = lambda *arguments, **arrays: take_turn() or optimize(*arguments, **arrays)
        if any(each.dtype == "int64" for each in launch.reads.values()):
            take_turn()

    return hook
