"""How a server is set up."""

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from lossd.protos.addresses import absolute_path
from lossd.protos.shards import WHOLE, Shard

from . import cgroups

MOST_THREADS = 1024


def parse_device(text: str) -> str:
    device = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise ValueError(f"{text!r} is not one of auto, cpu, cuda and cuda:N.")
    return device


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB, 8GiB or 8GB.")
    number, prefix, binary = match.groups()
    size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if size < 10**6:
        raise ValueError(f"{text!r} is less than 1MB. Give a unit, as in 8GiB.")
    if size > 2**60:
        raise ValueError(f"{text!r} is more than any machine has.")
    return size


def _parse_threads(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MOST_THREADS):
        raise ValueError(f"{text!r} is not a number from 1 to {MOST_THREADS}.")
    return int(text)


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
    default_gpu: int = 0  # that "cuda" means, and that "auto" tries first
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
    shard: Shard = WHOLE
    name: str | None = None  # a named server keeps its parameters over a restart
    state_dir: Path | None = None  # None is a folder for its name, under the user's state folder
    owns_process: bool = True  # false for an engine in a caller's process


_OF_AN_ENGINE: dict[str, Callable[[str], Any]] = {
    "device": parse_device,
    "threads": _parse_threads,
    "memory_limit": parse_size,
    "device_memory_limit": parse_size,
    "load": lambda text: list(map(absolute_path, text.split(os.pathsep))),
}


def engine_settings(state_dir: Path, default_gpu: int) -> Settings:
    """Those that an engine without a server has, from the variables. Raises ValueError for a wrong one."""
    given = {}
    for name, parse in _OF_AN_ENGINE.items():
        if text := os.environ.get(variable := f"LOSSD_{name.upper()}", "").strip():
            try:
                given[name] = parse(text)
            except ValueError as error:
                raise ValueError(f"{variable}: {error}") from None
    return Settings(default_gpu=default_gpu, state_dir=state_dir, owns_process=False, **given)
