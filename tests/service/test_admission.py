import contextlib
import math
import re
from pathlib import Path

import grpc
import numpy as np
import pytest
from support.gates import MEMORY_LIMIT, on_both_transports
from support.problems import LARGE, assert_identical, assert_solves, assert_works, problem
from support.servers import Server, eventually
from support.wire import SERVING, header, health, open_channel, raw_stream, reason, tensor

from lossd.client import Overloaded, TooLarge, connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import encode_attributes
from lossd.protos.lossd_pb2_grpc import LossServiceStub

OVER_HALF_THE_LIMIT = np.zeros((8000, 1000), np.float32), np.zeros(8000, np.int64)


@contextlib.contextmanager
def growing_by_less_than(nbytes, server):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])

    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")  # forgets earlier peaks
    before = peak_bytes()
    yield
    assert peak_bytes() - before < nbytes


def overloads(server):
    return server.metric("lossd_refusals_total", reason="overloaded")


@pytest.mark.parametrize(
    ("logits", "target", "expected", "message"),
    [
        ((2**20, 2**20), (2**20,), "TOO_LARGE", "--memory-limit"),
        ((1,) * 17, (1,) * 16, "INVALID_ARGUMENT", "17 axes, but the limit is 16"),
    ],
)
def test_a_call_past_a_limit_is_refused_from_its_header(stream, logits, target, expected, message):
    stream.send(pb.CallFrame(id=1, header=header(logits, target), data=[b"", b""]))
    error = stream.reply().error
    assert error.reason == expected
    assert message in error.message


def test_the_sdk_raises_too_large_without_reading_the_tensor(client):
    four_terabytes = np.broadcast_to(np.float32(0), (2**10, 2**30))
    with pytest.raises(TooLarge, match=r"needs 4\S* TiB"):
        client.forward("log_softmax", input=four_terabytes)
    assert_works(client, LARGE)


def test_a_head_of_any_size_is_refused_without_work_in_proportion_to_it(gated, gated_client):
    head = np.broadcast_to(np.float32(0), (2**34, 1024))
    with growing_by_less_than(MEMORY_LIMIT, gated), pytest.raises(TooLarge):
        gated_client.linear_cross_entropy(np.zeros((2, 1024), np.float32), head, [0, 1])


def test_small_inputs_with_outputs_that_do_not_fit_are_refused(gated, gated_client):
    logits, target = np.zeros((4_000_000, 1), np.float16), np.zeros(4_000_000, np.int8)
    with pytest.raises(TooLarge):
        gated_client.cross_entropy(logits, target, reduction="none", outputs=["lse", "argmax", "entropy"])
    assert gated.batches() == []
    assert gated_client.cross_entropy(logits, target).loss == 0


@on_both_transports
def test_a_full_server_is_tried_until_the_deadline(gated, gated_client):
    gated.shut()
    holder = gated_client.futures.cross_entropy(*OVER_HALF_THE_LIMIT)
    eventually(gated.batches)
    with pytest.raises(Overloaded, match="after trying for 2 s, the server is full"):
        gated_client.cross_entropy(*OVER_HALF_THE_LIMIT, timeout=2)
    before = overloads(gated)
    patient = gated_client.futures.cross_entropy(*OVER_HALF_THE_LIMIT)
    eventually(lambda: overloads(gated) > before + 2)
    gated.open()
    assert_identical(patient.result(), holder.result())


def test_a_unary_caller_can_tell_a_full_server_from_a_call_that_never_fits(gated):
    def refusal(rows):
        logits, target = problem(rows, 1000)
        with pytest.raises(grpc.RpcError) as caught:
            LossServiceStub(channel).CrossEntropy(pb.CrossEntropyRequest(logits=tensor(logits), target=tensor(target)))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        return reason(caught.value)

    with open_channel(gated.address) as channel, raw_stream(channel) as stream:
        stream.send(pb.CallFrame(id=1, header=header((12_000, 1000), (12_000,)), data=[b"", b""]))
        eventually(lambda: gated.metric("lossd_in_flight_bytes"))
        assert [refusal(500), refusal(5000)] == ["OVERLOADED", "TOO_LARGE"]


def test_a_reply_in_plain_numbers_counts_for_what_it_takes_to_make(gated):
    def pad(one):
        request = pb.ForwardRequest(op="pad", inputs={"input": one}, attributes=encode_attributes({"before": (10**6,)}))
        return LossServiceStub(channel).Forward(request).outputs["output"]

    with open_channel(gated.address) as channel:
        assert pad(tensor(np.ones(1, np.float16))).shape == [2_000_001]
        with pytest.raises(grpc.RpcError) as caught:
            pad(pb.Tensor(dtype=pb.DTYPE_FLOAT16, shape=[1], values=[1]))
    assert reason(caught.value) == "TOO_LARGE"


def test_a_long_filter_with_channels_last_stays_within_the_limit(gated, gated_client):
    images, filters = np.ones((1, 3000, 1, 16), "float32"), np.ones((1500, 1, 16, 1), "float32")
    with growing_by_less_than(MEMORY_LIMIT, gated):
        assert (gated_client.forward("depthwise_conv2d_nhwc", input=images, weight=filters).output == 1500).all()


def test_a_large_call_takes_little_more_memory_than_its_tensors(server, client):
    logits, target = np.zeros((512, 32_000), np.float32), np.zeros(512, np.int64)
    with growing_by_less_than(1.25 * 2 * logits.nbytes, server):
        assert client.cross_entropy(logits, target).loss == pytest.approx(math.log(32_000))


@on_both_transports
def test_the_limit_holds_in_each_wave_of_overload_and_health_is_answered(gated, gated_client):
    logits, target = problem(1000, 1000)
    for _ in range(3):
        before = overloads(gated)
        with gated.busy():
            futures = [gated_client.futures.cross_entropy(logits, target) for _ in range(12)]
            eventually(lambda before=before: overloads(gated) > before + 12)
            assert MEMORY_LIMIT / 2 < gated.metric("lossd_in_flight_bytes") <= MEMORY_LIMIT
            assert health(gated.address) == SERVING
        assert_solves(futures[0].result(), logits, target)
        for future in futures:
            assert_identical(future.result(), futures[0].result())
        gated.wait_until_idle()


def assert_carries(client, rows, classes):
    """The logits repeat every 251 rows, so that a misplaced chunk shows and the check needs little memory."""
    logits, target = problem(251, classes)
    expected = client.cross_entropy(logits, target, reduction="none")
    repeats = math.ceil(rows / 251)
    out = client.cross_entropy(
        np.broadcast_to(logits, (repeats, 251, classes)), np.tile(target, (repeats, 1)), axis=-1, reduction="none"
    )
    assert_solves(client.cross_entropy(logits, target), logits, target)
    assert out.grad.nbytes >= 4 * rows * classes
    assert (out.loss == expected.loss).all()
    assert all(np.array_equal(grad, expected.grad) for grad in out.grad)


@pytest.mark.parametrize("mebibytes", [5, 64])
def test_large_tensors_travel_each_way_with_default_settings(client, mebibytes):
    assert_carries(client, 256 * mebibytes, 1024)


@pytest.mark.huge
@pytest.mark.timeout(600)
@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
@pytest.mark.parametrize("gibibytes", [2, 5])
def test_gigabytes_travel_each_way_with_default_settings(unix, gibibytes):
    with Server(unix=unix) as server, connect(server.address, timeout=600) as client:
        assert_carries(client, 2**14 * gibibytes + 1, 2**14)
