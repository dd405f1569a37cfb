"""How a server is set up."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from . import cgroups


def usable_cpus() -> int:
    """Within the process's affinity mask and its cgroups' quotas."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.ceil(min([allowed, *cgroups.cpu_limits()]))


def half_the_memory() -> int:
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()]) // 2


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
