"""What fitted once fits again, and a load, put or step that fails changes nothing. The limit is 64 MiB."""

import numpy as np
import pytest
import torch
from support.emulator import gpu_server
from support.hooks import hooked
from support.servers import Server, eventually
from support.tables import ONE_ROW_BYTES, add_ones, new_table, slow_get, steps_in, train

import lossd.client.torch as remote
from lossd.client import DeadlineExceeded, LossdError, Normal, Overloaded, StorageError, TooLarge, Uniform, connect

ROWS_IN_A_MIB = 2**16


@pytest.fixture(scope="module")
def device_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    with Server("--state-dir", folder, "--memory-limit", "64MiB") as server:
        server.folder = folder
        yield server


@pytest.fixture
def table(client):
    """It fills the server. It is at step 2, with a gradient, and the checkpoint "one" at step 1."""
    table = train(client, new_table(client, rows=60 * ROWS_IN_A_MIB))
    client.save("one")
    add_ones(client, train(client, table))
    return table


def assert_as_it_was(client, table):
    client.step(table, "sgd", lr=1)
    assert steps_in(client, table) == 3


def test_a_checkpoint_loads_in_place_and_calls_wait_for_it(client, device_server, table):
    loading, seen = client.futures.load("one"), set()
    while not loading.done():
        seen.add(client.forward("embedding", input=[0], weight=table).output[0, 0])
    assert seen <= {-2, -1}
    table = loading.result()["table"]
    assert steps_in(client, table) == 1
    eventually(lambda: device_server.metric("lossd_in_flight_bytes") == 0)
    assert device_server.metric("lossd_resident_bytes") == table.nbytes + 4096


def test_a_load_in_place_that_fails_at_its_last_byte_changes_nothing(client, device_server, run, table):
    with (device_server.folder / f"run-{run}" / "one.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    with pytest.raises(StorageError, match="block 29 does not match its checksum"):
        client.load("one")
    assert_as_it_was(client, table)


def test_a_load_in_place_that_another_call_outlasts_changes_nothing(client, table):
    with slow_get(client, "table"):
        with pytest.raises(DeadlineExceeded):
            client.load("one", timeout=0.5)
        assert client.forward("embedding", input=[0], weight=table).output[0, 0] == -2
    assert_as_it_was(client, table)


def test_a_checkpoint_that_needs_the_memory_of_a_call_in_flight_changes_nothing(client, table):
    small = train(client, new_table(client, exists="replace"), 2)
    add_ones(client, small)
    client.put("deleted", Normal(10 * 2**20))
    with slow_get(client, "deleted"):
        client.delete("deleted")  # whose memory stays in use
        with pytest.raises(Overloaded):
            client.load("one", timeout=0.5)
    assert_as_it_was(client, small)
    assert steps_in(client, client.load("one")["table"]) == 1


@pytest.mark.parametrize("is_drawn", [True, False])
def test_a_table_that_fills_the_server_can_be_replaced(client, table, is_drawn):
    value = Uniform(table.shape, 5, 5, dtype="float64") if is_drawn else np.full(table.shape, 5.0)
    assert (client.get(client.put("table", value, trainable=True, exists="replace")) == 5).all()


def test_a_replacement_that_breaks_off_or_is_too_large_changes_nothing(client, table):
    def give_up(done, total):
        if done == total:
            raise KeyError

    with pytest.raises(KeyError):
        client.put("table", np.ones(table.shape), trainable=True, exists="replace", progress=give_up)
    with pytest.raises(TooLarge, match="beyond what it replaces, needs 6 MiB"):
        client.put("table", Normal(66 * 2**18), trainable=True, exists="replace")
    assert_as_it_was(client, table)


@pytest.mark.parametrize(("algorithm", "options"), [("adam", {}), ("adagrad", {"initial_accumulator_value": 3})])
def test_a_restart_fits_where_the_old_state_did(client, algorithm, options):
    table = new_table(client, rows=16 * ROWS_IN_A_MIB)
    for row, rule in enumerate([{"algorithm": "adam"}, {"algorithm": algorithm, "restart": True, **options}]):
        add_ones(client, table, row)
        client.step(table, lr=1, **rule)
    np.testing.assert_allclose(client.get(table)[:3, 0], [-1, -0.5 if options else -1, 0], rtol=1e-6)
    assert (table.steps, table.nbytes) == (1, (2 if options else 3) * 16 * 2**20 + ONE_ROW_BYTES)


def test_an_optimizer_whose_state_will_not_fit_is_refused_when_it_is_made(client):
    table = remote.Parameter("table", Normal((30 * 2**18, 1)), client=client)
    with pytest.raises(TooLarge, match="the optimizer's state needs 60 MiB"):
        remote.Optimizer(None, {"params": table, "algorithm": "adam"})
    optimizer = remote.Optimizer(None, {"params": table, "algorithm": "adagrad"})
    with pytest.raises(TooLarge):  # for it would take what the optimizer is counting on
        client.put("other", Normal(10 * 2**18))
    remote.embedding(torch.tensor([0]), table).sum().backward()
    optimizer.step()
    assert 0 < table.handle.nbytes - 60 * 2**20 < ONE_ROW_BYTES


def test_a_step_that_meets_errors_on_a_gpu_happens_whole_or_not_at_all(tmp_path, real_gpu):
    """The launches are those of two row lists and then of two updates. An x makes one fail."""
    (plan := tmp_path / "faults").touch()
    with gpu_server(real=real_gpu, **hooked(f"failing_steps({str(plan)!r})")) as server:
        client = connect(server.address)
        tables = [new_table(client, name) for name in "ab"]
        for each in tables:
            add_ones(client, each)
        for faults in "x", ".x", "..x":
            plan.write_text(faults)
            with pytest.raises(LossdError, match="a planted fault"):
                client.step(tables, "adagrad", lr=1)
            assert [(steps_in(client, each), client.attach(each.name).nbytes) for each in tables] == [
                (0, 48 + ONE_ROW_BYTES)
            ] * 2
        plan.write_text("...xx")
        client.step(tables, "adagrad", lr=1)
        assert plan.read_text() == ""
        assert [steps_in(client, each) for each in tables] == pytest.approx([1, 1])
        client.close()
