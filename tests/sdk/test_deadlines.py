import math

import pytest
from support.gates import on_both_transports
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem

from lossd.client import DeadlineExceeded, connect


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


def test_a_timeout_may_be_infinite(client):
    assert_solves(client.cross_entropy(*problem(*LARGE), timeout=math.inf), *problem(*LARGE))
    assert client.list_ops(timeout=math.inf)
