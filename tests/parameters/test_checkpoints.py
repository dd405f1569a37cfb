"""Checkpoints, and files that a server loads."""

import contextlib
import copy
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file, save_model
from support.emulator import gpu_server
from support.oracle import normal, refusal
from support.servers import CACHE, Server
from support.training import OPTIMIZERS, Model, batch

from lossd.client import AlreadyExists, Conflict, Normal, NotFound, StorageError, Unavailable, connect

VERSION_1 = Path(__file__).with_name("version-1")
FIXTURE = VERSION_1 / "by-numpy.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints") / "state"


@pytest.fixture(scope="module")
def device_server(request, device, folder):
    """A single server can write no file over 1 MiB, which is how a full disk looks to it."""
    if device == "shards":
        yield request.getfixturevalue("three_shards")
        return
    flags = "--state-dir", folder / device, "--memory-limit", "200MiB"
    with Server(*flags) if device == "cpu" else gpu_server(*flags, real=device == "gpu") as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (2**20, 2**20))
        server.folder = folder / device
        yield server


def snapshot(model):
    (optimizer,), (scheduler,) = model.optimizers, model.schedulers
    return copy.deepcopy([each.state_dict() for each in (model.body, optimizer, scheduler)])


def resume(model, state):
    for each, saved in zip((model.body, *model.optimizers, *model.schedulers), state, strict=True):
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


@pytest.mark.one_server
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
        assert file.metadata()["lossd.version"] == "2"


@pytest.mark.one_server
def test_names_never_become_paths(device_server):
    with connect(device_server.address, run="../..") as client:
        client.put("t", [1.0])
        client.save("../../x")
        assert "needs from 1 to 256" in refusal(client.save, "/" * 257)
        with pytest.raises(NotFound):
            client.load("..")
    assert (device_server.folder / "run-%2E%2E%2F%2E%2E" / "%2E%2E%2F%2E%2E%2Fx.safetensors").exists()
    assert stat.S_IMODE(device_server.folder.stat().st_mode) == 0o700


def test_what_can_be_trained_can_be_saved_however_long_its_names(device_server, run):
    names = ["章" * 255 + last for last in "一二"]
    with connect(device_server.address, run="推薦" * 12 + run) as client:
        for value, name in enumerate(names):
            client.put("表" * 256, [value], trainable=True, exists="replace")
            client.save(name)
        assert sorted(client.list_checkpoints()) == names
        assert [client.get(client.load(name)["表" * 256]).item() for name in names] == [0, 1]


@pytest.mark.one_server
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


@pytest.mark.one_server
def test_a_full_disk_keeps_the_last_checkpoint(client, device_server):
    client.put("t", [1.0])
    client.save("last")
    client.put("t", np.ones(2**18), exists="replace")
    with pytest.raises(StorageError, match="cannot write the checkpoint 'last': File too large"):
        client.save("last")
    assert not list(device_server.folder.rglob("*.unfinished"))
    assert client.get(client.load("last")["t"]).tolist() == [1]


DAMAGE = {
    "its last byte is missing": (lambda data: data[:-1], "no whole safetensors file"),
    "its header is cut short": (lambda data: data[:20], "no whole safetensors file"),
    "a bit of its data": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "block 0 does not match its checksum"),
    "a bit of its header": (lambda data: data.replace(b'steps\\": 0', b'steps\\": 1'), "its header is damaged"),
    "a page of zeros": (lambda data: data[:4096] + bytes(4096) + data[8192:], "does not match its checksum"),
    "a later version": (lambda data: data.replace(b'"2"', b'"3"'), "version '3', and this lossd reads 1 to 2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.one_server
def test_a_damaged_or_newer_checkpoint_is_refused_and_changes_nothing(client, device_server, run, damage):
    spoil, message = DAMAGE[damage]
    client.put("first", [1.0])
    client.put("t", np.ones(2000))
    client.save("last")
    for name in "first", "t":
        client.put(name, [3.0], exists="replace")
    path = device_server.folder / f"run-{run}" / "last.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(StorageError, match=f"the checkpoint 'last' cannot be read: .*{message}"):
        client.load("last")
    assert client.get("first").tolist() == client.get("t").tolist() == [3]


def test_some_of_a_checkpoints_parameters_can_be_loaded(client):
    for value in 1, 2:
        client.put("a", [value], exists="replace")
        client.put("b", [value], exists="replace")
        client.save(str(value))
    with pytest.raises(NotFound, match="has no parameter 'c'"):
        client.load("1", only=["b", "c"])
    assert "names no parameter" in refusal(client.load, "1", only=[])
    assert list(client.load("1", only="a")) == ["a"]
    assert (client.get("a").item(), client.get("b").item()) == (1, 2)


@pytest.mark.parametrize("source", ["checkpoint", "named server"])
def test_a_job_that_was_saved_in_version_1_resumes(tmp_path, source):
    """The files are those of `Model` after two steps, with its body's, optimizer's and scheduler's state in two.pt."""
    flags = "--state-dir", shutil.copytree(VERSION_1, tmp_path / "state"), *["--name", "old"] * (source != "checkpoint")
    with Server(*flags) as server, connect(server.address, run="job") as client:
        if source == "checkpoint":
            client.load("two")
        model = Model(*OPTIMIZERS["adamw"], client, exists="attach")
        resume(model, torch.load(VERSION_1 / "two.pt"))
        model.train(range(2, 5))
        torch.testing.assert_close(model.values(), unbroken(5))


@pytest.mark.one_server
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


def test_a_server_that_is_killed_in_mid_save_resumes_from_its_last_checkpoint(tmp_path):
    flags, dies_at_the_limit = ("--state-dir", tmp_path), "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    with Server(*flags, prelude=dies_at_the_limit) as server, connect(server.address, patience=0) as client:
        model = Model(*OPTIMIZERS["adamw"], client)
        model.train(range(2))
        client.save("last")
        state = snapshot(model)
        model.train([2])
        client.put("written", np.ones(2**18))
        for limit, size in (psutil.RLIMIT_CORE, 0), (psutil.RLIMIT_FSIZE, 2**20):
            psutil.Process(server.process.pid).rlimit(limit, (size, size))
        with pytest.raises(Unavailable):
            client.save("last")
        assert [path.stat().st_size for path in tmp_path.rglob("*.unfinished")] == [2**20]
    with Server(*flags) as server, connect(server.address) as client:
        assert list(client.list_checkpoints()) == ["last"]
        assert "written" not in client.load("last")
        assert not list(tmp_path.rglob("*.unfinished"))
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
        assert (client.attach("table").steps, client.attach("table").nbytes) == (1, 2 * before.nbytes)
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


def test_a_models_folder_gives_each_tensor_once_and_tied_names_share_it(tmp_path):
    model = torch.nn.ModuleDict({"wte": torch.nn.Embedding(5, 4), "lm_head": torch.nn.Linear(4, 5, bias=False)})
    model.lm_head.weight = model.wte.weight
    save_model(model, tmp_path / "shard.safetensors")
    save_file({"lm_head.weight": torch.zeros(5, 4), "output": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "shard.safetensors"}}))
    with Server("--load", "~", env={"HOME": str(tmp_path), "XDG_CACHE_HOME": CACHE}) as server:
        with connect(server.address, run="any") as client:
            assert list(client.list_parameters()) == ["lm_head.weight", "wte.weight"]
            for name in "lm_head.weight", "wte.weight":
                handle = client.attach(name)
                assert handle.name == name
                np.testing.assert_array_equal(client.get(handle), model.wte.weight.detach())
        assert server.metric("lossd_resident_bytes") == 80 + 4096

    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "shard.safetensors", "a": "absent.safetensors"}}))
    with contextlib.closing(Server("--load", tmp_path)) as server:
        assert server.exit_status() == 1
        assert "absent.safetensors cannot be read: No such file" in server.log()
