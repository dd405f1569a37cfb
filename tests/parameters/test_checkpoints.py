"""Checkpoints, and files that a server loads."""

import copy
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support.emulator import gpu_server
from support.oracle import normal, refusal
from support.servers import Server, eventually
from support.training import OPTIMIZERS, Model, batch

from lossd.client import AlreadyExists, Conflict, DeadlineExceeded, Normal, NotFound, StorageError, Unavailable, connect

FIXTURE = Path(__file__).with_name("version-1.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints") / "state"


@pytest.fixture(scope="module")
def device_server(device, folder):
    """It can write no file over 1 MiB, which is how a full disk looks to it."""
    flags = "--state-dir", folder / device, "--memory-limit", "200MiB"
    with Server(*flags) if device == "cpu" else gpu_server(*flags, real=device == "gpu") as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (2**20, 2**20))
        server.folder = folder / device
        yield server


def snapshot(model):
    (optimizer,), (scheduler,) = model.optimizers, model.schedulers
    return copy.deepcopy([each.state_dict() for each in (model.body, optimizer, scheduler)])


def resume(model, state):
    for each, saved in zip((model.body, *model.optimizers, *model.schedulers), state):
        each.load_state_dict(saved)


def unbroken(steps):
    model = Model(*OPTIMIZERS["adamw"])
    model.train(range(steps))
    return model.values()


def test_a_run_that_goes_back_to_a_checkpoint_equals_an_unbroken_one(client):
    model = Model(*OPTIMIZERS["adamw"], client)
    model.train(range(2))
    client.save("two")
    state = snapshot(model)
    model.train([9])
    with pytest.raises(Conflict, match="'table' is at step 3 on the server, but the local state is at step 2"):
        resume(model, state)
    client.load("two")
    with pytest.raises(Conflict, match="replaced, loaded or taken over"):
        model.loss(*batch(0, 0)).backward()
    resume(model, state)
    model.optimizers[0].zero_grad()
    model.train(range(2, 4))
    torch.testing.assert_close(model.values(), unbroken(4))


def test_every_kind_of_tensor_is_kept_in_a_file_that_safetensors_opens(client, device_server, run, rng):
    arrays = {
        "__metadata__": normal(rng, (), "float16"),
        "a/b": normal(rng, (3, 1), "bfloat16"),
        "é": np.ones((0, 2)),
        "b": np.array([True]),
    }
    for name, array in arrays.items():
        client.put(name, array)
    client.save("all")
    for name in arrays:
        client.delete(name)
    assert client.load("all").keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(client.get(name), array, strict=True)
    with safe_open(device_server.folder / f"run-{run}" / "all.safetensors", "numpy") as file:
        assert file.metadata()["lossd.version"] == "1"


def test_names_never_become_paths(device_server):
    with connect(device_server.address, run="../..") as client:
        client.put("t", [1.0])
        client.save("../../x")
        assert "too long for a file name" in refusal(client.save, "/" * 100)
        with pytest.raises(NotFound):
            client.load("..")
    assert (device_server.folder / "run-%2E%2E%2F%2E%2E" / "%2E%2E%2F%2E%2E%2Fx.safetensors").exists()
    assert stat.S_IMODE(device_server.folder.stat().st_mode) == 0o700


def test_a_runs_checkpoints_are_listed_oldest_first_and_can_be_deleted(client, device_server, run):
    assert client.list_checkpoints() == {}
    client.put("t", [1.0])
    client.save("a/é.1")
    client.save("old")
    old = device_server.folder / f"run-{run}" / "old.safetensors"
    os.utime(old, (0, 86400))
    shutil.copy(old, old.with_name("no.name.leads.here.safetensors"))
    listed = client.futures.list_checkpoints().result()
    assert list(listed) == ["old", "a/é.1"]
    assert (listed["old"].nbytes, listed["old"].saved.isoformat()) == (old.stat().st_size, "1970-01-02T00:00:00+00:00")
    with connect(device_server.address, run=f"{run}-other") as other:
        assert (other.list_checkpoints(), other.delete_checkpoint("old")) == ({}, False)
    assert [client.delete_checkpoint(name) for name in ("old", "old", "../lock")] == [True, False, False]
    assert "needs a name" in refusal(client.delete_checkpoint, "")
    assert list(client.list_checkpoints()) == ["a/é.1"]
    with pytest.raises(NotFound):
        client.load("old")


def test_a_full_disk_keeps_the_last_checkpoint(client, device_server):
    client.put("t", [1.0])
    client.save("last")
    client.put("t", np.ones(2**18), exists="replace")
    with pytest.raises(StorageError, match="cannot write the checkpoint 'last': File too large"):
        client.save("last")
    assert not list(device_server.folder.glob("*.unfinished"))
    assert client.get(client.load("last")["t"]).tolist() == [1]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:20], lambda data: data.replace(b'"1"', b'"2"')]
)
def test_a_damaged_or_newer_checkpoint_is_refused_and_changes_nothing(client, device_server, run, damage):
    client.put("t", [1.0, 2.0])
    client.save("last")
    client.put("t", [3.0], exists="replace")
    path = device_server.folder / f"run-{run}" / "last.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StorageError, match="the checkpoint 'last' cannot be read"):
        client.load("last")
    assert client.get("t").tolist() == [3]


def test_a_checkpoint_that_fits_only_in_place_of_its_parameters_loads(tmp_path, rng):
    array = normal(rng, (3, 2**20), "float32")
    with Server("--state-dir", tmp_path, "--memory-limit", "20MiB") as server, connect(server.address) as client:
        client.put("t", array)
        client.save("last")
        np.testing.assert_array_equal(client.get(client.load("last")["t"]), array)
        assert server.metric("lossd_resident_bytes") == array.nbytes + 4096


def test_a_checkpoint_of_version_1_opens(client, device_server, run):
    """It holds a frozen tensor, and a table of ones after one Adam step at lr=0.5 with a gradient of 2 in row 1."""
    (device_server.folder / f"run-{run}").mkdir(parents=True)
    shutil.copy(FIXTURE, device_server.folder / f"run-{run}" / "old.safetensors")
    loaded = client.load("old")
    table = loaded["table"]
    assert client.get(loaded["class weights"]).tolist() == [1, 2]
    assert (table.steps, loaded["class weights"].trainable) == (1, False)
    client.accumulate("embedding", [[2.0, 2.0]], input=[1], weight=table)
    client.step(table, "adam", lr=0.5)
    np.testing.assert_allclose(client.get(table), [[1, 1], [0, 0]], atol=1e-6)


STALL_IN_MID_SAVE = """
import asyncio
from lossd.server.parameters.storage import Storage

async def read(storage, array, *part, original=Storage.read):
    if array.size == 7777:
        await asyncio.Event().wait()
    return await original(storage, array, *part)

Storage.read = read
"""


def test_a_server_that_is_killed_in_mid_save_resumes_from_its_last_checkpoint(tmp_path):
    flags = "--state-dir", tmp_path
    with Server(*flags, prelude=STALL_IN_MID_SAVE) as server, connect(server.address, patience=0) as client:
        model = Model(*OPTIMIZERS["adamw"], client)
        model.train(range(2))
        client.save("last")
        state = snapshot(model)
        model.train([2])
        written = client.put("written", np.ones(2**17))
        client.put("never written", np.ones(7777, "int8"))  # the narrowest type goes last
        with pytest.raises(DeadlineExceeded, match=rf"no answer to Save from {server.address} within 0\.1 s"):
            client.save("last", timeout=0.1)
        eventually(lambda: not list(tmp_path.glob("*.unfinished")))
        save = client.futures.save("last")
        eventually(lambda: any(path.stat().st_size > written.nbytes for path in tmp_path.glob("*.unfinished")))
        server.process.kill()
        assert isinstance(save.exception(), Unavailable)
    with Server(*flags) as server, connect(server.address) as client:
        assert list(client.list_checkpoints()) == ["last"]
        assert "written" not in client.load("last")
        assert not list(tmp_path.glob("*.unfinished"))
        model = Model(*OPTIMIZERS["adamw"], client, exists="attach")
        resume(model, state)
        model.train(range(2, 5))
        torch.testing.assert_close(model.values(), unbroken(5))


def test_a_named_server_keeps_its_parameters_and_its_folder(tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path), "LOSSD_NAME": "a/b"}
    with Server(env=env) as server, connect(server.address, run="job") as client:
        table = client.put("table", Normal((1000, 600)), trainable=True)
        client.accumulate("embedding", np.ones((1, 600)), input=[0], weight=table)
        client.step(table, "adagrad")
        before, rival = client.get(table), Server(env=env)
        assert rival.exit_status() == 1
        assert "another server uses the state folder" in rival.log()
        rival.close()
        server.process.terminate()
        assert server.exit_status() == 0
    with Server(env=env) as server, connect(server.address, run="job") as client:
        np.testing.assert_array_equal(client.get("table"), before)
        assert (client.attach("table").steps, client.attach("table").nbytes) == (1, 3 * before.nbytes)
        with pytest.raises(Conflict, match="the server has restarted"):
            client.step(table, "adagrad")

    path = tmp_path / "lossd" / "a%2Fb" / "server.safetensors"
    path.write_bytes(truncated := path.read_bytes()[:-4])
    server = Server(env=env)
    assert server.exit_status() == 1
    assert "server.safetensors cannot be read" in server.log()
    assert path.read_bytes() == truncated
    server.close()


def test_every_run_reads_the_files_that_a_server_loads(tmp_path, rng):
    """A folder of shards, of which one is quantised."""
    head = normal(rng, (9, 4), "bfloat16")
    tensors = {"lm_head.weight": torch.tensor(head.astype("float32")).bfloat16()}
    save_file(tensors | {"layer": torch.ones(3).to(torch.float8_e4m3fn)}, tmp_path / "model-1.safetensors")
    save_file({"mask": torch.tensor(True)}, tmp_path / "model-2.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text("{}")
    with Server("--load", tmp_path, "--load", FIXTURE) as server, connect(server.address, run="any") as client:
        assert "lacks the type F8_E4M3" in server.log()
        assert list(client.list_parameters()) == ["class weights", "lm_head.weight", "mask", "table"]
        handle = client.attach("lm_head.weight")
        np.testing.assert_array_equal(client.forward("embedding", input=range(9), weight=handle).output, head)
        with pytest.raises(AlreadyExists):
            client.put("lm_head.weight", head)
        assert "cannot be changed" in refusal(client.delete, handle)
        assert "cannot be changed" in refusal(client.put, "lm_head.weight", head, exists="replace")
