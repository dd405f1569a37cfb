"""Checkpoints that a state_dict names, and those of other runs."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.oracle import refusal
from support.servers import Server
from support.tables import add_ones, new_table, ranks_of, train

from lossd.client import Conflict, NotFound, connect


def restore_all(client, table, checkpoint, **options):
    for part in "value", "Optimizer_State":
        client.futures.restore(table, checkpoint, part, **options).result()


def test_a_state_is_saved_once_and_restored_in_place(any_client):
    client, table, other = any_client, new_table(any_client), new_table(any_client, "other")
    add_ones(client, table)
    client.step(table, "adam", lr=1)
    value, state = client.get(table), client.get_optimizer_state(table)
    saved = client.save_once([table, other])
    assert re.fullmatch("step-1-[0-9a-f]{12}", saved)
    written = client.list_checkpoints()
    assert client.futures.save_once([other, table]).result() == saved

    table = new_table(client, exists="replace")
    restore_all(client, table, saved)
    assert (table.steps, table.algorithm, table.state_names) == (1, "adam", ("exp_avg", "exp_avg_sq"))
    np.testing.assert_equal((client.get(table), tuple(client.get_optimizer_state(table))), (value, tuple(state)))
    assert client.save_once([table, other]) == client.save_once(client.load(saved).values()) == saved
    assert client.list_checkpoints() == written

    names = {saved, client.save_once(table := client.attach("table"))}
    client.write(table, [2], [[1, 1]])
    names.add(client.save_once(table))
    client.set_optimizer_state(table, ("", 0, {}))
    assert len({*names, client.save_once(table), client.save_once(train(client, table))}) == 5


def test_another_runs_entry_is_restored_in_the_parameters_type(any_client, run):
    saved = any_client.save_once(train(any_client, new_table(any_client, rows=200_000)))
    frozen = any_client.put("half", np.ones((200_000, 2), "float16"))
    any_client.restore(frozen, saved, "value", name="table", from_run=run)
    np.testing.assert_array_equal(any_client.get(frozen), any_client.get("table").astype("float16"), strict=True)


def test_what_cannot_be_restored_is_named(cpu_client):
    client, table = cpu_client, new_table(cpu_client)
    saved, longer = client.save_once(table), new_table(client, "longer", rows=4)
    message = refusal(client.restore, longer, saved, "value", name="table")
    assert re.search(rf"the value of 'table' in .*checkpoint '{saved}' has shape \(3, 2\), but .* \(4, 2\)", message)
    assert "part is 'values'" in refusal(client.restore, table, saved, "values")
    with pytest.raises(NotFound, match="has no parameter 'longer'"):
        client.restore(longer, saved, "value")
    with pytest.raises(NotFound, match="the run 'other' has no checkpoint"):
        client.restore(table, saved, "value", from_run="other")
    client.delete_checkpoint(saved)
    with pytest.raises(NotFound, match="the server no longer has it"):
        client.restore(table, saved, "value")


def test_a_slow_rank_restores_while_a_quick_one_trains(cpu_client):
    saved = cpu_client.save_once(train(cpu_client, new_table(cpu_client)))
    cpu_client.delete("table")
    for rank in ranks_of(cpu_client, 2):
        restore_all(cpu_client, rank, saved)
        add_ones(cpu_client, rank)
        assert (rank.steps, cpu_client.get(rank, 0).tolist()) == (1, [-1, -1])


def test_another_jobs_parameter_is_not_saved_as_this_ones(cpu_client, run):
    table, kept = train(cpu_client, new_table(cpu_client)), new_table(cpu_client, "kept")
    with connect(cpu_client.address, run=run) as other:
        new_table(other, exists="replace")
    cpu_client.save_once(kept)
    with pytest.raises(Conflict, match="not the one that this job was training"):
        cpu_client.save_once(table)


def test_a_checkpoint_of_version_1_is_restored_once(tmp_path):
    shutil.copytree(Path(__file__).parent / "version-1" / "run-job", tmp_path / "run-job")
    with connect("inprocess", run="job", state_dir=tmp_path) as client:
        for name, loaded in client.load("two").items():
            copy = client.put(f"{name}'", np.zeros(loaded.shape, loaded.dtype), trainable=loaded.trainable)
            restore_all(client, copy, "two", name=name)
            np.testing.assert_equal(*[(client.get(each), *client.get_optimizer_state(each)) for each in (copy, loaded)])
            saved = client.save_once(copy)
            restore_all(client, copy, "two", name=name)
            assert client.save_once(copy) == saved


def test_another_runs_checkpoint_loads_frozen_while_that_run_trains(tmp_path):
    with connect("inprocess", run="train", state_dir=tmp_path) as trainer:
        add_ones(trainer, table := new_table(trainer))
        trainer.step(table, "adam", lr=1, eps=0)
        trainer.save("best")
        with connect("inprocess", run="evaluate", state_dir=tmp_path) as evaluator:
            frozen = evaluator.load("best", from_run="train", frozen=True)["table"]
            assert (frozen.run, frozen.trainable, frozen.steps, frozen.nbytes) == ("evaluate", False, 0, 48)
            np.testing.assert_array_equal(evaluator.get(frozen), trainer.get(table))
            assert [each.name for each in tmp_path.iterdir()] == ["run-train"]


def test_a_server_that_stops_saves_writes_that_no_checkpoint_holds(tmp_path):
    with Server("--state-dir", tmp_path) as server:
        with connect(server.address, run="written") as client:
            client.save_once(table := train(client, new_table(client)))
            client.write(table, [1], [[1, 1]])
        with connect(server.address, run="restored") as client:
            saved = client.save_once(table := train(client, new_table(client)))
            restore_all(client, train(client, table), saved)
        server.process.terminate()
        assert server.exit_status() == 0
    assert [each.parent.name for each in tmp_path.glob("*/stopped-*")] == ["run-written"]


def test_state_with_one_number_for_each_row_is_saved_moved_and_resized(any_client, device):
    client, table = any_client, new_table(any_client)
    add_ones(client, table, 1)
    client.step(table, "rowwise_adagrad")
    state, saved = client.get_optimizer_state(table), client.save_once(table)
    np.testing.assert_equal(tuple(state), ("rowwiseadagrad", 1, {"sum": [0, 1, 0]}))
    loaded, restored, given = client.load(saved)["table"], new_table(client, "restored"), new_table(client, "given")
    restore_all(client, restored, saved, name="table")
    message = refusal(client.set_optimizer_state, given, state._replace(arrays={"sum": np.ones((3, 2))}))
    assert ("needs (1,)" if device == "shards" else "needs (3,)") in message  # a shard names its own rows
    client.set_optimizer_state(given, state)
    for each in loaded, restored, given:
        client.resize(each, 4)
        assert each.nbytes == 4 * 3 * 8
        add_ones(client, each, 3)
        client.step(each, "rowwise_adagrad")
        assert client.get_optimizer_state(each).arrays["sum"].tolist() == [0, 1, 0, 1]
