import queue
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait

import numpy as np
import pytest
from support.gates import on_both_transports
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import run_python

from lossd.client import InvalidArgument, LossdError, Spec


def test_every_call_has_a_form_that_returns_a_future(client):
    logits, target = problem(*SMALL)
    futures = [
        client.futures.cross_entropy(logits, target),
        client.futures.forward("cross_entropy", input=logits, target=target),
        client.futures.backward("cross_entropy", 1.0, input=logits, target=target),
        client.futures.infer_shape("log_softmax", input=logits),
        client.futures.list_ops(),
    ]
    assert all(isinstance(future, Future) for future in futures)
    both, forward, backward, shapes, ops = [future.result() for future in futures]
    assert forward.output == both.loss
    np.testing.assert_array_equal(backward.input, both.grad)
    assert shapes.output == Spec(SMALL, "float32")
    assert ops.cross_entropy == client.list_ops()["cross_entropy"]


@pytest.mark.parametrize("shape", [SMALL, (20_000, 50)])
def test_the_arrays_may_be_used_again_as_soon_as_the_call_returns(client, shape):
    problems = [problem(*shape, seed) for seed in range(4)]
    logits, target = problem(*shape)
    futures = []
    for logits[...], target[...] in problems:
        futures.append(client.futures.cross_entropy(logits, target))
        target[...], logits[...] = -1, np.nan
    for future, each in zip(futures, problems, strict=True):
        assert_solves(future.result(), *each)


def test_thousands_of_calls_in_flight_each_get_their_own_answer(client):
    futures = {client.futures.forward("nll_loss", input=[-n, 0], target=0): n for n in range(5000)}
    assert all(future.result().output == futures[future] for future in as_completed(futures, 120))


@on_both_transports
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_cancelled_future_is_done_while_the_server_is_still_busy(gated, gated_client, shape):
    with gated.busy():
        future = gated.queue(gated_client.futures.cross_entropy, *problem(*shape))
        assert future.cancel()
        assert wait([future], 30).done == {future}
    assert_works(gated_client, shape)


@pytest.mark.parametrize("name", [None, "lossd-trainer"])
def test_threads_share_a_client(client, name):
    def work(seed):
        for step in range(12):
            assert_works(client, LARGE if step % 4 == seed % 4 else SMALL, seed=100 * seed + step)
        with pytest.raises(InvalidArgument, match=f"{1000 + seed}"):
            client.cross_entropy([[0, 0]], [1000 + seed])

    with ThreadPoolExecutor(8, name or "") as pool:
        list(pool.map(work, range(8)))


def in_callback(gated, client, action):
    outcomes = queue.SimpleQueue()

    def callback(_):
        try:
            outcomes.put(action())
        except LossdError as error:
            outcomes.put(error)

    with gated.busy():
        client.futures.cross_entropy(*problem(*SMALL)).add_done_callback(callback)
    return outcomes.get(timeout=30)


def test_a_callback_may_start_a_call_but_not_wait_for_one(gated, gated_client):
    chained = in_callback(gated, gated_client, lambda: gated_client.futures.forward("nll_loss", input=[-3], target=0))
    assert chained.result().output == 3
    waited = in_callback(gated, gated_client, lambda: gated_client.cross_entropy(*problem(*SMALL)))
    assert "Use client.futures" in str(waited)


@pytest.mark.parametrize(
    "action",
    [
        "client.futures.forward('log_softmax', input=[0])",
        "client.list_ops()",
        "client.cross_entropy([0], 0)",
        "client.close()",
    ],
)
def test_a_callback_of_a_call_without_tensors_cannot_hang_the_client(tcp_server, action):
    script = f"""
        import contextlib, os, queue, signal
        from lossd.client import LossdError, connect

        def callback(_):
            with contextlib.suppress(LossdError):
                {action}
            ended.put(None)

        client, ended, server = connect(sys.argv[1]), queue.SimpleQueue(), int(sys.argv[2])
        os.kill(server, signal.SIGSTOP)  # so that the callback is added before the answer comes
        try:
            client.futures.list_ops().add_done_callback(callback)
        finally:
            os.kill(server, signal.SIGCONT)
        ended.get(timeout=20)
    """
    run_python(script, tcp_server.address, tcp_server.process.pid)
