"""Jobs that know nothing of each other do not undo each other's work."""

import os
import signal

import psutil
import pytest
from support.oracle import refusal
from support.servers import Server, running_python
from support.tables import add_ones, new_table, steps_in, train

from lossd.client import Conflict, StorageError, connect


@pytest.fixture
def join(tcp_server, run):
    return lambda: connect(tcp_server.address, run=run, timeout=60)


@pytest.fixture
def private(monkeypatch, tmp_path):
    """Connects to a private server from a folder of the given name."""
    for name in [name for name in os.environ if name.startswith("LOSSD_")]:
        monkeypatch.delenv(name)

    def start(folder, **options):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        return connect(**options)

    return start


def test_scripts_in_different_folders_keep_their_own_checkpoints(private, tmp_path):
    with private("a") as first, private("b") as second:
        for steps, client in enumerate([first, second], 1):
            train(client, new_table(client), steps)
            client.save("final")
    assert [str(path.relative_to(tmp_path)) for path in sorted(tmp_path.rglob("*")) if path.is_file()] == [
        f"{folder}/lossd-checkpoints/run-/final.safetensors" for folder in "ab"
    ]
    with private("b", state_dir="../a/lossd-checkpoints") as client:
        assert steps_in(client, client.load("final")["table"]) == 1


def test_runs_share_a_folder_and_a_clash_shows_before_training(private, tmp_path):
    with private("a") as first, private("a") as second, connect(second.address, run="other") as other:
        table = new_table(first)
        with pytest.raises(Conflict, match=r"another server is training the run '' .* another run="):
            new_table(second)
        assert second.list_parameters() == {}
        second.put("frozen", [1.0])
        train(other, new_table(other))
        other.save("last")
        first.delete(table)
        new_table(second)
    assert [path.name for path in (tmp_path / "a").rglob("*")] == ["lossd-checkpoints", "run-other", "last.safetensors"]


def test_a_private_server_outlasts_its_jobs_signals_and_leaves_nothing_unasked(private, tmp_path):
    others = set(psutil.Process().children())
    with private("a") as client:
        table = train(client, new_table(client))
        (server,) = set(psutil.Process().children()) - others
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP:
            server.send_signal(number)
        assert steps_in(client, train(client, table)) == 2
        assert client.is_serving()
    assert list((tmp_path / "a").iterdir()) == []


def test_a_state_folder_is_for_a_private_server(tcp_server):
    assert "--state-dir" in refusal(connect, tcp_server.address, state_dir="here")


def test_a_server_without_a_writable_folder_trains_and_says_that_it_cannot_save(tmp_path):
    (tmp_path / "file").touch()
    with Server("--state-dir", tmp_path / "file/state") as server, connect(server.address) as client:
        table = new_table(client)
        assert "the run '' cannot be saved" in server.log()
        assert steps_in(client, train(client, table)) == 1
        with pytest.raises(StorageError, match="Not a directory"):
            client.save("last")


def test_a_load_does_not_roll_back_another_live_job(join):
    with join() as job:
        with join() as other:
            mine, theirs = train(job, new_table(job, "mine")), train(other, new_table(other, "theirs"))
            job.save("last")
            train(job, mine), train(other, theirs)
            with pytest.raises(Conflict, match="another job is training the parameter 'theirs'"):
                job.load("last")
            assert (steps_in(job, "mine"), steps_in(job, "theirs")) == (2, 2)
            job.load("last", only="mine")
            assert (steps_in(job, "mine"), steps_in(other, train(other, theirs))) == (1, 3)
            job.load("last", take_over=True)
            train(other, other.attach("theirs"))
        job.load("last")
        assert steps_in(job, "theirs") == 1


def test_a_rank_may_load_what_it_or_its_fellow_ranks_train(join):
    with join() as first, join() as second:
        shared = new_table(first, world_size=2), second.attach("table", rank=1, world_size=2)
        train(second, new_table(second, "the second rank's alone"))
        first.save("start")
        for future in [client.futures.step(each, "sgd") for client, each in zip([first, second], shared, strict=True)]:
            future.result()
        add_ones(second, shared[1])
        assert len(first.load("start")) == 2


def test_a_job_that_was_killed_does_not_keep_its_successor_from_loading(join, tcp_server, run):
    script = """
        from support.tables import new_table, train
        from lossd.client import connect

        client = connect(sys.argv[1], run=sys.argv[2])
        table = train(client, new_table(client))
        client.save("last")
        train(client, table)
        print(flush=True)
        sys.stdin.read()
    """
    with join() as successor:
        with running_python(script, tcp_server.address, run) as job:
            job.stdout.readline()
            with pytest.raises(Conflict, match="another job is training"):
                successor.load("last")
        assert steps_in(successor, successor.load("last")["table"]) == 1


def test_a_job_that_was_replaced_does_not_save_the_other_over_its_checkpoint(join):
    with join() as job, join() as twin:
        train(job, new_table(job), 3)
        job.save("latest")
        new_table(twin, exists="replace")
        with pytest.raises(Conflict, match="not the one that this job was training"):
            job.save("latest")
        job.attach("table")
        job.save("the twin's")
        assert steps_in(job, job.load("latest")["table"]) == 3


@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_a_job_does_not_save_once_another_has_removed_what_it_loaded(join, how):
    with join() as first:
        new_table(first, "other")
        train(first, new_table(first), 2)
        first.save("last")
    with join() as resumed, join() as stranger:
        resumed.load("last")
        new_table(stranger, exists="replace") if how == "replaced" else stranger.delete("table")
        with pytest.raises(Conflict, match="Nothing was saved"):
            resumed.save("last")
        assert steps_in(stranger, stranger.load("last")["table"]) == 2
