"""How a server is set up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import joblib
import psutil

# A container's memory limit, under cgroups v2 and v1.
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cpus() -> int:
    """Within the process's affinity mask and its container's quota."""
    return int(joblib.cpu_count())


def half_the_memory() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *[int(limit) for limit in limits if limit != "max"]]) // 2


@dataclass(frozen=True)
class Settings:
    listen: str = "127.0.0.1:50051"
    metrics: str | None = "127.0.0.1:9464"
    device: str = "auto"  # or "cpu", "cuda" or "cuda:N"
    threads: int = field(default_factory=usable_cpus)
    memory_limit: int = field(default_factory=half_the_memory)
    device_memory_limit: int | None = None  # None is most of what is free at the start
    drain_seconds: float = 25.0
    connection_seconds: float = 30.0  # gRPC's clients look for new replicas only when they reconnect
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None  # outranks `token`
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    load: Sequence[Path] = ()
    name: str | None = None  # a named server keeps its parameters over a restart
    state_dir: Path | None = None  # None is a folder for its name, under the user's state folder
