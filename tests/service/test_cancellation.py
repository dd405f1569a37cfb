import time
from concurrent.futures import wait

import grpc
import pytest
from support.gates import on_both_transports
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import eventually
from support.wire import call_frame, open_channel, raw_stream, tensor

from lossd.client import DeadlineExceeded, connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos.lossd_pb2_grpc import LossServiceStub


def cancellations(server):
    return server.metric("lossd_requests_total", code="CANCELLED")


def test_a_cancelled_call_never_runs(gated, gated_client):
    before = cancellations(gated)
    with gated.busy():
        cancelled = gated.queue(gated_client.futures.cross_entropy, *problem(5, 10))
        kept = gated.queue(gated_client.futures.cross_entropy, *problem(6, 10))
        assert cancelled.cancel()
        eventually(lambda: cancellations(gated) == before + 1)
    assert_solves(kept.result(), *problem(6, 10))
    assert gated.batches() == [[6]]


def test_the_server_drops_an_expired_call_that_its_caller_never_cancels(gated):
    with open_channel(gated.address) as channel, raw_stream(channel) as stream:
        with gated.busy():
            stream.send(call_frame(1, *problem(5, 10), timeout=0.001), pb.CallFrame(id=2))
            assert stream.reply().id == 2  # so the first has arrived
            time.sleep(0.002)
        assert stream.reply().error.reason == "DEADLINE_EXCEEDED"
    assert gated.batches() == []


def test_a_cancelled_or_expired_unary_call_never_runs(gated):
    logits, target = problem(5, 10)
    request = pb.CrossEntropyRequest(logits=tensor(logits), target=tensor(target))
    with open_channel(gated.address) as channel, gated.busy():
        call, held = LossServiceStub(channel).CrossEntropy, gated.metric("lossd_in_flight_bytes")
        assert gated.queue(call.future, request).cancel()
        with pytest.raises(grpc.RpcError) as caught:
            call(request, timeout=0.1)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        eventually(lambda: gated.metric("lossd_in_flight_bytes") == held)
    gated.wait_until_idle()
    assert gated.batches() == []


@on_both_transports
def test_cancelling_a_large_call_spares_its_other_slices(gated, gated_client):
    gated.shut()
    future = gated_client.futures.cross_entropy(*problem(3000, 1000))
    eventually(gated.batches)
    future.cancel()
    # The cancellation has no answer while a slice runs, but a later call on its connection does.
    logits, target = problem(*LARGE)
    assert gated_client.futures.cross_entropy(logits, target[1:]).exception()
    gated.open()
    gated.wait_until_idle()
    assert len(gated.batches()) == 1


def test_the_calls_of_a_caller_that_has_gone_never_run(gated):
    before = cancellations(gated)
    with gated.busy():
        with connect(gated.address) as client:
            gated.queue(client.futures.cross_entropy, *problem(5, 10))
        eventually(lambda: cancellations(gated) == before + 1)
    gated.wait_until_idle()
    assert gated.batches() == []


@on_both_transports
def test_a_burst_of_cancellations_and_short_deadlines_leaves_nothing_behind(gated, gated_client):
    problems = [problem(*SMALL)] * 7 + [problem(*LARGE)]
    with gated.busy():
        held = gated.metric("lossd_in_flight_bytes")
        expiring = [gated_client.futures.cross_entropy(*each, timeout=0.001) for each in problems * 10]
        cancelled = [gated_client.futures.cross_entropy(*each) for each in problems * 10]
        assert all(future.cancel() for future in cancelled)
        assert not wait(expiring + cancelled, 60).not_done
        for logits, target in problems[-2:]:  # answered after all that went before on each connection
            assert gated_client.futures.cross_entropy(logits, target[1:]).exception()
        eventually(lambda: gated.metric("lossd_in_flight_bytes") == held)
    assert {type(future.exception()) for future in expiring} == {DeadlineExceeded}
    gated.wait_until_idle()
    assert gated.batches() == []
    assert_works(gated_client)
    assert_works(gated_client, LARGE)
