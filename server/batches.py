"""Runs a batch of slices so that one request's failure is no other's."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from ..protos.errors import LossdError
from .kernels import Backend
from .task import Step, Task

_log = logging.getLogger(__name__)


def as_failure(error: Exception) -> LossdError:
    """What to tell the caller. The details of a fault go to the log."""
    if isinstance(error, LossdError):
        return error.with_traceback(None)  # whose frames would keep the call's tensors
    _log.error("a request failed", exc_info=error)
    return LossdError(f"the server failed with {type(error).__name__}; its log has the details.")


@np.errstate(all="ignore")  # NaN and inf are results
def run_batch(backend: Backend, batch: Sequence[tuple[Task, int]]) -> tuple[int, dict[int, LossdError]]:
    """Return the number of rows, and the failures by their place in the batch."""
    failures: dict[int, LossdError] = {}
    groups: dict[Hashable, dict[int, Step]] = {}
    rows = 0
    for place, (task, index) in enumerate(batch):
        try:
            step = task.step(index)
            groups.setdefault(step.launch.key() if len(batch) > 1 else None, {})[place] = step
            rows += step.rows
        except Exception as error:
            failures[place] = as_failure(error)

    for steps in groups.values():
        joined = len(steps) > 1 and _run_joined(backend, steps)
        for place, step in steps.items():
            try:
                if not joined:
                    backend.run([step.launch])
                step.then()
            except Exception as error:
                failures[place] = as_failure(error)
    return rows, failures


def _run_joined(backend: Backend, steps: dict[int, Step]) -> bool:
    try:
        backend.run([step.launch for step in steps.values()])
    except Exception:
        _log.warning("a batch of %d failed, so its requests run one at a time", len(steps), exc_info=True)
        return False
    return True
