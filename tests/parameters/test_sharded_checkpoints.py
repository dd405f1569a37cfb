"""Checkpoints in parts: at other numbers of shards, through failures, and when shards stop."""

import contextlib
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file
from support.proxy import Proxy
from support.servers import Server, eventually
from support.shards import ShardSet
from support.tables import new_table, steps_in, tidy_client, train

from lossd.client import Conflict, Normal, NotFound, StorageError, Unavailable, connect
from lossd.client._transports.sharded.transactions import Transaction
from lossd.protos.parameters_pb2 import FinishRequest

VERSION_1 = Path(__file__).with_name("version-1")
LARGE = 2**18, 64  # 64 MiB, where each of `two` has 48

HELD_WRITES = """
import pathlib, sys, time
from lossd.server.parameters.checkpoints.format import Writer
folder, shard = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--state-dir", "--shard"))
def write(*arguments, write=Writer.write):
    while pathlib.Path(folder, f"hold-{shard[0]}").exists():
        time.sleep(0.005)
    write(*arguments)
Writer.write = write
"""


@pytest.fixture(scope="module")
def folder(three_shards):
    return Path(three_shards.state_dir)


@pytest.fixture(scope="module")
def two(folder):
    with ShardSet(2, "--state-dir", folder, "--memory-limit", "48MiB") as shards:
        yield shards


@pytest.fixture
def client(three_shards, run):
    with tidy_client(three_shards.address, run) as client:
        yield client


def files_of(folder, run):
    return sorted(path for path in Path(folder, f"run-{run}").iterdir() if not path.name.startswith("lock"))


def damage(path):
    with path.open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x55")


def take_steps(client, tables, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for table, algorithm in zip(tables, ["adam", "rowwise_adagrad"], strict=True):
            ids = rng.permutation(table.shape[0])[:50]
            client.accumulate("embedding", rng.standard_normal((len(ids), table.shape[1])), input=ids, weight=table)
            client.step(table, algorithm, lr=0.1)


def everything(client):
    handles = client.list_parameters().items()
    return {name: [client.get(each), each.steps, *client.get_optimizer_state(each)] for name, each in handles}


def go_on(client, handles):
    client.resize(handles["wide"], 1010)
    take_steps(client, [handles["wide"], handles["short"]], [3, 4])
    return everything(client)


def test_what_three_shards_saved_trains_on_the_same_on_one_two_and_five(client, two, folder, run):
    tables = [
        client.put(name, Normal(shape), trainable=True) for name, shape in [("wide", (1001, 7)), ("short", (2, 3))]
    ]
    client.put("scalar", np.float16(3))
    client.put("mask", [True, False, False, True])
    take_steps(client, tables, [1, 2])
    client.save("two")
    assert [path.name.split(".")[2] for path in files_of(folder, run)] == ["0-of-3", "1-of-3", "2-of-3"]
    assert client.list_checkpoints()["two"].nbytes == sum(path.stat().st_size for path in files_of(folder, run))
    expected = go_on(client, client.list_parameters())
    np.testing.assert_equal(go_on(client, client.load("two")), expected)
    with ShardSet(5, "--state-dir", folder) as five, connect("inprocess", run=f"{run}-1", state_dir=folder) as one:
        with tidy_client(two.address, f"{run}-2") as on_two, connect(shards=five.addresses, run=f"{run}-5") as on_five:
            for other in one, on_two, on_five:
                np.testing.assert_equal(go_on(other, other.load("two", from_run=run)), expected)
            on_five.save("four")
        client.load("four", from_run=f"{run}-5")
    np.testing.assert_equal(everything(client), expected)


def test_the_first_releases_file_loads_on_shards_and_their_save_takes_its_place(client, folder, run):
    shutil.copytree(VERSION_1 / "run-job", folder / f"run-{run}")
    client.load("two")
    with connect("inprocess", run=f"{run}-1", state_dir=folder) as one:
        one.load("two", from_run=run)
        np.testing.assert_equal(everything(client), everything(one))
    for _ in range(2):
        client.save("two")
        assert (len(files_of(folder, run)), list(client.list_checkpoints())) == (3, ["two"])
    assert (client.delete_checkpoint("two"), client.delete_checkpoint("two")) == (True, False)
    assert files_of(folder, run) == []
    with pytest.raises(NotFound, match="has no checkpoint 'two'"):
        client.load("two")


def test_a_single_servers_save_takes_the_place_of_parts(client, folder, run):
    client.put("t", [1, 2])
    client.save("last")
    with connect("inprocess", run=run, state_dir=folder) as one:
        one.put("t", [3])
        one.save("last")
    assert len(files_of(folder, run)) == 1
    assert client.get(client.load("last")["t"]).tolist() == [3]


def test_a_table_that_fills_its_shards_loads_without_a_second_copy(client, two, run):
    table = client.put("t", Normal(LARGE))
    client.save("full")
    with tidy_client(two.address, run) as small:
        for _ in range(2):  # the second time in place
            small.load("full")
            peaks = [Path(f"/proc/{each.process.pid}/status").read_text().split("VmHWM:")[1] for each in two.servers]
        for peak, server in zip(peaks, two.servers, strict=True):
            assert 1024 * int(peak.split()[0]) - psutil.Process(server.process.pid).memory_info().rss < 2**24
        np.testing.assert_array_equal(small.get("t"), client.get(table))


@pytest.mark.parametrize("call", ["load", "restore"])
def test_a_load_that_fails_on_one_shard_changes_none(client, folder, run, call):
    name = client.save_once(table := train(client, new_table(client)))
    train(client, table)
    damage(files_of(folder, run)[2])
    with pytest.raises(StorageError, match=r"shard 2 .* part 2/3 of the checkpoint .* is damaged"):
        client.load(name) if call == "load" else client.restore(table, name, "value")
    files_of(folder, run)[1].unlink()
    with pytest.raises(StorageError, match=r"shard 1 .* was saved in 3 parts, and .*1-of-3.safetensors is missing"):
        client.load(name)
    assert steps_in(client, train(client, table)) == 3


def test_a_load_that_only_one_shard_has_committed_is_refused_until_the_next(client, three_shards, run, monkeypatch):
    def die_after_the_first(transaction, if_partial):
        transaction._shards.ask_first("Finish", FinishRequest(id=transaction._id, commit=True), 30)
        raise SystemExit

    table = train(client, new_table(client))
    client.save("one")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(Transaction, "commit", die_after_the_first)
        client.load("one")
    with (
        connect(shards=three_shards.addresses, run=run) as other,
        pytest.raises(Conflict, match="different puts or loads"),
    ):
        other.attach("table")
    with pytest.raises(Conflict, match="replaced, loaded or taken over"):
        train(client, table)
    assert steps_in(client, train(client, client.load("one")["table"])) == 2


def test_ranks_save_once_and_restore_side_by_side(client, folder, run):
    handles = [new_table(client, world_size=3), *[client.attach("table", rank=n, world_size=3) for n in (1, 2)]]
    client.assign(handles[0], values := np.arange(6.0).reshape(3, 2))
    (name,) = {each.result() for each in [client.futures.save_once(each) for each in handles]}
    written = [path.stat().st_ino for path in files_of(folder, run)]
    assert (client.save_once(handles[0]), [path.stat().st_ino for path in files_of(folder, run)]) == (name, written)
    client.write(handles[0], [1], [[9, 9]])
    assert client.save_once(handles[0]) != name
    for each in [client.futures.restore(each, name, "value") for each in handles]:
        each.result()
    np.testing.assert_array_equal(client.get("table"), values)
    assert [len(each.result()) for each in [client.futures.load(name) for _ in range(3)]] == [1] * 3


def test_a_save_during_training_holds_one_step(client, three_shards, folder, run):
    table, done = new_table(client), threading.Event()

    def keep_training():
        while not done.is_set():
            client.accumulate("embedding", np.ones((3, 2)), input=[0, 1, 2], weight=table)
            client.step(table, "sgd", lr=1)

    (trainer := threading.Thread(target=keep_training)).start()
    try:
        with connect(shards=three_shards.addresses, run=run) as saver:
            for number in range(20):
                saver.save(str(number))
    finally:
        done.set()
        trainer.join()
    with connect("inprocess", run=f"{run}-1", state_dir=folder) as one:
        saved = [np.unique(one.get(one.load(str(number), from_run=run)["table"])) for number in range(20)]
    assert {len(each) for each in saved} == {1}
    assert saved[-1] < saved[0]


@pytest.mark.parametrize("phase", ["begin", "prepare", "commit"])
def test_a_reply_that_is_lost_in_any_phase_changes_nothing(two, run, monkeypatch, phase):
    def lose_replies(is_losing):
        with proxy.losing_replies():
            is_losing.set()
            threading.Event().wait(0.1)

    def with_a_loss(*arguments, call=getattr(Transaction, phase)):  # noqa: B008
        threading.Thread(target=lose_replies, args=[is_losing := threading.Event()]).start()
        is_losing.wait()
        return call(*arguments)

    with Proxy(two.addresses[1]) as proxy, tidy_client(f"shards={two.addresses[0]},{proxy.address}", run) as client:
        table = train(client, new_table(client))
        monkeypatch.setattr(Transaction, phase, with_a_loss)
        client.save("one")
        train(client, table)
        assert steps_in(client, train(client, client.load("one")["table"])) == 2


def test_a_save_that_fails_or_dies_leaves_the_last_and_the_next_clears_up(run):
    with ShardSet(2, prelude=HELD_WRITES) as shards, connect(shards=shards.addresses, run=run, patience=0) as client:
        folder, second = Path(shards.state_dir), psutil.Process(shards.servers[1].process.pid)
        table = train(client, new_table(client, rows=2**17))
        client.save("last")
        kept = files_of(folder, run)
        train(client, table)
        second.rlimit(psutil.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY))  # which is how a full disk looks
        with pytest.raises(StorageError, match=r"shard 1 .* cannot write the checkpoint 'last'"):
            client.save("last")
        assert files_of(folder, run) == kept

        (folder / "hold-1").touch()
        saving = client.futures.save("last")
        eventually(lambda: {".pending", ".unfinished"} <= {path.suffix for path in files_of(folder, run)})
        shards.kill(1)
        assert isinstance(saving.exception(), Unavailable)
        (folder / "hold-1").unlink()
        shards.restart(1)
        with connect(shards=shards.addresses, run=run) as resumed:
            assert steps_in(resumed, resumed.load("last", take_over=True)["table"]) == 1
            resumed.save("next")
            assert list(resumed.list_checkpoints()) == ["last", "next"]
            assert len(files_of(folder, run)) == 4

        train(client, client.load("next", take_over=True)["table"])
        with connect(shards=shards.addresses, run=f"{run}-written") as other:
            written = train(other, new_table(other))
            other.save("before")
            other.write(written, [1], [[7, 7]])  # a row of the second shard alone
        stop(shards.servers)
        with connect("inprocess", run=f"{run}-written", state_dir=folder) as one:
            *_, stopped = one.list_checkpoints()
            assert one.get(one.load(stopped)["table"])[:, 0].tolist() == [-1, 7, 0]
        with connect("inprocess", run=run, state_dir=folder) as one:
            *_, stopped = one.list_checkpoints()
            assert f"load({stopped!r})" in shards.servers[0].log()
            assert steps_in(one, one.load(stopped)["table"]) == 2


def stop(servers):
    for server in servers:
        server.process.send_signal(signal.SIGTERM)
    assert [server.exit_status() for server in servers] == [0] * len(servers)


@contextlib.contextmanager
def with_a_folder_each(folder, models, *flags):
    with contextlib.ExitStack() as stack:
        servers = [
            Server("--shard", f"{n}/2", "--name", n, "--state-dir", folder / str(n), "--load", model, *flags)
            for n, model in enumerate(models)
        ]
        for server in servers:
            stack.callback(server.close)
        yield servers, stack.enter_context(connect(shards=[each.__enter__().address for each in servers]))


def test_shards_with_a_folder_each_load_their_own_and_resume_where_they_stopped(tmp_path, rng):
    save_file({"frozen": rng.standard_normal(LARGE, np.float32)}, model := tmp_path / "model.safetensors")
    with with_a_folder_each(tmp_path, [model] * 2, "--memory-limit", "48MiB") as (servers, client):
        ids, frozen = rng.integers(LARGE[0], size=100), client.attach("frozen")
        np.testing.assert_array_equal(
            client.forward("embedding", input=ids, weight=frozen).output, load_file(model)["frozen"][ids]
        )
        train(client, new_table(client))
        client.save("one")
        train(client, client.load("one")["table"], 2)
        stop(servers)
    assert [len(files_of(tmp_path / each, "")) for each in "01"] == [1, 1]
    for shard in range(2):
        save_file({"frozen": np.full(4, shard)}, tmp_path / f"version-{shard}")
    with with_a_folder_each(tmp_path, [tmp_path / "version-0", tmp_path / "version-1"]) as (_, client):
        with pytest.raises(Conflict, match=r"different puts or loads .* the same files for --load"):
            client.attach("frozen")
        assert steps_in(client, train(client, client.attach("table"))) == 4
        assert steps_in(client, client.load("one")["table"]) == 1
    with connect("inprocess", state_dir=tmp_path / "0") as one:
        assert list(one.list_checkpoints()) == ["one"]
        with pytest.raises(StorageError, match="give them one folder"):
            one.load("one")
    with contextlib.closing(Server("--shard", "0/3", "--name", 0, "--state-dir", tmp_path / "0")) as resized:
        assert resized.exit_status() == 1
        assert "holds the parameters of shard 0/2, but this server is shard 0/3" in resized.log()
