"""Runs a batch of slices so that one request's failure is no other's."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np

from lossd.protos.errors import LossdError
from lossd.server.kernels import Backend, Launch
from lossd.server.telemetry.failures import as_failure

from .task import Stage

_log = logging.getLogger(__name__)


@np.errstate(all="ignore")  # NaN and inf are results
def run_batch(backend: Backend, batch: Sequence[tuple[Stage, int]]) -> tuple[int, dict[int, LossdError]]:
    """Return the number of rows, and the failures by their place in the batch."""
    failures: dict[int, LossdError] = {}
    groups: dict[Hashable, dict[int, Launch]] = {}
    rows = 0
    for place, (stage, index) in enumerate(batch):
        try:
            launch = stage.launch(index)
            groups.setdefault(launch.key() if len(batch) > 1 else None, {})[place] = launch
            rows += launch.rows
        except Exception as error:
            failures[place] = as_failure(error)

    for launches in groups.values():
        joined = len(launches) > 1 and _run_joined(backend, list(launches.values()))
        for place, launch in launches.items():
            stage, index = batch[place]
            try:
                if not joined:
                    backend.run([launch])
                if stage.collect:
                    stage.collect(index, launch)
            except Exception as error:
                failures[place] = as_failure(error)
    return rows, failures


def _run_joined(backend: Backend, launches: list[Launch]) -> bool:
    try:
        backend.run(launches)
    except Exception:
        _log.warning("a batch of %d failed, so its requests run one at a time", len(launches), exc_info=True)
        return False
    return True
