"""Large tensors are held once, and their memory comes back. These tests' server also wants a token."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from support.servers import Server, eventually

from lossd.client import AlreadyExists, Conflict, DeadlineExceeded, Normal, StorageError, Unauthenticated, connect

TOKEN = "for-the-test"
SHAPE, NBYTES = (2**19, 64), 2**27
ONES = np.broadcast_to(np.float32(1), SHAPE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its garbage collector is off, so a reference cycle is a leak."""
    flags = "--state-dir", tmp_path_factory.mktemp("state"), "--memory-limit", "2GiB"
    with Server(*flags, prelude="import gc; gc.disable()", env={"LOSSD_TOKEN": TOKEN}) as server:
        server.folder = flags[1]
        yield server
        assert "the server failed" not in server.log()


@pytest.fixture
def client(server, run):
    with connect(server.address, run=run, token=TOKEN, timeout=60) as client:
        yield client
        client.delete("t")


def memory(pid, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@contextlib.contextmanager
def growing_by(pid, tensors):
    """At its peak, give or take half of a tensor."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = memory(pid)
    yield
    assert round((memory(pid, "VmHWM") - before) / NBYTES) == tensors


def test_no_transfer_makes_a_second_copy(server, client):
    pid = server.process.pid
    with growing_by(pid, 1), growing_by("self", 0):
        client.put("t", ONES)
    with growing_by(pid, 0):
        client.save("large")
    client.delete("t")
    with growing_by(pid, 1):
        client.load("large")
    with growing_by(pid, 0), growing_by("self", 1):
        assert client.get("t").min() == 1


def give_up(done, total):
    if done > total / 2:
        raise KeyError("given up")


FAILURES = {
    "get": (KeyError, lambda client: client.get("t", progress=give_up)),
    "upload": (KeyError, lambda client: client.put("t", ONES, exists="replace", progress=give_up)),
    "name": (AlreadyExists, lambda client: client.put("t", [1.0])),
    "rank": (DeadlineExceeded, lambda client: client.skip(client.attach("t", world_size=2), timeout=0.2)),
    "round": (Conflict, lambda client: [client.skip(each) for each in (client.attach("t"), client.attach("t"))]),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_call_that_failed_does_not_keep_a_deleted_table(server, client, failure):
    before, (error, call) = memory(server.process.pid), FAILURES[failure]
    client.put("t", ONES, trainable=True)
    with pytest.raises(error):
        call(client)
    client.delete("t")
    eventually(lambda: memory(server.process.pid) < before + NBYTES / 3, seconds=10)
    eventually(lambda: server.metric("lossd_resident_bytes") == 0)


def test_a_load_that_failed_keeps_nothing_of_what_it_read(server, client, run):
    client.put("t", ONES)
    client.save("damaged")
    client.delete("t")
    with (server.folder / f"run-{run}" / "damaged.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    before = memory(server.process.pid)
    with pytest.raises(StorageError):
        client.load("damaged")
    eventually(lambda: memory(server.process.pid) < before + NBYTES / 3, seconds=10)


def test_drawing_ends_when_its_caller_leaves(server, client):
    pid = server.process.pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = memory(pid)
    with connect(server.address, token=TOKEN) as leaving:
        leaving.futures.put("drawn", Normal((15, *SHAPE)))
        eventually(lambda: memory(pid) > before + NBYTES / 4)
    eventually(lambda: memory(pid) < before + NBYTES / 4)
    assert memory(pid, "VmHWM") < before + 8 * NBYTES


@pytest.mark.parametrize("token", ["", "another"])
def test_every_call_on_parameters_needs_the_token(server, client, run, token):
    table = client.put("t", np.ones((1, 1)), trainable=True)
    with connect(server.address, run=run, token=token) as stranger:
        calls = stranger.futures
        futures = [calls.put("u", [1.0]), calls.get("t"), calls.list_parameters(), calls.delete("t")]
        futures += [calls.sync(table), calls.step(table, "sgd"), calls.save("s"), calls.load("s")]
        assert all(isinstance(future.exception(), Unauthenticated) for future in futures)
    client.accumulate("embedding", [[2.0]], input=[0], weight=table)
    assert client.sync(table) == [4]
    client.step(table, "sgd", lr=1)
    assert client.get("t").item() == -1
