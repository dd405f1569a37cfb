"""A get or a save sees one step, and training goes on however slow it is."""

import contextlib
import threading

import numpy as np
import pytest
from support.servers import Server, eventually
from support.tables import add_ones, new_table, slow_get

from lossd.client import DeadlineExceeded, Normal, StorageError, connect
from lossd.server.parameters.snapshots.kept_rows import KeptRows

# The server's writes of checkpoints, or of kept rows, wait while the file "save", or "spill", is in its state folder.
SLOW_DISK = """
import os, pathlib, time
from lossd.server.parameters.checkpoints.format import Writer
def slowed(function, name):
    def call(*arguments):
        while pathlib.Path(os.environ["LOSSD_STATE_DIR"], name).exists():
            time.sleep(0.005)
        return function(*arguments)
    return call
Writer.write, os.pwrite = slowed(Writer.write, "save"), slowed(os.pwrite, "spill")
"""
LIMIT = 64 * 2**20


@contextlib.contextmanager
def stalled(read, table):
    """The future of a call that has its first bytes, and takes no more inside the block."""
    has_begun, may_go_on = threading.Event(), threading.Event()
    future = read(table, progress=lambda done, total: has_begun.set() or may_go_on.wait())
    try:
        assert has_begun.wait(30)
        yield future
    finally:
        may_go_on.set()


def train_rows(client, table, ids, algorithm="adagrad"):
    client.accumulate("embedding", np.ones((len(ids), table.shape[1]), "float32"), input=ids, weight=table)
    client.step(table, algorithm, timeout=10)


@pytest.mark.parametrize("row_bytes", [1, 12, 64, 200])
def test_kept_rows_give_back_the_array_as_it_was(rng, tmp_path, row_bytes):
    array = rng.integers(256, size=(2000 // row_bytes, row_bytes), dtype=np.uint8)
    expected, kept, end = array.flatten(), KeptRows(len(array), row_bytes, 64), 0
    with (tmp_path / "file").open("w+b") as file:
        for start in range(0, array.size, 64):
            for _ in range(rng.integers(3)):
                if len(lacking := kept.lacking(ids := rng.integers(len(array), size=1 + len(array) // 20))):
                    kept.add(lacking, array[lacking])
                array[ids] += 1
            for run in kept.in_memory() if rng.random() < 0.3 else ():
                run.spill(file.fileno(), end)
                end += run.nbytes
            kept.restore(kept.runs, start, block := array.reshape(-1)[start : start + 64].copy())
            np.testing.assert_array_equal(block, expected[start : start + 64])
            kept.read_up_to(start + len(block))
    assert (end > 0, kept.runs) == (True, [])


def test_slow_readers_each_see_their_own_step(any_client, rng):
    client, table = any_client, any_client.put("table", Normal((2**17, 23)), trainable=True)
    ids = rng.integers(2**17, size=(4, 300))
    train_rows(client, table, ids[0])
    value = client.get(table)
    with stalled(client.futures.get, table) as first:
        train_rows(client, table, ids[1])
        state = client.get_optimizer_state(table)
        with stalled(client.futures.get_optimizer_state, table) as second:
            train_rows(client, table, ids[2])
            client.write(table, np.unique(ids[3]), np.zeros((len(np.unique(ids[3])), 23)))
    np.testing.assert_equal((first.result(), *second.result()), (value, *state))
    assert table.steps == 3


@pytest.mark.one_server
def test_lookups_go_on_while_a_dense_step_waits_for_a_reader(cpu_client):
    add_ones(cpu_client, table := new_table(cpu_client, rows=2**20))
    with slow_get(cpu_client, "table"):
        with pytest.raises(DeadlineExceeded, match="such as a get or a save"):
            cpu_client.step(table, "adam", timeout=0.3)
        step = cpu_client.futures.step(table, "adam")
        for _ in range(50):
            assert not cpu_client.forward("embedding", input=[0], weight=table, timeout=10).output.any()
        assert not step.done()
    step.result()


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    with Server("--memory-limit", LIMIT, prelude=SLOW_DISK, env={"LOSSD_STATE_DIR": str(folder)}) as server:
        server.folder = folder
        yield server


@contextlib.contextmanager
def saving_slowly(server, client, table, *stuck):
    for name in stuck:
        (server.folder / name).touch()
    future = client.futures.save_once(table)
    try:
        eventually(lambda: any(server.folder.glob("*/*.unfinished")))
        yield future
    finally:
        for name in stuck:
            (server.folder / name).unlink()


@pytest.fixture
def full(slow_server, run):
    """A client, and a table that takes 88% of its server's memory."""
    with connect(slow_server.address, run=run) as client:
        yield client, client.put("table", Normal((int(0.88 * LIMIT) // 256, 64)), trainable=True)
        client.delete("table")
    slow_server.wait_until_idle()


def test_a_table_that_fills_the_server_is_saved_while_all_its_rows_change(slow_server, full, rng):
    client, table = full
    value = client.get(table)
    with saving_slowly(slow_server, client, table, "save") as future:
        for ids in np.array_split(rng.permutation(len(value)), 150):
            train_rows(client, table, ids, "sgd")
            assert slow_server.metric("lossd_in_flight_bytes") < 0.06 * LIMIT
        assert (client.get(table) != value).all()
    client.restore(table, future.result(), "value")
    np.testing.assert_array_equal(client.get(table), value)


def test_a_save_that_neither_memory_nor_disk_can_keep_up_with_fails_alone(slow_server, full):
    client, table = full
    with saving_slowly(slow_server, client, table, "save", "spill") as future:
        for ids in np.array_split(np.arange(table.shape[0] // 6), 25):
            train_rows(client, table, ids, "sgd")
    with pytest.raises(StorageError, match=r"disk is too slow.* Pause training"):
        future.result()
    assert (table.steps, client.list_checkpoints()) == (25, {})
