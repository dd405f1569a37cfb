"""Real trainers give the same weights with a model's tables offloaded as without, through a save and a resume.

Each script in `scripts/` is a user's program. It runs twice, with a new server each time: to `start` and to `resume`.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import Server, clean_environment, free_address
from support.shards import ShardSet

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).with_name("scripts")


def run(script, phase, folder, ranks=1, *arguments, shards=None):
    """With several ranks, it is started as torchrun would."""
    flags = "--state-dir", folder / "state", "--memory-limit", "10GiB"
    with ShardSet(shards, *flags) if shards else Server(*flags) as server, contextlib.ExitStack() as stack:
        host, port = free_address().split(":")
        common = {"LOSSD_ADDRESS": server.address, "MASTER_ADDR": host, "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
        common |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "WORLD_SIZE": str(ranks)}
        logs, processes = [folder / f"{phase}-{rank}.log" for rank in range(ranks)], []
        for rank, log in enumerate(logs):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            process = subprocess.Popen(
                [sys.executable, SCRIPTS / script, phase, *arguments],
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=clean_environment(**common, **place),
                start_new_session=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(end_with_children, process)
        for process, log in zip(processes, logs, strict=True):
            assert process.wait() == 0, "\n".join(each.read_text()[-4000:] for each in logs)
            assert "compared" in log.read_text()
        assert server.metric("lossd_requests_total") > 0


def end_with_children(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("devices", ["1", "2"])
def test_lightning(tmp_path, devices):
    for phase in "start", "resume":
        run("with_lightning.py", phase, tmp_path, 1, devices)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate(tmp_path, ranks):
    for phase in "start", "resume":
        run("with_accelerate.py", phase, tmp_path, ranks)


def test_hugging_faces_trainer_and_from_pretrained_without_lossd(tmp_path):
    for phase in "start", "resume":
        run("with_transformers.py", phase, tmp_path)
    loads = subprocess.run([sys.executable, SCRIPTS / "without_lossd.py"], cwd=tmp_path, capture_output=True, text=True)
    assert loads.returncode == 0, loads.stderr


@pytest.mark.fbgemm
def test_torchrecs_dlrm(tmp_path):
    for phase in "start", "resume":
        run("with_torchrec.py", phase, tmp_path)


@pytest.mark.parametrize("world_sizes", [(2, 3), (3, 2)], ids=str)
def test_ranks_with_unequal_batch_counts_resume_at_another_world_size(tmp_path, world_sizes):
    for phase, ranks in zip(["start", "resume"], world_sizes, strict=True):
        run("with_join.py", phase, tmp_path, ranks)


def test_they_do_on_shards_and_resume_on_fewer(tmp_path):
    run("with_join.py", "start", tmp_path, 2, shards=3)
    run("with_join.py", "resume", tmp_path, 3, shards=2)


def test_fsdp_ignores_a_table_or_is_refused(tmp_path):
    run("with_fsdp.py", "start", tmp_path, 2)


def test_a_4_gb_table_from_the_meta_device_trains_from_a_worker_under_1_gb(tmp_path):
    for phase in "start", "resume":
        run("from_meta.py", phase, tmp_path)
