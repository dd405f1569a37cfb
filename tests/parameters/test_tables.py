"""Training tables by lookups: their gradients, row-wise Adagrad, their memory, and what travels."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.features import as_leaves, random_call, random_tables
from support.oracle import assert_close, normal, refusal
from support.servers import Server, run_python
from support.tables import tidy_client

from lossd.client import Conflict, DeadlineExceeded, Normal, TooLarge, connect

SHAPES = [(7, 4), (3000, 70), (3, 1), (50, 70)]


def put_all(client, arrays, **options):
    return [client.put(f"t{number}", each, trainable=True, **options) for number, each in enumerate(arrays)]


def gradients_of(client, tables):
    """By a step of plain SGD."""
    before = list(map(client.get, tables))
    client.step(tables, "sgd", lr=1)
    return [old.astype("float64") - client.get(table) for old, table in zip(before, tables, strict=True)]


def add(client, tables, ids, upstream, **options):
    client.accumulate("embedding_bags", upstream, inputs=ids, tables=tables, **options)


@pytest.fixture
def anywhere(request, device, way, run):
    """A client on each way to an engine, of which TCP sends repeated rows once."""
    address = "inprocess" if way == "inprocess" else request.getfixturevalue("device_server").address
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv("LOSSD_DEVICE", "cpu")
        client = connect(address, run=run, timeout=60)
    with client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)


@pytest.fixture
def on_cpu(server, run):
    with connect(server.address, run=run, timeout=60) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)


@pytest.mark.parametrize("defer", [False, True])
def test_calls_of_every_kind_accumulate_to_the_gradient_of_pytorch(anywhere, rng, defer):
    client, arrays = anywhere, random_tables(rng, SHAPES, "float64")
    tables, leaves = put_all(client, arrays), as_leaves(arrays)
    for batch_size, longest in (3, 70), (200, 3), (150, 2):
        call = random_call(rng, SHAPES, batch_size, longest=longest)
        expected = call.in_torch(leaves)
        assert_close(client.embedding_bags(**call.arguments(tables)), expected.detach())
        expected.backward(torch.tensor(upstream := normal(rng, expected.shape, "float64")))
        client.accumulate("embedding_bags", upstream, defer=defer, **call.arguments(tables))
        upstream[...] = np.nan
    ids, upstream = rng.integers(50, size=(20, 30)), normal(rng, (20, 30, 70), "float64")
    expected = torch.nn.functional.embedding(torch.tensor(ids), leaves[3], padding_idx=2)
    assert_close(client.forward("embedding", input=ids, weight=tables[3], padding_idx=2).output, expected.detach())
    expected.backward(torch.tensor(upstream))
    client.accumulate("embedding", upstream, input=ids, weight=tables[3], padding_idx=2, defer=defer)
    ids[...] = 0
    assert_close(np.array(client.sync(tables)), [leaf.grad.square().sum() for leaf in leaves])
    for actual, leaf in zip(gradients_of(client, tables), leaves, strict=True):
        assert_close(actual, leaf.grad)


@pytest.mark.parametrize("width", [1, 5, 64])
@pytest.mark.parametrize("is_a_head", [False, True])
def test_rowwise_adagrad_follows_its_rule(client, rng, width, is_a_head):
    weights, sums = normal(rng, (40, width), "float64"), np.zeros(40)
    table = client.put("t", weights, trainable=True)
    for _ in range(3):
        ids, upstream, grad = rng.integers(30, size=25), normal(rng, (25, width), "float64"), np.zeros((40, width))
        np.add.at(grad, ids, upstream)
        client.accumulate("embedding", upstream, input=ids, weight=table)
        if is_a_head:
            head = {"input": upstream, "target": ids}
            grad += client.backward("linear_cross_entropy", 1.0, linear_weight=weights, **head).linear_weight
            client.accumulate("linear_cross_entropy", 1.0, linear_weight=table, **head)
        client.step(table, "RowWise_Adagrad", lr=0.1, weight_decay=0.5, scale=2)
        rows = np.arange(40) if is_a_head else np.unique(ids)
        sums[rows] += np.square(2 * grad[rows]).mean(axis=1)
        weights[rows] = 0.95 * weights[rows] - 0.1 * 2 * grad[rows] / (np.sqrt(sums[rows, None]) + 1e-8)
    assert_close(client.get(table), weights, at_least=100)
    assert_close(client.get_optimizer_state(table).arrays["sum"], sums, at_least=100)


@pytest.mark.parametrize("width", [16, 32, 48, 64, 128])
def test_widths_with_loops_of_their_own_train_as_any_other(unix_server, run, rng, width):
    weights, ids, upstream = normal(rng, (9, width)), rng.integers(9, size=(3, 150)), normal(rng, (3, width))
    grad = np.zeros(weights.shape)
    np.add.at(grad, ids, upstream[:, None])
    with tidy_client(unix_server.address, run) as client:
        tables = put_all(client, [weights])
        assert_allclose(client.embedding_bags([ids], tables), weights[ids].sum(1, "float64"), atol=1e-3)
        add(client, tables, [ids], upstream)
        client.step(tables, "rowwise_adagrad", lr=1)
        assert_allclose(client.get(tables[0]), weights - grad / np.sqrt(np.square(grad).mean(1))[:, None], atol=1e-5)


def test_an_initial_accumulator_value_is_in_the_state_that_is_read_and_saved(client):
    table = client.put("t", np.zeros((3, 2)), trainable=True)
    client.accumulate("embedding", [[3.0, 0.0]], input=[1], weight=table)
    client.step(table, "adagrad", lr=1, initial_accumulator_value=16)
    expected = [[16, 16], [25, 16], [16, 16]]
    assert_array_equal(client.get_optimizer_state(table).arrays["sum"], expected)
    client.save("lazy")
    assert_array_equal(client.get_optimizer_state(client.load("lazy")["t"]).arrays["sum"], expected)
    assert client.get("t")[1, 0] == pytest.approx(-0.6)
    client.delete_checkpoint("lazy")


def test_a_step_of_several_slices_reaches_every_row(anywhere, rng):
    tables = put_all(anywhere, [np.zeros((30_000, 64), "float32")] * 3)
    ids, upstream = rng.integers(30_000, size=(3, 6000, 3)), normal(rng, (6000, 192))
    add(anywhere, tables, list(ids), upstream, defer=True)
    anywhere.step(tables, "sgd", lr=1)
    actual = anywhere.embedding_bags(list(ids), tables)
    for number, own in enumerate(ids):
        columns, expected = np.s_[:, 64 * number : 64 * (number + 1)], torch.zeros(30_000, 64, dtype=torch.float64)
        expected.index_add_(
            0, torch.tensor(own).flatten(), torch.tensor(upstream[columns]).double().repeat_interleave(3, 0)
        )
        assert_close(actual[columns], -expected.numpy()[own].sum(axis=1))


def test_the_sum_over_ranks_does_not_depend_on_who_comes_first(client, rng):
    ids, upstreams, results = rng.integers(20, size=(3, 30, 1)), normal(rng, (3, 30, 8)), []
    for order in itertools.permutations(range(3)):
        client.put("t", np.zeros((20, 8), "float32"), trainable=True, exists="replace")
        ranks = [client.attach("t", rank=rank, world_size=3) for rank in range(3)]
        for rank in order:
            add(client, [ranks[rank]], [ids[rank]], upstreams[rank])
        for step in [client.futures.step(each, "sgd", lr=3) for each in ranks]:
            step.result()
        results.append(client.get("t"))
    np.add.at(expected := np.zeros((20, 8)), ids.reshape(-1), upstreams.reshape(-1, 8))
    assert_close(results[0], -expected)
    assert len({each.tobytes() for each in results}) == 1


def test_a_refused_call_adds_nothing_to_any_table(anywhere):
    tables = put_all(anywhere, [np.zeros((3, 2))] * 2)
    for defer in False, True:
        assert "feature 1, ids[0, 0] is 3" in refusal(
            add, anywhere, tables, [[[0]], [[3]]], np.ones((1, 4)), defer=defer
        )
        assert "grad_output has shape" in refusal(add, anywhere, tables, [[[0]], [[1]]], np.ones((1, 3)), defer=defer)
    assert anywhere.sync(tables) == [0, 0]


def test_long_accumulation_takes_memory_for_the_distinct_rows_alone(on_cpu, rng):
    table, sizes = on_cpu.put("t", Normal((100_000, 16)), trainable=True), []
    for _ in range(40):
        add(on_cpu, [table], [rng.integers(300, size=(100, 1))], np.ones((100, 16), "float32"))
        sizes.append(on_cpu.attach("t").nbytes - 100_000 * 64)
    assert 300 * 64 < max(sizes) < 3 * 300 * 64  # and 4000 rows were looked up
    on_cpu.step(table, "adam")
    assert table.nbytes < 3.01 * 100_000 * 64


@pytest.mark.parametrize(("algorithm", "share"), [("rowwise_adagrad", 0.88), ("adagrad", 0.44)])
def test_a_table_that_fills_the_memory_trains(small_server, run, rng, algorithm, share):
    rows = int(share * 2**26) // 256
    with connect(small_server.address, run=run) as client:
        table, ids = client.put("t", Normal((rows, 64)), trainable=True), [rng.integers(rows, size=(1024, 4))]
        for _ in range(2):
            add(client, [table], ids, before := client.embedding_bags(ids, [table]), defer=True)
            client.step(table, algorithm, lr=0.1)
            assert np.square(client.embedding_bags(ids, [table])).sum() < np.square(before).sum()
        add(client, [table], [[[0]]], np.ones((1, 64), "float32"))
        with pytest.raises(TooLarge, match="gradient of these lookups"):
            add(client, [table], [np.zeros((1, 40_000), int)], before[:1])
        assert client.sync(table) == [64]
        client.delete(table)
        head = client.put("head", Normal((2**13, 2**10)), trainable=True)
        with pytest.raises(TooLarge, match="dense gradient"):
            client.accumulate(
                "linear_cross_entropy", 1.0, input=np.ones((1, 2**10), "f4"), linear_weight=head, target=[0]
            )
        client.delete(head)
    assert small_server.metric("lossd_resident_bytes") == 0


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    with Server("--memory-limit", "64MiB", "--threads", 2, "--state-dir", tmp_path_factory.mktemp("state")) as server:
        yield server


def test_deferred_lookups_share_one_call_and_are_counted(server, on_cpu):
    def counts():
        server.wait_until_idle()
        rpcs = [server.metric("lossd_requests_total", rpc=rpc) for rpc in ("Backward", "Step")]
        names = "rows_looked_up_total", "distinct_rows_total", "step_seconds_count"
        return np.array([*rpcs, *[server.metric(f"lossd_{name}") for name in names]])

    tables, before = put_all(on_cpu, [np.zeros((4, 2))] * 3), counts()
    on_cpu.embedding_bags([[[0, 0, 1]], [[2]]], tables[:2])
    on_cpu.accumulate("embedding", np.ones((3, 2)), input=[1, 1, 2], weight=tables[0], defer=True)
    bag = {"input": [3, 0], "offsets": [0, 2], "include_last_offset": True}
    on_cpu.accumulate("embedding_bag", np.ones((1, 2)), weight=tables[1], defer=True, **bag)
    on_cpu.accumulate("embedding", np.ones((1, 2)), input=[0], weight=tables[2], defer=True)
    assert [each[:, 0].tolist() for each in gradients_of(on_cpu, tables[:2])] == [[0, 2, 1, 0], [0.5, 0, 0, 0.5]]
    assert (counts() - before).tolist() == [1, 1, 4, 4, 1]
    assert on_cpu.sync(tables) == [0, 0, 2]


def test_a_skip_drops_the_deferred_gradient_of_its_tables_alone(on_cpu):
    tables = put_all(on_cpu, [np.zeros((2, 1))] * 2)
    add(on_cpu, tables, [[[0]], [[1]]], [[2.0, 3.0]], defer=True)
    with pytest.raises(Conflict, match="has a gradient"):
        on_cpu.write(tables[0], [0], [[1.0]])
    add(on_cpu, tables, [[[0]], [[1]]], [[2.0, 3.0]], defer=True)
    on_cpu.skip(tables[0])
    assert on_cpu.sync(tables) == [0, 36]
    with pytest.raises(Conflict, match="has been measured"):
        add(on_cpu, tables, [[[0]], [[1]]], [[2.0, 3.0]], defer=True)


def test_threads_that_step_the_tables_of_one_deferred_call_count_it_once(on_cpu):
    tables = put_all(on_cpu, [np.zeros((1, 1))] * 4)
    for _ in range(10):
        add(on_cpu, tables, [[[0]]] * 4, np.ones((1, 4)), defer=True)
        for step in [on_cpu.futures.step(each, "sgd", lr=1) for each in tables]:
            step.result()
    assert [on_cpu.get(each).item() for each in tables] == [-10] * 4


def test_no_more_than_64_mib_are_deferred(unix_server, run):
    with tidy_client(unix_server.address, run) as client:
        tables = put_all(client, [np.zeros((1, 2**10))] * 3)
        for table in tables:
            add(client, [table], [np.zeros((3000, 1), int)], np.broadcast_to(1.0, (3000, 2**10)), defer=True)
        assert [client.attach(each.name).nbytes > each.nbytes for each in tables] == [False, False, True]
        assert client.sync(tables) == [3000**2 * 2**10] * 3


def test_a_forked_child_does_not_send_what_its_parent_has_deferred(unix_server, run):
    script = """
        import os, sys
        import numpy as np
        from lossd.client import connect

        client = connect(sys.argv[1], run=sys.argv[2])
        table = client.put("t", np.zeros((1, 2**15)), trainable=True)
        client.accumulate("embedding", np.ones((1, 2**15)), input=[0], weight=table, defer=True)
        if not os.fork():
            client.scale({table: 1})
            os._exit(0)
        assert os.wait()[1] == 0
        assert client.sync(table) == [2**15]
        client.delete(table)
    """
    run_python(script, unix_server.address, run)


def test_a_deferred_gradient_counts_once_when_its_step_fails(on_cpu):
    first = on_cpu.put("t", np.zeros((1, 2**15)), trainable=True, world_size=2)
    add(on_cpu, [first], [[[0]]], np.ones((1, 2**15)), defer=True)
    assert "lr" in refusal(on_cpu.step, first, "sgd", lr=-1)
    with pytest.raises(DeadlineExceeded, match="rank 1 did not come"):
        on_cpu.step(first, "sgd", lr=1, timeout=0.3)
    assert not on_cpu.settle(first)
    other = on_cpu.futures.step(on_cpu.attach("t", rank=1, world_size=2), "sgd", lr=1)
    on_cpu.step(first, "sgd", lr=1)
    other.result()
    assert_array_equal(on_cpu.get("t"), -0.5)


def defer_ones(client, tables, **options):
    ids = [[[0]]] * len(tables)
    client.accumulate("embedding_bags", np.ones((1, len(tables))), inputs=ids, tables=tables, defer=True, **options)


def two_tables(client):
    return [client.put(name, np.zeros((2, 1)), trainable=True) for name in "ab"]


def test_deferred_micro_batches_fit_where_each_alone_does(small_server, run):
    with tidy_client(small_server.address, run) as client:
        rows = int(0.8 * small_server.metric("lossd_memory_limit_bytes")) // 256
        table = client.put("table", Normal((rows, 64), std=0), trainable=True)
        for _ in range(60):
            client.accumulate("embedding", np.ones((4096, 64), "f4"), input=np.arange(4096), weight=table, defer=True)
        client.step(table, "sgd", lr=1)
        assert (client.get(table, rows=4095) == -60).all()


def test_the_passes_of_a_table_that_nobody_steps_do_not_pile_up(on_cpu):
    table, _ = two_tables(on_cpu)
    for _ in range(65):
        defer_ones(on_cpu, [table])
    with pytest.raises(Conflict, match="has a gradient"):  # which another rank hears only of what the server has
        on_cpu.write(on_cpu.attach("a", rank=1, world_size=2), [0], [[1]])


def test_a_deferred_pass_outlasts_a_table_that_it_does_not_add_to(on_cpu):
    other, table = two_tables(on_cpu)
    defer_ones(on_cpu, [other, table], gradients=[table])
    on_cpu.delete(other)
    on_cpu.step(table, "sgd", lr=1)
    assert on_cpu.get(table).tolist() == [[-1], [0]]


def test_a_refused_step_and_a_skip_of_one_table_leave_the_other_its_gradient(on_cpu):
    defer_ones(on_cpu, tables := two_tables(on_cpu))
    assert "lr is -1" in refusal(on_cpu.step, tables[0], "sgd", lr=-1)
    on_cpu.skip(tables[0])
    on_cpu.step(tables, "sgd", lr=1)
    assert [on_cpu.get(each)[0, 0] for each in tables] == [0, -1]


def test_two_handles_of_one_table_may_share_a_call(on_cpu):
    table, _ = two_tables(on_cpu)
    defer_ones(on_cpu, [table, on_cpu.attach("a")])
    on_cpu.step(table, "sgd", lr=1)
    assert on_cpu.get(table)[0, 0] == -2


def test_no_rank_writes_a_table_that_anothers_maximum_depends_on(on_cpu):
    two_tables(on_cpu)
    first, second = (on_cpu.attach("a", rank=rank, world_size=2) for rank in range(2))
    defer_ones(on_cpu, [second], mode="max")
    with pytest.raises(Conflict, match="has a gradient"):
        on_cpu.write(first, [1], [[5]])
