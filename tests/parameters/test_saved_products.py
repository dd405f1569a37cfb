"""A trained head's Backward reads the products that its Forward has left, and does without them where it must."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.oracle import assert_close, normal
from support.servers import Server

import lossd.client.torch as remote
from lossd.client import connect
from lossd.protos.tensors import Spec
from lossd.server.engine.saving import Saver
from lossd.server.memory.host import HostMemory
from lossd.server.ops.core.saved import Saving

OP, ROWS, WIDTH, CLASSES = "linear_cross_entropy", 300, 48, 1500
PRODUCT = ROWS * WIDTH * CLASSES

COUNTING = """
def counting(backend):
    matmul = backend.matmul

    def counted(a, b, out, **options):
        with open({path!r}, "a") as file:
            print(a.size * b.shape[1], file=file)
        matmul(a, b, out, **options)

    backend.matmul = counted
    return backend
"""


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """A server with little memory, and a function that tells how many products it has computed since the last time."""
    log = tmp_path_factory.mktemp("products") / "log"

    def products(size=PRODUCT):
        count = sum(map(int, log.read_text().split())) / size
        log.write_text("")
        return count

    options = {"prelude": COUNTING.format(path=str(log)), "backend": "counting"}
    with Server("--memory-limit", "64MiB", "--threads", 2, **options) as server:
        yield server, products


@pytest.fixture
def products(counted):
    return counted[1]


@pytest.fixture
def small(counted, run):
    with connect(counted[0].address, run=run) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)


def draw_call(client, rng, classes=CLASSES, rows=ROWS):
    head = client.put("head", normal(rng, (classes, WIDTH), scale=0.2), trainable=True)
    return {"input": normal(rng, (rows, WIDTH), scale=1), "linear_weight": head, "target": rng.integers(99, size=rows)}


def forward(client, call, outputs=()):
    return client.value_and_gradient(OP, outputs=["normalizer", *outputs], **call).normalizer


def gradient(client, call, normalizer):
    return client.backward(OP, 1.0, gradients="linear_weight", normalizer=normalizer, **call).linear_weight


def test_a_step_takes_three_products_and_a_second_backward_recomputes(small, products, rng):
    call = draw_call(small, rng)
    small.accumulate(OP, 1.0, normalizer=forward(small, call), **call)
    assert products() == 3
    normalizer = forward(small, call)
    first, second = gradient(small, call, normalizer), gradient(small, call, normalizer)
    assert products() == 3 + 2
    assert_close(first, second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_of_the_adapter_takes_three(small, products, dtype):
    head = remote.Parameter("head", torch.randn(CLASSES, WIDTH), client=small)
    hidden = torch.randn(ROWS, WIDTH, dtype=dtype, requires_grad=True)
    remote.linear_cross_entropy(hidden, head, torch.arange(ROWS)).backward()
    assert products() == 3


def test_one_call_for_both_gradients_of_a_head_that_is_sent_along_takes_three(small, products, rng):
    call = draw_call(small, rng)
    small.backward(OP, 1.0, **call | {"linear_weight": small.get("head")})
    assert products() == 3


def test_products_that_do_not_fit_are_computed_again(small, products, rng):
    call = draw_call(small, rng, classes=20 * CLASSES)
    gradient(small, call, forward(small, call))
    assert products(20 * PRODUCT) == 4


def test_they_make_way_for_a_parameter(small, products, rng):
    call = draw_call(small, rng, classes=10 * CLASSES)
    gradient(small, call, normalizer := forward(small, call))
    assert products(10 * PRODUCT) == 3
    forward(small, call)
    small.delete(small.put("large", np.zeros(12 * 2**20, np.float32)))
    gradient(small, call, normalizer)
    assert products(10 * PRODUCT) == 4


def test_calls_that_run_at_once_leave_half_of_the_memory_to_others():
    memory = HostMemory(1000, later=None)
    store = SimpleNamespace(budget=memory.budget, storage=SimpleNamespace(backend=SimpleNamespace(xp=np)))
    saving = Saving(Spec([50], "float32"), (), "", (), may_be_left=False, is_read_twice=True, is_read_later=False)
    for _ in range(2):
        savers = [Saver(store, OP, saving, {}, {}) for _ in range(4)]
        for saver in savers:
            saver.provide(memory)
        assert memory.budget.in_flight == 400
        for saver in savers:
            saver.release(None, succeeded=True)


@pytest.mark.parametrize(
    "change", ["nothing", "all outputs", "input", "target", "ignore_index", "cosine", "logit_scale", "write", "step"]
)
def test_a_backward_gets_the_products_of_its_own_inputs(client, rng, change):
    call = draw_call(client, rng, classes=130, rows=70) | {"ignore_index": 5}
    call["target"][:20], head = [5, 6] * 10, call["linear_weight"]
    forward(client, call, ["lse"] * (change == "all outputs"))
    changes = {"input": -call["input"], "target": call["target"][::-1], "ignore_index": 6, "cosine": True}
    call |= {name: value for name, value in (changes | {"logit_scale": 2.0}).items() if name == change}
    if change == "write":
        client.write(head, [3], np.ones((1, WIDTH)))
    if change == "step":
        client.accumulate("embedding", np.ones((1, WIDTH)), input=[3], weight=head)
        client.step(head, "sgd", lr=1)
    sent = call | {"linear_weight": client.get(head)}
    normalizer = forward(client, sent)
    assert_close(gradient(client, call, normalizer), gradient(client, sent, normalizer))
