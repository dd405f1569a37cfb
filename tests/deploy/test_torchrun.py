"""A job on two hosts, which are network namespaces, trains a table that neither of its servers could hold."""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path
from subprocess import CalledProcessError

import psutil
import pytest
import torch
from support.networks import two_hosts
from support.servers import eventually
from support.tools import run, running

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

ADDRESSES = "10.77.0.1", "10.77.0.2"


def processes_on(hosts):
    return [psutil.Process(int(pid)) for host in hosts for pid in run("ip", "netns", "pids", host[-1]).split()]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def hosts():
    with two_hosts(ADDRESSES) as hosts:
        try:
            yield hosts
        finally:
            kill(processes_on(hosts))


@contextlib.contextmanager
def torchrun(hosts, folder, per_node=1):
    """Its agent on each host. A host's name is its address, so that gloo and the rendezvous need no DNS."""
    folder.mkdir(exist_ok=True)
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]  # or a restarted rank may read a dead one's address
    command += [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", "--rdzv-id=job"]
    command += [Path(__file__).with_name("job.py"), folder, per_node]
    named = "unshare", "--uts", "sh", "-ec", 'hostname "$0"; exec "$@"'
    with contextlib.ExitStack() as stack:
        pairs = zip(hosts, ADDRESSES, strict=False)
        yield [stack.enter_context(running(*host, *named, address, *command)) for host, address in pairs]


def held_rank(hold, agents):
    """The process id of the last rank, once the job waits at that file."""
    eventually(lambda: hold.read_text() or any(each.poll() is not None for each in agents), 200)
    pid = int(hold.read_text())
    hold.unlink()
    return pid


def assert_ends_with_its_servers(agents, hosts):
    assert [each.wait(200) for each in agents] == [0] * len(agents)
    eventually(lambda: not processes_on(hosts))


def test_a_job_that_is_killed_resumes_to_the_unbroken_runs_weights(hosts, tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    with torchrun(hosts, unbroken) as agents:
        assert_ends_with_its_servers(agents, hosts)

    broken.mkdir()
    for step in 6, 10:
        (broken / f"hold-{step}").touch()
    with torchrun(hosts, broken) as agents:
        os.kill(held_rank(broken / "hold-6", agents), signal.SIGKILL)  # and torchrun restarts the job
        held_rank(broken / "hold-10", agents)
        servers = [each for each in processes_on(hosts) if "serve" in each.cmdline()]
        assert len(servers) == 2
        assert_refuses_strangers(hosts[1], (broken / "starts").read_text().split()[-1])
        kill(set(processes_on(hosts)) - set(servers))
        eventually(lambda: not processes_on(hosts))

    with torchrun(hosts[:1], broken, per_node=3) as agents:  # one host is gone for good
        assert_ends_with_its_servers(agents, hosts)

    starts = [line.split() for line in (broken / "starts").read_text().splitlines()]
    assert [(int(step), len(shards.split(","))) for step, shards in starts] == [(0, 2), (4, 2), (8, 3)]
    assert [each.partition(":")[0] for each in starts[1][1].split(",")] == list(ADDRESSES)
    weights = {step: [torch.load(each / f"weights-{step}.pt") for each in (broken, unbroken)] for step in (8, 12)}
    torch.testing.assert_close(*weights[8], rtol=0, atol=0)
    torch.testing.assert_close(*weights[12])  # to rounding, since ranks and shards add up in another order
    assert (weights[12][0][0] - weights[8][0][0]).abs().max() > 0.01
    for folder in unbroken, broken:
        shutil.rmtree(folder)  # two gigabytes, which pytest would keep


def assert_refuses_strangers(host, shards):
    ask = "import sys, lossd.client; lossd.client.connect(shards=sys.argv[1]).list_parameters()"
    with pytest.raises(CalledProcessError, match="TLS"):
        run(*host, sys.executable, "-c", ask, shards)
