"""Shared memory as a caller without the SDK uses it."""

import contextlib
import mmap
import os
import resource
import socket

import numpy as np
import pytest
from support.gates import on_unix
from support.problems import LARGE, assert_works, problem
from support.servers import eventually
from support.wire import call_frame, open_channel, raw_stream

from lossd.protos import sharing

pytestmark = on_unix

LOGITS, TARGET = problem(*LARGE)


class Session:
    def __init__(self, server, stack):
        self._stack = stack
        self.socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.socket.connect(f"{server.address.removeprefix('unix:')}.shm")
        self.token, self.limit = sharing.GREETING.unpack(self.socket.recv(64))

    def create(self, size):
        """The region's id and its descriptors, of which a refusal has none."""
        self.socket.send(sharing.COMMAND.pack(sharing.CREATE, size))
        packet, descriptors, _, _ = socket.recv_fds(self.socket, 64, 1)
        for descriptor in descriptors:
            self._stack.callback(os.close, descriptor)
        return *sharing.CREATED.unpack(packet), descriptors

    def share(self, array):
        region, [descriptor] = self.create(array.nbytes)
        shared = np.ndarray(array.shape, array.dtype, mmap.mmap(descriptor, array.nbytes))
        shared[...] = array
        return region, shared


@pytest.fixture
def new_session(gated):
    with contextlib.ExitStack() as stack:
        yield lambda: Session(gated, stack)


@pytest.fixture
def stream(gated):
    with open_channel(gated.address) as channel, raw_stream(channel) as stream:
        yield stream


def shared_frame(token, logits_region):
    return call_frame(1, LOGITS, TARGET, session=token, data=[b"", TARGET.tobytes()], regions=[logits_region, 0])


def test_labels_that_change_after_they_were_checked_have_no_effect(gated, gated_client, new_session, stream):
    session = new_session()
    (first, logits), (second, target) = session.share(LOGITS), session.share(TARGET)
    gated.shut()
    stream.send(call_frame(1, LOGITS, TARGET, session=session.token, data=[b"", b""], regions=[first, second]))
    eventually(gated.batches)
    target[:] = 2**40
    gated.open()
    assert first in stream.reply().regions
    np.testing.assert_array_equal(logits, gated_client.cross_entropy(LOGITS, TARGET).grad)


def test_a_region_that_is_short_dropped_or_anothers_is_refused(new_session, stream):
    session = new_session()
    short, _ = session.create(LOGITS.nbytes - 1)
    dropped, _ = session.create(LOGITS.nbytes)
    session.socket.send(sharing.COMMAND.pack(sharing.DROP, dropped))
    session.create(1)  # answered after the drop
    anothers, _ = new_session().create(LOGITS.nbytes)
    for region in short, dropped, anothers:
        stream.send(shared_frame(session.token, region))
        assert f"which region {region} does not have" in stream.reply().error.message
    stream.send(shared_frame(b"no such session", anothers))
    assert stream.reply().error.reason == "UNAVAILABLE"


def test_a_region_cannot_be_resized(new_session):
    _, [descriptor] = new_session().create(8192)
    for size in 0, 16384:
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, size)


def test_regions_are_limited_in_size_and_number(new_session):
    session = new_session()
    assert [session.create(size) for size in (0, 2 * session.limit + 1, 2**64 - 1)] == [(0, [])] * 3
    assert sum(bool(session.create(1)[0]) for _ in range(70)) == 64


@pytest.mark.parametrize("packet", [b"short", b"X" + bytes(8), bytes(100)])
def test_a_packet_that_is_no_command_ends_only_its_own_session(gated, gated_client, new_session, packet):
    session, other = new_session(), new_session()
    session.create(1)
    session.socket.send(packet)
    assert session.socket.recv(64) == b""
    eventually(lambda: gated.metric("lossd_shared_regions") == 0)
    assert other.create(1)[0]
    assert_works(gated_client, LARGE)


def test_a_server_that_is_out_of_descriptors_refuses_a_region_and_keeps_the_session(gated, new_session):
    session = new_session()
    with scarce_descriptors(gated.process.pid):
        assert session.create(1) == (0, [])
    assert session.create(1)[0]


@contextlib.contextmanager
def scarce_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def start_filling(session, stream):
    """A call of five slices of 522 rows, whose region holds NaN so far."""
    logits, target = problem(2600, 996)
    region, shared = session.share(np.full_like(logits, np.nan))
    fields = {"session": session.token, "data": [b"", target.tobytes()], "regions": [region, 0], "is_filling": True}
    stream.send(call_frame(1, logits, target, **fields))
    return logits, target, shared


def test_a_call_works_on_the_part_of_its_region_that_is_filled(gated, gated_client, new_session, stream):
    logits, target, shared = start_filling(new_session(), stream)
    for start, end, rows_done in (0, 500, 0), (500, 1100, 1044), (1100, 2599, 2088), (2599, 2600, 2600):
        shared[start:end] = logits[start:end]
        stream.send(filled=[{"id": 1, "bytes": logits[:end].nbytes}])
        eventually(lambda rows_done=rows_done: sum(map(sum, gated.batches())) == rows_done)
    assert stream.reply().streamed_input == 0
    np.testing.assert_array_equal(shared, gated_client.cross_entropy(logits, target).grad)


@pytest.mark.parametrize(("end", "reason"), [("cancel", "CANCELLED"), ("finish", "INVALID_ARGUMENT")])
def test_a_call_whose_region_is_never_filled_ends_with_its_caller(gated, new_session, stream, end, reason):
    start_filling(new_session(), stream)
    stream.send(filled=[{"id": 1, "bytes": 5 * 2**20}])
    eventually(gated.batches)
    stream.send(cancels=[1]) if end == "cancel" else stream.finish()
    assert stream.reply().error.reason == reason


def test_only_a_region_can_be_filling(stream):
    stream.send(call_frame(1, LOGITS, TARGET, is_filling=True))
    assert "is_filling needs" in stream.reply().error.message
