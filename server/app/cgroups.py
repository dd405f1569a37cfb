"""The limits that Linux's control groups, v1 or v2, put on this process.

A container has its limits at the top of what it sees. Slurm and systemd put theirs anywhere between the top and
the process's own group, and each of those groups binds it.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def memory_limits() -> Iterator[int]:
    """In bytes. Above `memory.high` a process is not killed, but stalls."""
    for group in _groups("memory"):
        for name in "memory.max", "memory.high", "memory.limit_in_bytes":
            if (limit := _text(group / name)).isdecimal():
                yield int(limit)
        # v1 also tells the least limit of the ancestors, which a container may not see.
        yield from map(int, re.findall(r"hierarchical_memory_limit (\d+)", _text(group / "memory.stat")))


def cpu_limits() -> Iterator[float]:
    """In CPUs."""
    for group in _groups("cpu"):
        v1 = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        quota, period = _text(group / "cpu.max").split() or v1
        if quota.isdecimal() and period.isdecimal():
            yield int(quota) / int(period)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of its ancestors, as far as they are mounted."""
    memberships = [line.split(":", 2) for line in _text(PROCESS / "cgroup").split("\n") if line]
    own = {each: PurePosixPath(path) for _, controllers, path in memberships for each in controllers.split(",")}
    for line in filter(None, _text(PROCESS / "mountinfo").split("\n")):
        _, _, _, root, mount_point, *_, filesystem, _, options = line.split(" ")
        if filesystem == "cgroup2":
            group = own.get("")
        elif filesystem == "cgroup" and controller in options.split(","):
            group = own.get(controller)
        else:
            continue
        if group and group.is_relative_to(root := _unescaped(root)):
            inside = group.relative_to(root)
            if ".." not in inside.parts:  # which marks a group outside the cgroup namespace
                yield from (Path(_unescaped(mount_point), each) for each in (inside, *inside.parents))


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _text(file: Path) -> str:
    """Empty if it cannot be read, since a group has only the files of its version and its controllers."""
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
