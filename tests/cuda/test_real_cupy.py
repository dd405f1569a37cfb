"""Every op and the parameter store on the real CuPy without its driver, which checks all but their values."""

import numpy as np
import pytest
import torch
from support.cases import CASES
from support.servers import FIND_SUPPORT, Server, eventually

from lossd.client import Normal, connect

pytestmark = pytest.mark.cupy

MIB = 2**20
TYPES = torch.float32, torch.bfloat16
BAGS, LABELS = np.array([[0, 2, 2], [3, 1, 0]]), np.array([2, 0])
WITHOUT_GRADIENTS = [
    ("one_hot", {}, {"input": BAGS}),
    ("linear_top_k", {"input": (2, 3), "linear_weight": (9, 3)}, {"k": 2, "cosine": True}),
    ("linear_top_k", {"input": (2, 3), "linear_weight": (9, 3), "linear_bias": (9,)}, {"k": 2, "exclude": BAGS}),
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cupy")


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache):
    flags = "--device", "cuda", "--device-memory-limit", "72MiB", "--state-dir", tmp_path_factory.mktemp("state")
    prelude = f"{FIND_SUPPORT}from support import driverless; driverless.install()"
    with Server(*flags, prelude=prelude, env={"CUPY_CACHE_DIR": str(cache)}) as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server.address, timeout=120) as client:
        yield client
        for name in client.list_parameters():
            client.delete(name)


def layouts(results):
    return {name: (each.shape, each.dtype) for name, each in results.items()}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_the_commonest_calls_compile_nothing_once_the_server_is_ready(client, cache, dtype):
    compiled, labels = set(cache.iterdir()), np.arange(50)
    hidden, head = torch.rand(50, 32, dtype=dtype), torch.rand(700, 32, dtype=dtype)
    client.cross_entropy(hidden @ head.T, labels)
    client.linear_cross_entropy(hidden, head, labels, outputs=["grad_linear_weight"])
    client.forward("sampled_cross_entropy", input=hidden, linear_weight=head, target=labels, negatives=labels)
    client.forward("linear_top_k", input=hidden, linear_weight=head, k=10)
    client.forward("embedding_bag", input=BAGS, weight=head)
    assert len(compiled) > 20
    assert set(cache.iterdir()) == compiled


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("op", "shapes", "others"), [pytest.param(*e, id=e[0]) for e in CASES + WITHOUT_GRADIENTS])
def test_an_op_runs_and_gives_results_like_the_cpus(client, tcp_server, op, shapes, others, dtype):
    arguments = {name: torch.rand(shape, dtype=dtype) for name, shape in shapes.items()} | others

    def both_passes(client):
        forward = client.forward(op, **arguments)
        has_gradient = any(each.differentiable for each in client.list_ops()[op].inputs)
        return layouts(forward), has_gradient and layouts(client.backward(op, forward.output, **arguments))

    with connect(tcp_server.address) as on_cpu:
        assert both_passes(client) == both_passes(on_cpu)


@pytest.mark.parametrize("algorithm", ["adamw", "adagrad", "sparseadam", "rowwiseadagrad"])
def test_a_table_is_trained_edited_saved_and_loaded(client, algorithm):
    table = client.put("table", Normal((9, 4)), trainable=True)
    for _ in range(2):
        client.accumulate("embedding_bags", np.ones((2, 4), "float32"), inputs=[BAGS], tables=[table])
        hidden = {"input": np.ones((2, 4), "float32"), "linear_weight": table, "target": LABELS}
        client.accumulate("sampled_cross_entropy", 1.0, **hidden, negatives=BAGS)
        if algorithm != "sparseadam":
            client.accumulate("linear_cross_entropy", 1.0, **hidden)
        assert len(client.sync(table)) == 1
        client.step(table, algorithm, lr=0.1)
    client.write(table, [1, 7], np.ones((2, 4)))
    client.resize(table, 12)
    client.save("trained")
    client.delete(table)
    client.load("trained")
    assert client.get("table", rows=[11, 0]).shape == (2, 4)
    assert client.get_optimizer_state(client.attach("table"))[:2] == (algorithm, 2)


def test_a_small_parameter_does_not_keep_the_memory_of_a_deleted_one(server, client):
    client.delete(client.put("first", np.ones(40 * MIB // 4, "float32")))
    client.put("small", np.ones(10 * MIB // 4, "float32"))  # but larger than any block of scratch
    client.delete(client.put("second", np.ones(45 * MIB // 4, "float32")))
    eventually(lambda: server.metric("lossd_device_taken_bytes") == 10 * MIB)
