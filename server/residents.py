"""The resident parameters of a server from its start to its stop."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

import platformdirs

from ..protos.errors import LossdError
from .failures import StartupError
from .metrics import Metrics
from .parameters.checkpoints import Checkpoints, escaped, load_common
from .parameters.meetings import Meetings
from .parameters.store import Store
from .settings import Settings


class Residents(NamedTuple):
    store: Store
    meetings: Meetings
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
    """A named server saves its parameters after the block, unless that failed or the device is no longer sound."""
    gauges = {
        "resident_bytes": ("Memory that parameters take, with gradients and optimizer state.", store.nbytes),
        "resident_parameters": ("Parameters that the server holds.", store.count),
    }
    metrics.watch(gauges, {})
    with _for_the_operator():
        name = escaped("name", settings.name or "default")
    folder = settings.state_dir or platformdirs.user_state_path("lossd") / name
    with contextlib.closing(Checkpoints(store, folder)) as checkpoints:
        with _for_the_operator():
            await load_common(store, settings.load)
            if settings.name:
                await checkpoints.restore_all()
        yield (residents := Residents(store, Meetings(store), checkpoints))
        await residents.meetings.finish()
        if settings.name and is_sound():
            with _for_the_operator():
                await checkpoints.save_all()
