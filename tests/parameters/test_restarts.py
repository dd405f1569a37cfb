"""No training is lost when a server stops, and none is overwritten or misread after it has crashed."""

import contextlib
import re
import resource
import signal
import subprocess

import numpy as np
import psutil
import pytest
from support.gates import GatedServer
from support.servers import CACHE, Server, eventually, free_address
from support.tables import new_table, steps_in, train

from lossd.client import Conflict, connect

AS_PROCESS_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]


def stop(server, number=signal.SIGTERM):
    server.process.send_signal(number)
    assert server.exit_status() == 0, server.log()


@pytest.fixture
def named(tmp_path):
    """Starts a named server, always at one address."""
    address = free_address()

    def start(*flags):
        return Server("--name", "a", "--state-dir", tmp_path, "--listen", address, *flags)

    start.address = address
    return start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_server_saves_each_run_with_unsaved_training_and_says_how_to_load_it(tmp_path, number):
    flags, home = ("--state-dir", "~/x"), {"HOME": str(tmp_path), "XDG_CACHE_HOME": CACHE}
    with Server(*flags, env=home) as server:
        for run in "untrained", "saved", "trained on", "its checkpoint deleted":
            with connect(server.address, run=run) as client:
                table = train(client, new_table(client), 0 if run == "untrained" else 2)
                client.save("own")
                train(client, table, run == "trained on")
                client.delete_checkpoint("own" if "deleted" in run else "another")
        stop(server, number)
        advice = re.findall(r"--state-dir (\S+) and call connect\(ADDRESS, run='(.*)'\).load\('(.*)'\)", server.log())
    assert [each[:2] for each in advice] == [(f"{tmp_path}/x", run) for run in ("its checkpoint deleted", "trained on")]
    with Server(*flags, env=home) as server:
        for (_, run, name), steps in zip(advice, [2, 3], strict=True):
            with connect(server.address, run=run) as client:
                assert client.list_parameters() == {}
                assert steps_in(client, client.load(name)["table"]) == steps


def test_a_server_under_nohup_outlasts_a_hang_up():
    with Server(prelude="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)") as server:
        server.process.send_signal(signal.SIGHUP)
        with connect(server.address) as client:
            assert steps_in(client, train(client, new_table(client))) == 1
            assert client.is_serving()


def test_a_server_whose_last_save_fails_keeps_its_parameters_and_tries_again(named):
    with named() as server, connect(server.address) as client:
        train(client, new_table(client, rows=2**17), 2)
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        server.process.terminate()
        eventually(lambda: "File too large. It keeps them, and tries again for 25 seconds" in server.log())
        process.rlimit(psutil.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert server.exit_status() == 0
    with named("--drain-seconds", 0.1) as server, connect(server.address) as client:
        assert steps_in(client, "table") == 2
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (2**20, 2**20))
        server.process.terminate()
        assert server.exit_status() == 1


def test_a_job_neither_reads_nor_saves_a_state_from_before_a_crash(named):
    with connect(named.address) as job, connect(named.address, run="late") as late:
        with named() as server:
            first = train(job, new_table(job))
            frozen = job.put("frozen", [1.0])
            late.put("frozen", [1.0])
            stop(server)
        with named():
            assert steps_in(job, first) == 1  # a stop has lost nothing
            job.save("first")
            table = train(job, job.attach("table"), 9)
            train(late, new_table(late))
            job.save("latest")
            late.save("latest")
        with named():
            attached = job.attach("table")
            for call in (
                lambda: job.get(table),
                lambda: job.get("table"),
                lambda: job.forward("embedding", input=[0], weight=table),
                lambda: job.save("latest"),
                lambda: late.save("latest"),  # which would leave the table out
            ):
                with pytest.raises(Conflict, match="has seen a later state of the parameter 'table'"):
                    call()
            assert (steps_in(job, first), steps_in(job, attached), job.get(frozen)) == (1, 1, [1])
            assert steps_in(late, late.load("latest")["table"]) == 1
            job.load("latest")
            assert steps_in(job, table) == steps_in(job, "table") == 10
            job.save("latest")


@pytest.mark.skipif(subprocess.run([*AS_PROCESS_1, "true"]).returncode != 0, reason="needs a namespace for processes")
def test_a_server_that_is_process_1_stops_at_once_while_it_warms_up(named, tmp_path):
    with named() as server, connect(server.address) as client:
        client.put("t", np.ones(3))
        stop(server)
    saved = (tmp_path / "server.safetensors").read_bytes()
    server = GatedServer("--name", "a", "--state-dir", tmp_path, shut=True, wrapper=AS_PROCESS_1)
    with contextlib.closing(server):
        eventually(lambda: "warming up" in server.log())
        (process,) = psutil.Process(server.process.pid).children()
        process.terminate()
        assert server.exit_status() == 128 + signal.SIGTERM
    assert (tmp_path / "server.safetensors").read_bytes() == saved


def test_a_restart_does_not_hide_that_a_jobs_table_was_replaced(named):
    with connect(named.address, timeout=60) as client:
        with named() as server, connect(named.address) as stranger:
            train(client, new_table(client), 2)
            client.save("last")
            new_table(stranger, exists="replace")
            stop(server)
        with named():
            eventually(lambda: not client.futures.list_ops().exception())
            with pytest.raises(Conflict, match="not the one that this job was training"):
                client.save("last")
