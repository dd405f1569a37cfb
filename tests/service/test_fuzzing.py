"""Damaged and random requests get an answer or a refusal, never a fault."""

import math
import random
from collections import Counter

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from support.problems import assert_works, problem
from support.wire import call_frame, raw_stream

from lossd.client import InvalidArgument, connect
from lossd.protos import framing
from lossd.protos import lossd_pb2 as pb
from lossd.protos.tensors import Slot, decode_spec, decode_tensor

ODD_SIZES = [-(2**63), -2, -1, 0, 0, 1, 2**31, 2**55, 2**63 - 1]
NUMBERS = [0, 1, 2, -1, -100, 0.5, 255, 1e300, math.inf, math.nan, 2**63]
ATTRIBUTES = [
    *[pb.Attribute(integer=value) for value in (0, 1, -1, 2, -(2**63), 2**63 - 1)],
    *[pb.Attribute(number=value) for value in (0.1, 1e-320, 1e300, math.nan)],
    *[pb.Attribute(text=value) for value in ("none", "sum", "")],
    pb.Attribute(flag=True),
    pb.Attribute(integers={"values": [1, 2]}),
    pb.Attribute(),
]
ITEM_BYTES = {code: np.dtype(name[len("DTYPE_") :].lower()).itemsize for name, code in pb.Dtype.items() if code}


def damaged(rng, message):
    message = bytearray(message)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(message) + 1)
        removed, added = rng.choice([(1, 1), (1, 1), (1, 1), (0, 2), (2, 0), (len(message), 0)])
        message[at : at + removed] = rng.randbytes(added)
    return bytes(message)


def random_tensor(rng, shape, dtypes):
    """Mostly of the given shape and one of the given types, so that many requests get past the checks."""
    shape = [rng.choice(ODD_SIZES) if rng.random() < 0.03 else size for size in shape]
    dtype = rng.randrange(15) if rng.random() < 0.05 else rng.choice(dtypes)
    count = min(max(math.prod(shape), 0), 100) + (rng.random() < 0.03)
    if rng.random() < 0.2:
        return pb.Tensor(dtype=dtype, shape=shape, values=rng.choices(NUMBERS, k=count))
    nbytes = count * ITEM_BYTES.get(dtype, 1)
    return pb.Tensor(dtype=dtype, shape=shape, data=rng.randbytes(nbytes) if rng.random() < 0.3 else bytes(nbytes))


def random_call(rng, op):
    shape = rng.choices([0, 1, 2, 3, 3, 3, 2**40], k=rng.randint(0, 4))
    shapes = [shape, shape[:1] + shape[2:], shape[1:2], []]
    floats, integers = [1, 2, 3, 4], list(range(5, 13))
    inputs = {
        each.name: random_tensor(
            rng,
            rng.choice(shapes[:2] if not each.optional else shapes) if index else shape,
            {"float": floats, "integer": integers}.get(each.elements, floats + integers),
        )
        for index, each in enumerate(op.inputs)
        if not each.optional or rng.random() < 0.2
    }
    attributes = {each.name: rng.choice(ATTRIBUTES) for each in op.attributes if rng.random() < 0.12}
    call = {"op": op.name, "inputs": inputs, "attributes": attributes}
    if rng.random() < 0.5:
        return pb.ForwardRequest(**call, outputs=[each.name for each in op.outputs if rng.random() < 0.3])
    return pb.BackwardRequest(**call, grad_output=random_tensor(rng, rng.choice([shape, []]), floats + integers))


def test_the_frame_decoder_agrees_with_protobuf_on_damaged_messages():
    rng, outbox, refused = random.Random(0), framing.Outbox(pb.StreamRequest), 0
    outbox.add({"id": 3, "header": b"header"}, [np.arange(5, dtype=np.uint8)])
    whole, _ = outbox.take()
    endings = [b"", pb.StreamRequest(chunk_id=4).SerializeToString(), b"\x09" + bytes(8), b"\x12\x00", b"\x12\x01x"]
    for _ in range(20_000):
        message = damaged(rng, whole + rng.choice(endings))
        try:
            expected = pb.StreamRequest.FromString(message)
        except DecodeError:
            refused += 1
            with pytest.raises(InvalidArgument):
                framing.parse(pb.StreamRequest, message)
        else:
            envelope, chunk_id, chunk = framing.parse(pb.StreamRequest, message)
            assert (chunk_id, bytes(chunk)) == (expected.chunk_id, expected.chunk), message
            assert (envelope.frames, envelope.cancels) == (expected.frames, expected.cancels), message
    assert 1000 < refused < 19_000


def test_the_tensor_decoder_gives_what_was_declared_or_refuses():
    rng, decoded = random.Random(0), 0
    for _ in range(10_000):
        message = random_tensor(rng, rng.choices([0, 1, 2, 3, *ODD_SIZES[2:]], k=rng.randint(0, 3)), range(15))
        try:
            slot = Slot.of("x", decode_spec(pb.TensorSpec(dtype=message.dtype, shape=message.shape)))
            array = decode_tensor(message, slot)
        except InvalidArgument:
            continue
        decoded += 1
        assert (list(array.shape), f"DTYPE_{array.dtype.name.upper()}") == (message.shape, pb.Dtype.Name(message.dtype))
        assert message.values or array.tobytes() == message.data
    assert decoded > 1000


def test_random_calls_of_every_op_are_answered_or_refused(tcp_server, stub):
    rng, codes = random.Random(0), Counter()
    ops = stub.ListOps(pb.ListOpsRequest()).ops
    for _ in range(3000):
        request = random_call(rng, rng.choice(ops))
        try:
            (stub.Forward if isinstance(request, pb.ForwardRequest) else stub.Backward)(request, timeout=60)
            codes["OK"] += 1
        except grpc.RpcError as error:
            codes[error.code().name] += 1
        assert codes.keys() <= {"OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}, (request, tcp_server.log()[-2000:])
    assert codes["OK"] > 100
    tcp_server.wait_until_idle()


def test_damaged_stream_messages_are_answered_or_refused(tcp_server, channel):
    rng, reasons = random.Random(0), Counter()
    logits, target = problem(2, 2)
    frames = [call_frame(1, logits, target), call_frame(2, logits, target, data=[b"", target.tobytes()])]
    whole = pb.StreamRequest(frames=frames, chunk_id=2, chunk=logits.tobytes()).SerializeToString()
    for _ in range(600):
        with raw_stream(channel) as stream:
            stream.write(damaged(rng, whole))
            try:
                reasons.update(reply.error.reason or "OK" for reply in stream.rest())
            except grpc.RpcError as error:
                reasons[error.code().name] += 1
    assert {"OK", "INVALID_ARGUMENT"} <= reasons.keys() <= {"OK", "INVALID_ARGUMENT", "TOO_LARGE", "DEADLINE_EXCEEDED"}
    tcp_server.wait_until_idle()
    with connect(tcp_server.address) as client:
        assert_works(client)
