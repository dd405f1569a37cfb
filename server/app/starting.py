"""An engine as the settings describe it."""

import contextlib
from pathlib import Path

import platformdirs

from lossd.protos.errors import LossdError
from lossd.server.engine.engine import Engine
from lossd.server.kernels.cache import WITHOUT_A_HOME
from lossd.server.memory.host import HostMemory
from lossd.server.parameters.checkpoints.state_folder import file_name
from lossd.server.telemetry.failures import StartupError
from lossd.server.telemetry.metrics import Metrics

from .devices import Device
from .settings import Settings


async def start_engine(settings: Settings, device: Device, memory: HostMemory, metrics: Metrics) -> Engine:
    """Returns once it holds the parameters from its files."""
    memory.budget.limit -= device.pinned_bytes
    state_dir = settings.state_dir or _default_state_dir(settings)
    engine = Engine(device.backend, memory, metrics, state_dir, device.budget, settings.shard)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(engine.close)
        try:
            await engine.parameters.start(settings.load, is_named=bool(settings.name))
        except LossdError as error:
            raise StartupError(str(error)) from None
        on_failure.pop_all()
    return engine


def _default_state_dir(settings: Settings) -> Path:
    try:
        return platformdirs.user_state_path("lossd") / file_name(settings.name or "default")
    except RuntimeError:  # a user without a home folder, as in some containers
        return WITHOUT_A_HOME
