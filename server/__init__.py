"""The engine, and the server around it. `docs/architecture.md` describes its layers."""

from .app.embedded import EmbeddedEngine
from .app.settings import Settings, engine_settings
from .engine.catalogue import describe_ops
from .engine.engine import Outputs
from .telemetry.failures import StartupError, as_failure

__all__ = ["EmbeddedEngine", "Outputs", "Settings", "StartupError", "as_failure", "describe_ops", "engine_settings"]
