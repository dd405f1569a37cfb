"""Adding and dropping rows."""

import numpy as np
import pytest
from support.emulator import gpu_server
from support.oracle import refusal
from support.tables import add_ones, new_table, ranks_of, together

from lossd.client import Conflict, Normal, TooLarge, Uniform, connect
from lossd.server.memory.pages import mapped_zeros, remap


@pytest.mark.parametrize(("kind", "dtype"), [(Normal, "float32"), (Uniform, "float16")])
def test_new_rows_are_those_of_a_table_that_was_drawn_larger(any_client, kind, dtype):
    whole = any_client.get(any_client.put("table", kind((200_000, 3), dtype=dtype)))
    table = any_client.put("table", kind((5, 3), dtype=dtype), exists="replace")
    for rows in 90_001, 200_000, 40_000, 0, 7:
        any_client.futures.resize(table, rows).result()
        assert (table.shape, table.nbytes) == ((rows, 3), whole[:rows].nbytes)
        np.testing.assert_array_equal(any_client.get(table), whole[:rows])


def test_other_rows_keep_their_state_and_new_ones_start_afresh(any_client):
    client, options = any_client, {"lr": 1, "eps": 0, "initial_accumulator_value": 3}
    table = client.put("table", np.ones((10_001, 2)), trainable=True)
    add_ones(client, table)
    client.step(table, "adagrad", **options)
    client.save("one")
    table = client.load("one")["table"]
    for rows in 10_000, 20_000:
        client.resize(table, rows)
    add_ones(client, table, 19_999)
    client.step(table, "adagrad", **options)
    rows = [0, 1, 10_000, 19_999]
    assert client.get(table, rows)[:, 0].tolist() == [0.5, 1, 0, -0.5]
    assert client.get_optimizer_state(table).arrays["sum"][rows, 0].tolist() == [4, 3, 3, 4]


def test_ranks_resize_once_and_only_between_rounds(cpu_client):
    ranks = ranks_of(cpu_client, 2)
    for rank in ranks:
        for rows in 3, 1, 5:
            cpu_client.resize(rank, rows)
        cpu_client.write(rank, [4], [[2, 2]])
        add_ones(cpu_client, rank, 4)
    with pytest.raises(Conflict, match="has a gradient"):
        cpu_client.resize(ranks[0], 6)
    together(cpu_client.futures.step, ranks, "sgd", lr=1)
    assert cpu_client.get("table")[:, 0].tolist() == [0, 0, 0, 0, 1]


def test_a_size_that_cannot_be_is_refused(cpu_client):
    table = new_table(cpu_client)
    for rows in -1, 2.0:
        assert "rows must be an integer" in refusal(cpu_client.resize, table, rows)
    assert "which no array can have" in refusal(cpu_client.resize, table, 2**62)
    assert "has no rows" in refusal(cpu_client.resize, cpu_client.put("scalar", 1.0), 2)
    with pytest.raises(TooLarge, match="growing the parameter 'table'"):
        cpu_client.resize(table, 2**40)
    assert cpu_client.get(table).shape == table.shape == (3, 2)


def test_a_gpu_without_room_for_a_copy_goes_through_the_host(real_gpu):
    with gpu_server("--device-memory-limit", "16MiB", real=real_gpu) as server, connect(server.address) as client:
        table = client.put("table", values := np.arange(10 * 2**17.0))
        client.resize(table, 12 * 2**17)
        np.testing.assert_array_equal(client.get(table), np.pad(values, (0, 2**18)))
        server.wait_until_idle()


@pytest.mark.parametrize("is_referred_to", [False, True])
def test_a_mapping_is_resized_whoever_refers_to_it(is_referred_to):
    arrays = [mapped_zeros((2**20 + 5,), np.dtype("int64"))]
    arrays[0][:] = expected = np.arange(1, 2**20 + 6)
    for size in 2**20 + 1, 2**21, 3, 2**14:
        view = arrays[0][:1] if is_referred_to else None
        remap(arrays, 0, (size,))
        expected = np.pad(expected[:size], (0, max(0, size - len(expected))))
        np.testing.assert_array_equal(arrays[0], expected, f"beside {view}")
