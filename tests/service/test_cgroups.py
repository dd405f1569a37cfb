"""The default memory limit and threads, on made-up trees of cgroups."""

import os
from types import SimpleNamespace

import psutil
import pytest
from support.servers import Server

from lossd.server.app import cgroups
from lossd.server.app.settings import Settings

GIB, V1_UNLIMITED = 2**30, 9223372036854771712
V2 = [("/", "v2", "cgroup2", "rw,nsdelegate")]


def v1(root="/"):
    mounts = [("cpuset", "rw,cpuset"), ("cpu,cpuacct", "rw,cpu,cpuacct"), ("memory", "rw,memory")]
    return [(root, folder, "cgroup", options) for folder, options in mounts] + V2


# The process's groups, the mounts, the files, and the GiB and threads that follow on a machine with 64 of each.
MACHINES = {
    "systemd": (
        "0::/a.slice/b:c.service",
        V2,
        {"v2/a.slice/b:c.service/memory.max": 8 * GIB, "v2/a.slice/b:c.service/cpu.max": "250000 100000"},
        (4, 3),
    ),
    "Slurm, v2": (
        "0::/job/step/task",
        V2,
        {"v2/job/memory.max": 4 * GIB, "v2/job/step/memory.max": 8 * GIB, "v2/job/step/task/memory.max": "max"}
        | {"v2/job/cpu.max": "10000 100000", "v2/job/step/cpu.max": "max 100000", "v2/other/memory.max": GIB},
        (2, 1),
    ),
    "Slurm, v1": (
        "5:cpuset:/other\n4:memory:/job/step\n3:cpu,cpuacct:/job\n1:name=systemd:/\n0::/",
        v1(),
        {"memory/job/memory.limit_in_bytes": 4 * GIB, "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED}
        | {"cpu,cpuacct/job/cpu.cfs_quota_us": 100000, "cpu,cpuacct/job/cpu.cfs_period_us": 50000}
        | {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000},
        (2, 2),
    ),
    "throttled memory": ("0::/a", V2, {"v2/a/memory.max": 8 * GIB, "v2/a/memory.high": 6 * GIB}, (3, 64)),
    "a container with a namespace": ("0::/", V2, {"v2/memory.max": 2 * GIB, "v2/cpu.max": "400000 100000"}, (1, 4)),
    "a container without": (
        "4:memory:/pod x/1/inner\n3:cpu,cpuacct:/pod x/1",
        v1(r"/pod\040x/1"),
        {"memory/inner/memory.limit_in_bytes": 2 * GIB}
        | {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
        (1, 4),
    ),
    "an ancestor out of sight": (
        "4:memory:/pod/1",
        v1("/pod/1"),
        {"memory/memory.stat": f"cache 0\nhierarchical_memory_limit {2 * GIB}\nhierarchical_memsw_limit 1"},
        (1, 64),
    ),
    "another group's mount": ("4:memory:/mine", v1("/other"), {"memory/memory.limit_in_bytes": GIB}, (32, 64)),
    "outside the namespace": ("0::/../mine", V2, {"v2/memory.max": GIB}, (32, 64)),
    "limits above the machine": ("0::/", V2, {"v2/memory.max": 99 * GIB, "v2/cpu.max": "9900000 100000"}, (32, 64)),
    "no cgroups": ("", [], {}, (32, 64)),
}


def build(folder, memberships, mounts, files):
    lines = [
        f"30 20 0:30 {root} {folder}/c\\040groups/{name} rw shared:9 - {kind} {kind} {options}"
        for root, name, kind, options in mounts
    ]
    (folder / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *lines, ""]))
    (folder / "cgroup").write_text(f"{memberships}\n")
    for name, content in files.items():
        (path := folder / "c groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")


@pytest.mark.parametrize("machine", MACHINES)
def test_the_defaults_follow_the_least_limit(tmp_path, monkeypatch, machine):
    *tree, (gibibytes, threads) = MACHINES[machine]
    build(tmp_path, *tree)
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    assert (Settings().memory_limit, Settings().threads) == (gibibytes * GIB, threads)


def test_a_server_in_a_job_keeps_to_its_limits(tmp_path):
    build(tmp_path, "0::/job/step", V2, {"v2/job/memory.max": GIB, "v2/job/cpu.max": "100000 100000"})
    prelude = f"from lossd.server.app import cgroups; cgroups.PROCESS = cgroups.Path({str(tmp_path)!r})"
    with Server(prelude=prelude) as server:
        assert server.metric("lossd_memory_limit_bytes") == GIB // 2
        assert server.metric("lossd_info", threads="1") == 1
