import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.servers import Server
from support.tables import add_ones, new_table, tidy_client, train
from typer.testing import CliRunner

from lossd.cli.app import app
from lossd.client import connect

LONG = "推薦" * 20
ROWS = 2**21  # which take 32 MiB


def lossd(*arguments, status=0):
    result = CliRunner().invoke(app, ["checkpoints", *map(str, arguments)], env={"COLUMNS": "200"})
    assert result.exit_code == status, result.output
    assert isinstance(result.exception, SystemExit | None)
    return result.output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """That of a named server which has stopped."""
    folder = tmp_path_factory.mktemp("state")
    with Server("--name", "a", "--state-dir", folder) as server:
        with connect(server.address, run="job") as client:
            add_ones(client, table := new_table(client, "a/b", ROWS), ROWS - 1)
            client.step(table, "adagrad", lr=2, eps=0)
            client.put("mask", [True])
            client.save("[bold]large")
        for run in LONG, "":
            with connect(server.address, run=run) as client:
                client.put("t", [len(run)])
                client.save("last")
        server.process.terminate()
        assert server.exit_status() == 0
    return folder


def test_list_shows_every_runs_checkpoints_and_the_servers_own(folder):
    reports = [json.loads(line) for line in lossd("list", folder, "--json").splitlines()]
    assert [(each["run"], each["checkpoint"], each["parameters"], each["steps"]) for each in reports] == [
        ("job", "[bold]large", 2, 1),
        *sorted([(LONG, "last", 1, 0), ("", "last", 1, 0)], key=lambda each: each[0] != reports[1]["run"]),
        (None, None, 4, 1),
    ]
    shown = lossd("list", folder, "--run", "job")
    assert ("'[bold]large'" in shown, "64 MiB" in shown, "last" in shown) == (True, True, False)
    assert "is not a folder" in lossd("list", folder / "absent", status=1)


def test_verify_reads_to_the_last_byte_and_reports_each_file(folder, tmp_path):
    assert lossd("verify", folder).count("match their checksums") == 4
    shutil.copytree(folder / "run-", tmp_path / "run-")
    shutil.copytree(Path(__file__).parents[1] / "parameters/version-1/run-job", tmp_path / "run-old")
    damaged = tmp_path / "run-/last.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\1")
    first, second = lossd("verify", tmp_path, status=1).splitlines()
    assert first.startswith("run-/last.safetensors cannot be read: the tensor '/t' is damaged")
    assert second.endswith("have no checksums")
    lossd("verify", tmp_path, "two")
    assert "holds no checkpoint" in lossd("verify", tmp_path, "--run", "another", status=1)
    assert "is damaged" in lossd("export", tmp_path, "last", "-o", tmp_path / "out", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run-", "run-old"]


@pytest.mark.parametrize("source", [["[bold]large"], ["--run", "job"]], ids=["checkpoint", "named server"])
def test_export_writes_the_values_without_holding_a_table(folder, tmp_path, source):
    tracemalloc.start()
    lossd("export", folder, *source, "--output", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20
    expected = np.zeros((ROWS, 2))
    expected[-1] = -2
    np.testing.assert_equal(load_file(tmp_path / "out"), {"a/b": expected, "mask": [True]})


def test_export_asks_where_it_would_have_to_guess_or_overwrite_a_checkpoint(folder, tmp_path):
    output = "-o", tmp_path / "out"
    assert "Choose one with --run" in lossd("export", folder, "last", *output, status=1)
    assert "choose one of the file's runs" in lossd("export", folder, *output, status=1)
    assert "no checkpoint 'first'" in lossd("export", folder, "first", *output, status=1)
    assert "is a checkpoint" in lossd("export", folder, "--run", "", "-o", folder / "run-/last.safetensors", status=1)
    assert "No such file" in lossd("export", folder, "--run", "", "-o", tmp_path / "absent/out", status=1)
    lossd("export", folder, "last", "--run", LONG, *output)
    assert load_file(tmp_path / "out")["t"] == [40]


def test_prune_keeps_each_runs_newest_and_those_with_a_name(tmp_path):
    saved = {}
    for run in "a", "b":
        with connect("inprocess", run=run, state_dir=tmp_path) as client:
            table = new_table(client)
            client.save("named")
            saved[run] = [client.save_once(train(client, table)) for _ in range(3)]

    def left():
        reports = map(json.loads, lossd("list", tmp_path, "--json").splitlines())
        return {(each["run"], each["checkpoint"]): each["for_state_dict"] for each in reports}

    before = left()
    assert before == {(run, name): name != "named" for run, names in saved.items() for name in ["named", *names]}
    assert lossd("prune", tmp_path, "--keep", 1, "--dry-run").count("would delete") == 4
    assert left() == before
    lossd("prune", tmp_path, "--keep", 2, "--run", "a")
    assert before.keys() - left().keys() == {("a", saved["a"][0])}
    lossd("prune", tmp_path, "--keep", 1)
    assert "Choose one with --run" in lossd("delete", tmp_path, "named", status=1)
    lossd("delete", tmp_path, "named", "--run", "b")
    assert left().keys() == {("a", "named"), ("a", saved["a"][2]), ("b", saved["b"][2])}
    lossd("prune", tmp_path, "--keep", 1, "--named")
    assert left().keys() == {("a", saved["a"][2]), ("b", saved["b"][2])}


def test_parts_are_listed_verified_joined_and_pruned_as_one_checkpoint(three_shards, tmp_path, rng):
    arrays = {"table": rng.standard_normal((400_001, 3), np.float32), "scalar": np.array(2.0)}
    with tidy_client(three_shards.address, "parts") as client:
        handles = [client.put(name, array) for name, array in arrays.items()]
        older, newer = client.save_once(handles[1]), client.save_once(handles)
    folder = shutil.move(Path(three_shards.state_dir, "run-parts"), tmp_path).rpartition("/")[0]
    reports = [json.loads(line) for line in lossd("list", folder, "--json").splitlines()]
    assert [(each["checkpoint"], each["parts"], len(each["files"])) for each in reports] == [
        (older, 3, 3),
        (newer, 3, 3),
    ]
    assert lossd("verify", folder).count("match their checksums") == 6
    lossd("export", folder, newer, "-o", tmp_path / "out")
    np.testing.assert_equal(load_file(tmp_path / "out"), arrays)
    assert lossd("prune", folder, "--keep", 1).count(f"deleted run-parts/{older}") == 3

    Path(reports[1]["files"][1]).unlink()
    assert "2 of 3" in lossd("list", folder)
    assert "has only 2 of its 3 parts" in lossd("verify", folder, status=1)
    lossd("verify", folder, "--partial")
    assert "1-of-3.safetensors is missing" in lossd("export", folder, newer, "-o", tmp_path / "out", status=1)
    lossd("delete", folder, newer)
    assert "holds no checkpoint" in lossd("list", folder)
