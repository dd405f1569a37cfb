"""The resident parameters of a server from its start to its stop."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from lossd.protos.errors import LossdError
from lossd.server.app.settings import Settings
from lossd.server.parameters.checkpoints import restarts
from lossd.server.parameters.checkpoints.claims import Claims
from lossd.server.parameters.checkpoints.jobs import Heartbeats
from lossd.server.parameters.checkpoints.runs import Checkpoints
from lossd.server.parameters.checkpoints.state_folder import StateFolder, file_name
from lossd.server.parameters.store import Store
from lossd.server.parameters.training.rounds import Rounds
from lossd.server.telemetry.failures import StartupError
from lossd.server.telemetry.metrics import Metrics


class Residents(NamedTuple):
    store: Store
    rounds: Rounds
    claims: Claims
    heartbeats: Heartbeats
    checkpoints: Checkpoints


@contextlib.contextmanager
def _for_the_operator() -> Iterator[None]:
    try:
        yield
    except LossdError as error:
        raise StartupError(str(error)) from None


@contextlib.asynccontextmanager
async def open_residents(
    store: Store, settings: Settings, metrics: Metrics, *, is_sound: Callable[[], bool]
) -> AsyncIterator[Residents]:
    """Training is saved after the block, unless that failed or the device is no longer sound."""
    gauges = {
        "resident_bytes": ("Memory that parameters take, with gradients and optimizer state.", store.nbytes),
        "resident_parameters": ("Parameters that the server holds.", store.count),
    }
    metrics.watch(gauges, {})
    folder = StateFolder(settings.state_dir or _default_state_dir(settings.name))
    claims, heartbeats = Claims(store, folder), Heartbeats()
    residents = Residents(store, Rounds(store), claims, heartbeats, Checkpoints(store, folder, claims, heartbeats))
    with contextlib.ExitStack() as stack:
        with _for_the_operator():
            if settings.name:
                stack.callback(restarts.claim_for_name(folder).close)
            stack.callback(claims.close)
            await restarts.load_common(store, settings.load)
            if settings.name:
                await restarts.restore(store, folder, claims)
        yield residents
        await residents.rounds.finish()
        with _for_the_operator():
            if is_sound() and settings.name:
                await restarts.save_everything(store, folder, settings.drain_seconds)
            elif is_sound():
                await restarts.save_unsaved_runs(store, residents.checkpoints, folder, settings.drain_seconds)


def _default_state_dir(name: str | None) -> Path:
    try:
        return platformdirs.user_state_path("lossd") / file_name(name or "default")
    except RuntimeError:  # a user without a home folder, as in some containers
        return Path(os.devnull, "no-home-folder")
