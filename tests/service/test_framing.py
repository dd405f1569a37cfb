import numpy as np
import pytest

from lossd.protos import framing
from lossd.protos import lossd_pb2 as pb


def messages(outbox):
    while outbox:
        yield outbox.take()


@pytest.mark.parametrize("kind", [pb.StreamRequest, pb.StreamResponse])
@pytest.mark.parametrize("length", [1, 127, 128, 2**14 - 1, 2**14, framing.CHUNK_BYTES])
@pytest.mark.parametrize("call_id", [0, 1, 2**64 - 1])
def test_a_chunk_written_by_hand_is_what_the_generated_classes_read_and_write(rng, kind, length, call_id):
    chunk = rng.bytes(length)
    outbox = framing.Outbox(kind)
    outbox.add({"id": call_id, "header": b"h"}, [np.frombuffer(chunk, np.uint8)])
    [(by_hand, ended)] = messages(outbox)
    generated = kind(chunk_id=call_id, chunk=chunk, frames=[{"id": call_id, "header": b"h"}])
    assert (kind.FromString(by_hand), ended) == (generated, [call_id])
    for message in by_hand, generated.SerializeToString():
        envelope, chunk_id, parsed = framing.parse(kind, message)
        assert (envelope.frames, chunk_id, bytes(parsed)) == (generated.frames, call_id, chunk)


def test_a_short_transfer_overtakes_a_long_one_without_starving_it():
    outbox = framing.Outbox(pb.StreamRequest)
    for call_id, chunks in (1, 4), (2, 1), (3, 1):
        outbox.add({"id": call_id}, [np.zeros(chunks * framing.CHUNK_BYTES, np.uint8)])
    assert [pb.StreamRequest.FromString(message).chunk_id for message, _ in messages(outbox)] == [1, 2, 1, 3, 1, 1]


def test_a_backlog_of_frames_leaves_in_messages_that_any_receiver_takes():
    outbox = framing.Outbox(pb.StreamResponse)
    for call_id in range(100):
        outbox.add({"id": call_id, "data": [bytes(100_000)]}, [])
    sent = list(messages(outbox))
    assert [call_id for _, ended in sent for call_id in ended] == list(range(100))
    assert max(len(message) for message, _ in sent) < 4 * 2**20


def test_a_backlog_of_errors_leaves_in_messages_that_any_receiver_takes():
    outbox = framing.Outbox(pb.StreamResponse)
    for call_id in range(4000):
        outbox.add({"id": call_id, "error": pb.Error(message="x" * 2000)}, [])
    assert max(len(message) for message, _ in messages(outbox)) < 4 * 2**20


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, :3], lambda a: a[:, :-1], lambda a: a.T, lambda a: a[::-1], lambda a: a.astype(">f4")],
    ids=["short rows", "long rows", "transposed", "reversed", "big-endian"],
)
def test_an_array_in_any_layout_leaves_in_few_chunks_and_arrives_whole(rng, view):
    array = view(rng.standard_normal((20_000, 50), np.float32))
    outbox, arrived = framing.Outbox(pb.StreamRequest), np.empty(array.shape, np.float32)
    outbox.add({"id": 1}, [array])
    assembly = framing.Assembly([arrived])
    *early, last = [assembly.feed(framing.parse(pb.StreamRequest, message)[2]) for message, _ in messages(outbox)]
    assert (any(early), last) == (False, True)
    assert len(early) <= 2 * array.nbytes // framing.CHUNK_BYTES
    np.testing.assert_array_equal(arrived, array)
