"""Reading rows and optimizer state, and changing a parameter in place."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.oracle import refusal
from support.proxy import Proxy
from support.servers import Server, eventually
from support.tables import add_ones, new_table, ranks_of, together

from lossd.client import Conflict, Normal, OptimizerState, StorageError, TooLarge, Uniform, connect
from lossd.protos.tensors import BFLOAT16

MIB_ROWS = 2**16  # of `new_table`, that take 1 MiB


@pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 2, 3), (7, 0)])
def test_rows_are_read_and_written_as_numpy_indexes_them(any_client, rng, shape):
    expected = rng.standard_normal(shape, "float32")
    table = any_client.put("table", expected)
    for ids in [[6, 0], [3, 2]], np.array([5, 9, 1], ">u2")[::2], 4, []:
        index = np.asarray(ids, int)
        expected[index] = values = rng.standard_normal((*index.shape, *shape[1:]))
        any_client.write(table, ids, values)
        np.testing.assert_array_equal(any_client.get(table, rows=ids), expected[index], strict=True)
    np.testing.assert_array_equal(any_client.futures.get("table", rows=[1, 1, 6]).result(), expected[[1, 1, 6]])
    np.testing.assert_array_equal(any_client.get(table), expected)


def test_values_take_any_float_type_and_keep_the_optimizers_state(any_client, rng):
    table = any_client.put("table", Normal((300_000, 2)), trainable=True)
    add_ones(any_client, table)
    any_client.step(table, "adagrad")
    for dtype in "float64", ">f4", "float16", BFLOAT16, "int8":
        any_client.assign(table, value := (9 * rng.standard_normal((2, 300_000))).astype(dtype).T)
        np.testing.assert_array_equal(any_client.get(table), value.astype("float32"))
    any_client.assign(table, Normal(table.shape, seed=3))
    np.testing.assert_array_equal(
        any_client.get(table), any_client.get(any_client.put("b", Normal(table.shape, seed=3)))
    )
    for constant in 0.1, -np.inf:
        any_client.futures.assign(table, Uniform(table.shape, constant, constant)).result()
        assert (any_client.get(table) == np.float32(constant)).all()
    any_client.write(table, [0], [[1, 2]])
    algorithm, steps, arrays = any_client.get_optimizer_state(table)
    assert (algorithm, steps, list(arrays), arrays["sum"].sum()) == ("adagrad", 1, ["sum"], 2)


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.Adam, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.5})]
)
def test_optimizer_state_moves_to_and_from_pytorch(any_client, rng, kind, options):
    local = torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)
    optimizer, table = kind([local], lr=0.1, **options), new_table(any_client)

    def step_locally():
        local.grad = torch.from_numpy(rng.standard_normal((3, 2)))
        optimizer.step()
        return {name: each for name, each in optimizer.state[local].items() if name != "step"}

    before, arrays = table.nbytes, [step_locally() for _ in range(2)][-1]
    any_client.assign(table, local)
    any_client.futures.set_optimizer_state(table, OptimizerState(kind.__name__, 2, arrays)).result()
    assert (table.algorithm, table.steps, table.state_names) == (kind.__name__.lower(), 2, tuple(arrays))
    assert table.nbytes == before + 48 * len(arrays)
    arrays = step_locally()
    any_client.accumulate("embedding", local.grad, input=[0, 1, 2], weight=table)
    any_client.step(table, kind, lr=0.1, **options)
    np.testing.assert_allclose(any_client.get(table), local.detach())
    torch.testing.assert_close(
        {k: torch.tensor(v) for k, v in any_client.get_optimizer_state(table).arrays.items()}, arrays
    )
    before = table.nbytes - 48 * len(arrays)  # with room for the gradient
    any_client.set_optimizer_state(table, OptimizerState("", 0, {}))
    assert (any_client.get_optimizer_state("table"), table.nbytes) == (("", 0, {}), before)


def test_state_without_steps_belongs_to_its_algorithm(cpu_client):
    table = new_table(cpu_client)
    add_ones(cpu_client, table)
    cpu_client.set_optimizer_state(table, OptimizerState("adagrad", 0, {"sum": np.full((3, 2), 3, "float16")}))
    with pytest.raises(Conflict, match="has the state of adagrad"):
        cpu_client.step(table, "sgd")
    cpu_client.step(table, "adagrad", lr=1, eps=0)
    assert cpu_client.get(table, 0).tolist() == [-0.5, -0.5]


def test_bad_input_is_named_and_changes_nothing(cpu_client):
    client, table, ones = cpu_client, new_table(cpu_client), np.ones((3, 2))
    counts, scalar = client.put("counts", np.zeros(2, "uint8")), client.put("scalar", 1.0)
    assert "rows[1, 0] is 3, but the parameter 'table'" in refusal(client.get, table, [[0], [3]])
    assert "rows is float64" in refusal(client.get, table, [0.0])
    assert "has no rows" in refusal(client.get, scalar, [0])
    assert "ids[2] is -1" in refusal(client.write, table, [0, 1, -1], ones)
    assert f"id {2**63}" in refusal(client.write, table, np.uint64(2**63), ones[0])
    assert "ids[0] and ids[2] are both 1" in refusal(client.write, table, [1, 0, 1], ones)
    assert "values has shape (3, 2), but" in refusal(client.write, table, [0], ones)
    assert "value has shape (2, 3), but" in refusal(client.assign, table, Normal((2, 3)))
    assert "must be handles" in refusal(client.assign, "table", ones)
    assert "300, which uint8 cannot hold" in refusal(client.assign, counts, [1, 300])
    assert "value is float64, but" in refusal(client.assign, counts, [1.0, 2.0])
    assert "value is float32, but" in refusal(client.assign, counts, Normal(2))
    assert "must be one of" in refusal(client.set_optimizer_state, table, ("lion", 1, {}))
    assert "['exp_avg', 'exp_avg_sq']" in refusal(client.set_optimizer_state, table, ("adam", 1, {"exp_avg": ones}))
    assert "sum has shape (2,)" in refusal(client.set_optimizer_state, table, ("adagrad", 1, {"sum": ones[0]}))
    assert "must be an OptimizerState" in refusal(client.set_optimizer_state, table, ("sgd", -1, {}))
    with pytest.raises(ZeroDivisionError):
        client.assign(table, ones, progress=lambda done, total: 1 / 0)
    assert (client.get(table).any(), table.steps) == (False, 0)
    client.write(counts, [1], [255])
    assert client.get(counts).tolist() == [0, 255]


def test_a_slow_rank_does_not_undo_a_quick_ones_later_writes(cpu_client):
    quick, slow = ranks = ranks_of(cpu_client, 2)
    ones = np.ones((3, 2))
    for rank in ranks:
        cpu_client.assign(rank, ones)
        assert rank is quick or cpu_client.get(rank)[:, 0].tolist() == [1, 5, 1]
        cpu_client.assign(rank, ones)
        cpu_client.write(rank, [1], [[5, 5]])
        cpu_client.set_optimizer_state(rank, OptimizerState("sgd", 4, {}))
        add_ones(cpu_client, rank)
    with pytest.raises(Conflict, match=r"has a gradient.* zero_grad\(\) or skip"):
        cpu_client.assign(slow, ones)
    together(cpu_client.futures.step, ranks, "sgd", lr=1)
    assert (cpu_client.get(slow)[:, 0].tolist(), slow.steps) == ([0, 5, 1], 5)
    together(cpu_client.futures.assign, ranks, ones)
    assert cpu_client.get(slow).all()


def test_one_rank_can_go_back_to_an_earlier_value(cpu_client):
    table = new_table(cpu_client)
    for value in 1, 2, 1:
        cpu_client.write(table, 0, [value] * 2)
        assert cpu_client.get(table, 0).tolist() == [value] * 2


@pytest.mark.one_server
def test_a_write_that_is_sent_again_does_not_undo_a_later_one(tcp_server, cpu_client, run):
    table = new_table(cpu_client)
    with Proxy(tcp_server.address) as proxy, connect(proxy.address, run=run) as lossy:
        lossy.get(other := lossy.attach("table"))
        with proxy.losing_replies():
            future = lossy.futures.write(other, [0], [[1, 1]])
            eventually(lambda: cpu_client.get(table).any())
            cpu_client.write(table, [0], [[2, 2]])
        future.result()
    assert cpu_client.get(table, 0).tolist() == [2, 2]


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save_file({"shared": np.ones(2)}, folder / "file.safetensors")
    with Server("--memory-limit", 18 * 2**20, "--state-dir", folder, "--load", folder / "file.safetensors") as server:
        server.folder = folder
        yield server


def test_a_parameter_from_a_file_cannot_be_written(small_server):
    with connect(small_server.address) as client:
        assert (shared := client.attach("shared")).is_from_file
        assert client.get(shared, [1]) == [1]
        assert "comes from a file" in refusal(client.assign, shared, [0, 0])
        assert "comes from a file" in refusal(client.save_once, shared)


def test_edits_are_whole_without_room_for_a_second_copy(small_server, rng):
    with connect(small_server.address, run="full") as client:
        table = client.put("table", Normal((7 * MIB_ROWS // 16, 32), dtype="float64"), trainable=True)
        value, state = rng.standard_normal(table.shape), {"sum": rng.random(table.shape, "float32")}
        client.assign(table, value)
        client.set_optimizer_state(table, OptimizerState("adagrad", 3, state))
        saved, ids = client.save_once(table), rng.permutation(len(value))[1:]
        with pytest.raises(TooLarge, match="the optimizer's state"):
            client.set_optimizer_state(table, OptimizerState("adam", 1, {"exp_avg": value, "exp_avg_sq": value}))
        with pytest.raises(ZeroDivisionError):
            client.assign(table, -value, progress=lambda done, total: 1 / (total - done))
        np.testing.assert_array_equal(client.get(table), value)

        client.assign(table, expected := -value)
        client.write(table, ids, value[1:])
        client.set_optimizer_state(table, OptimizerState("sgd", 1, {"momentum_buffer": value}))
        expected[ids] = value[1:]
        np.testing.assert_array_equal(client.get(table), expected)

        path = small_server.folder / "run-full" / f"{saved}.safetensors"
        path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(StorageError, match="is damaged"):
            client.restore(table, saved, "optimizer_state")
        np.testing.assert_equal(tuple(client.get_optimizer_state(table)), ("sgd", 1, {"momentum_buffer": value}))
        path.write_bytes(data)
        for part in "value", "optimizer_state":
            client.restore(table, saved, part)
        np.testing.assert_array_equal(client.get(table), value)
        np.testing.assert_equal(tuple(client.get_optimizer_state(table)), ("adagrad", 3, state))
        assert small_server.metric("lossd_resident_bytes") == table.nbytes + 2 * 4096 + 16
        client.delete(table)
