import math
import threading

import pytest
from support.dns import slow_name
from support.gates import on_both_transports
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import run_python

from lossd.client import DeadlineExceeded, connect
from lossd.client._transports.grpc.credentials import Credentials
from lossd.client._transports.grpc.route import Route


@on_both_transports
@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_call_to_a_busy_server_ends_at_its_deadline(gated, gated_client, shape):
    with gated.busy(), pytest.raises(DeadlineExceeded) as caught:
        gated_client.cross_entropy(*problem(*shape), timeout=0.05)
    assert isinstance(caught.value, TimeoutError)
    assert_works(gated_client, shape)


def test_each_call_keeps_its_own_deadline_and_the_clients_is_the_default(gated):
    logits, target = problem(*SMALL)
    with connect(gated.address, timeout=0.2) as client:
        with gated.busy():
            patient, default, hasty = [client.futures.cross_entropy(logits, target, timeout=t) for t in (60, None, 0.1)]
            assert "within 0.1 s" in str(hasty.exception(30))
            assert "within 0.2 s" in str(default.exception(30))
        assert_solves(patient.result(), logits, target)


@pytest.mark.parametrize("timeout", [0, -1, -math.inf])
def test_a_deadline_that_has_passed_fails_every_kind_of_call(client, timeout):
    with pytest.raises(DeadlineExceeded):
        client.cross_entropy(*problem(*LARGE), timeout=timeout)
    with pytest.raises(DeadlineExceeded):
        client.list_ops(timeout=timeout)
    assert isinstance(client.futures.forward("log_softmax", input=[0], timeout=timeout).exception(), DeadlineExceeded)
    assert_works(client, LARGE)


def test_callbacks_that_block_keep_no_other_call_past_its_deadline(gated, gated_client):
    release = threading.Event()
    with gated.busy():
        try:
            for _ in range(50):
                future = gated_client.futures.cross_entropy(*problem(*SMALL), timeout=0.3)
                future.add_done_callback(lambda _: threading.current_thread().daemon and release.wait(30))
            last = gated_client.futures.cross_entropy(*problem(*SMALL), timeout=0.4)
            assert isinstance(last.exception(10), DeadlineExceeded)
        finally:
            release.set()


def test_a_fork_on_another_thread_keeps_no_call_past_its_deadline(tcp_server):
    script = """
        import os, threading, warnings

        warnings.simplefilter("ignore", DeprecationWarning)
        forking, release = threading.Event(), threading.Event()
        os.register_at_fork(before=lambda: (forking.set(), release.wait(10)))  # runs after the SDK's hook

        from support.problems import SMALL, assert_solves, assert_works, problem
        from lossd.client import DeadlineExceeded, connect

        client = connect(sys.argv[1])
        assert_works(client)
        threading.Thread(target=lambda: os.fork() or os._exit(0)).start()
        forking.wait()
        patient = client.futures.cross_entropy(*problem(*SMALL))
        hasty = [client.futures.list_ops(timeout=0.1), client.futures.cross_entropy(*problem(*SMALL), timeout=0.1)]
        assert [type(future.exception(5)) for future in hasty] == [DeadlineExceeded] * 2
        release.set()
        assert_solves(patient.result(), *problem(*SMALL))
    """
    run_python(script, tcp_server.address)


def test_the_look_up_that_checks_for_one_server_counts_against_the_timeout():
    route = Route(["slow.test:1"], Credentials(), None)
    with slow_name("slow.test", ["127.0.0.1"]) as answering:
        with pytest.raises(DeadlineExceeded, match=r"slow\.test:1 was not resolved within 0\.05 s"):
            route.check_one_server(0.05)
        threading.Timer(0.2, answering.set).start()
        assert 0 < route.check_one_server(60) < 60
        assert route.check_one_server(60) == 60


def test_a_timeout_may_be_infinite(client):
    assert_solves(client.cross_entropy(*problem(*LARGE), timeout=math.inf), *problem(*LARGE))
    assert client.list_ops(timeout=math.inf)
