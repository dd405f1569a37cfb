import grpc
import numpy as np
import pytest
from support.problems import LARGE, SMALL, assert_solves, problem
from support.wire import array_of, call_frame, raw_stream

from lossd.client import Results
from lossd.protos import lossd_pb2 as pb

LOGITS, TARGET = problem(*SMALL)


def results(frame, chunks=b""):
    specs = pb.ReplyHeader.FromString(frame.header).results
    return Results({spec.name: array_of(spec, data or chunks) for spec, data in zip(specs, frame.data, strict=True)})


def chunked_frame(call_id, **fields):
    return call_frame(call_id, LOGITS, TARGET, data=[b"", TARGET.tobytes()], **fields)


def assert_serves(stream):
    stream.send(call_frame(99, LOGITS, TARGET))
    assert_solves(results(stream.reply()), LOGITS, TARGET)


def test_the_generated_stub_makes_many_calls_on_a_stream(stub):
    problems = {call_id: problem(*SMALL, call_id) for call_id in (0, 7, 2**64 - 1)}
    requests = [pb.StreamRequest(frames=[call_frame(call_id, *each)]) for call_id, each in problems.items()]
    for message in stub.Stream(iter([pb.StreamRequest(), *requests])):
        for frame in message.frames:
            assert_solves(results(frame), *problems.pop(frame.id))
    assert not problems


@pytest.mark.parametrize("call_id", [0, 5])
def test_the_generated_stub_sends_and_receives_chunks(stub, call_id):
    logits, target = problem(*LARGE)
    data, step = logits.tobytes(), 100_003  # which cuts through elements
    requests = [pb.StreamRequest(chunk_id=call_id, chunk=data[at : at + step]) for at in range(0, len(data), step)]
    requests[0].frames.append(call_frame(call_id, logits, target, data=[b"", target.tobytes()]))
    replies = list(stub.Stream(iter(requests)))
    [frame] = [frame for reply in replies for frame in reply.frames]
    assert {reply.chunk_id for reply in replies} == {call_id}
    assert_solves(results(frame, b"".join(reply.chunk for reply in replies)), logits, target)


def test_a_call_is_answered_while_an_earlier_one_waits_for_its_chunks(stream):
    stream.send(chunked_frame(1))
    assert_serves(stream)
    stream.send(chunk_id=1, chunk=LOGITS.tobytes())
    assert_solves(results(stream.reply()), LOGITS, TARGET)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"header": b"\xff"}, "not a valid CallHeader"),
        ({"header": pb.CallHeader(op="nll_loss").SerializeToString()}, "names no method"),
        ({"header": bytes(300_000)}, "the limit is"),
        ({"data": []}, "0 entries in data"),
        ({"data": [b"abc", TARGET.tobytes()]}, "input has 3 bytes"),
        ({"data": [b"", TARGET.tobytes()], "regions": [1]}, "1 in regions"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": np.nan}, "timeout is nan"),
    ],
)
def test_a_bad_call_fails_alone(stream, fields, message):
    stream.send(call_frame(1, LOGITS, TARGET, **fields))
    error = stream.reply().error
    assert (error.code, error.reason) == (grpc.StatusCode.INVALID_ARGUMENT.value[0], "INVALID_ARGUMENT")
    assert message in error.message
    assert_serves(stream)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (b"\xff\xff\xff", "not a valid StreamRequest"),
        (pb.StreamRequest(frames=[chunked_frame(1)]).SerializeToString(), "already in flight"),
        (pb.StreamRequest(chunk_id=1, chunk=bytes(LOGITS.nbytes + 1)).SerializeToString(), "lacks only"),
    ],
    ids=["no protobuf", "an id in use", "a chunk too long"],
)
def test_a_malformed_message_ends_only_its_own_stream(tcp_server, channel, stream, message, complaint):
    stream.send(chunked_frame(1))
    with raw_stream(channel) as broken:
        broken.send(chunked_frame(1))
        broken.write(message)
        with pytest.raises(grpc.RpcError) as caught:
            broken.reply()
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert complaint in caught.value.details()
    stream.send(chunk_id=1, chunk=LOGITS.tobytes())
    assert_solves(results(stream.reply()), LOGITS, TARGET)
    tcp_server.wait_until_idle()


def test_chunks_and_cancellations_of_calls_that_are_not_in_flight_are_dropped(stream):
    stream.send(chunk_id=1, chunk=b"late", cancels=[1, 2])
    assert_serves(stream)


def test_an_upload_that_is_cancelled_expires_or_is_cut_off_is_answered_and_freed(tcp_server, stream):
    stream.send(chunked_frame(1), cancels=[1])
    assert stream.reply().error.reason == "CANCELLED"
    stream.send(chunked_frame(2, timeout=0.01))
    assert stream.reply().error.reason == "DEADLINE_EXCEEDED"
    stream.send(chunked_frame(3, timeout=np.inf), chunk_id=3, chunk=b"some")
    [reply] = stream.rest()
    assert "ended before the call's last chunk" in reply.error.message
    tcp_server.wait_until_idle()


def test_a_reply_that_its_caller_abandons_is_freed(tcp_server, channel):
    logits, target = np.zeros((8000, 1000), np.float32), np.zeros(8000, np.int64)
    with raw_stream(channel) as stream:
        stream.send(call_frame(1, logits, target))
        assert stream.reply().header
    tcp_server.wait_until_idle()
