"""One call's attempts, against a fake stream and fake shared memory. The test plays the server and the timers."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from lossd.client import Cancelled, DeadlineExceeded, InvalidArgument, Overloaded, Spec, TooLarge, Unavailable
from lossd.client._transports.grpc.exchange import Exchange
from lossd.protos import lossd_pb2 as pb
from lossd.protos import status
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import encode_specs

SMALL, LARGE = np.arange(3, dtype=np.uint8), np.ones(LARGE_BYTES, np.uint8)
TOKENS = itertools.count()


class SharedMemory:
    memory_limit = 2**30

    def __init__(self):
        self.token, self.regions, self.result_sizes = str(next(TOKENS)).encode(), {}, {}
        self.streamed_inputs = {}

    def take(self, nbytes, *, for_result):
        region = Mock(id=len(self.regions) + 1, reusable=True, memory=np.zeros(nbytes, np.uint8))
        self.regions[region.id] = region
        return region.memory, region

    def holding(self, array):
        return None

    def remember_result_sizes(self, header, sizes):
        self.result_sizes[header] = sizes

    def remember_streamed_input(self, header, place):
        self.streamed_inputs[header] = place


@pytest.fixture
def timers(monkeypatch):
    due = []
    monkeypatch.setattr("lossd.client._transports.grpc.exchange.later", lambda seconds, callback: due.append(callback))
    return due


class Call:
    def __init__(self, array, shared=None, *, copy=False):
        self.outcomes, self.stream = [], Mock(**{"send.return_value": None})
        self.connection = Mock(address="there", ids=itertools.count(1))
        self.connection.name = "me"
        self.connection.route = SimpleNamespace(patience=lambda: 60, resolved_since=lambda: -np.inf)
        self.connection.stream.return_value, self.connection.session.return_value = self.stream, shared
        self.connection.pool.take.side_effect = lambda nbytes: (np.zeros(nbytes, np.uint8), None)
        self.exchange = Exchange(self.connection, b"header", 60, self.outcomes.append)
        self.exchange.start([array], copy=copy)

    def sent(self):
        """The last frame, and the tensors that follow it in chunks."""
        return self.stream.send.call_args.args[1:]

    def answer(self, **fields):
        assert self.exchange.on_frame(pb.ReplyFrame(**fields)) == []
        self.exchange.on_reply()


def header_of(array):
    return pb.ReplyHeader(results=encode_specs({"out": Spec(array.shape, array.dtype)})).SerializeToString()


def test_small_tensors_travel_in_the_frames_and_the_outcome_comes_once():
    call = Call(SMALL)
    assert (call.sent()[0]["data"], call.sent()[1]) == ([SMALL.tobytes()], [])
    call.answer(header=header_of(SMALL), data=[SMALL.tobytes()])
    call.exchange.expire()
    assert [each.out.tolist() for each in call.outcomes] == [[0, 1, 2]]
    call.stream.cancel.assert_not_called()
    call.connection.forget.assert_called_once()


@pytest.mark.parametrize("copy", [False, True])
def test_large_tensors_travel_in_chunks_without_shared_memory(copy):
    call = Call(LARGE, copy=copy)
    assert np.shares_memory(call.sent()[1][0], LARGE) != copy
    [awaited] = call.exchange.on_frame(pb.ReplyFrame(header=header_of(LARGE), data=[b""]))
    assert not call.outcomes
    call.exchange.on_reply()
    assert call.outcomes[0].out is awaited


def test_a_result_that_does_not_fit_withdraws_the_call():
    call = Call(SMALL)
    call.connection.pool.take.side_effect = MemoryError
    call.answer(header=header_of(LARGE), data=[b""])
    assert [type(each) for each in call.outcomes] == [TooLarge]
    call.stream.cancel.assert_called_once_with(1)


def test_result_regions_are_sent_when_asked_for_and_unasked_in_that_session_from_then_on():
    call = Call(SMALL, shared := SharedMemory())
    call.answer(room=[LARGE_BYTES])
    assert (call.sent()[0]["id"], call.sent()[0]["result_regions"]) == (2, [1])
    call.answer(header=header_of(LARGE), data=[b""], regions=[1])
    assert np.shares_memory(call.outcomes[0].out, shared.regions[1].memory)
    assert shared.regions[1].reusable
    assert Call(SMALL, shared).sent()[0]["result_regions"] == [2]
    assert "result_regions" not in Call(SMALL, SharedMemory()).sent()[0]


def test_a_full_server_is_sent_the_same_regions_again_and_a_refusal_is_final(timers):
    call = Call(LARGE, shared := SharedMemory(), copy=True)
    call.answer(error=status.to_frame(Overloaded("full")))
    timers.pop()()
    assert (call.sent()[0]["id"], call.sent()[0]["regions"], shared.regions[1].reusable) == (2, [1], True)
    call.answer(error=status.to_frame(InvalidArgument("no")))
    assert ([type(each) for each in call.outcomes], timers) == ([InvalidArgument], [])


def test_a_lost_stream_spoils_the_regions_and_the_callers_arrays_go_in_chunks(timers):
    call = Call(LARGE, shared := SharedMemory())
    call.exchange.on_lost(Unavailable("gone"))
    timers.pop()()
    assert not shared.regions[1].reusable
    assert not {"regions", "session"} & call.sent()[0].keys()
    assert call.sent()[1][0] is LARGE


def test_a_lost_stream_is_final_if_regions_held_the_only_copy(timers):
    call = Call(LARGE, SharedMemory(), copy=True)
    call.exchange.on_lost(Unavailable("gone"))
    assert ([type(each) for each in call.outcomes], timers) == ([Unavailable], [])


def test_expiry_names_the_attempt_in_flight():
    call = Call(SMALL)
    call.exchange.expire()
    assert [(type(each), each.request_id) for each in call.outcomes] == [(DeadlineExceeded, "me-1")]


def test_expiry_between_attempts_gives_the_cause_and_sends_no_more(timers):
    call = Call(SMALL)
    call.answer(error=status.to_frame(Overloaded("full")))
    call.exchange.expire()
    timers.pop()()
    assert ([type(each) for each in call.outcomes], call.stream.send.call_count) == ([Overloaded], 1)


def test_a_cancelled_call_spoils_its_regions_and_ignores_a_late_reply():
    call = Call(LARGE, shared := SharedMemory())
    call.exchange.fail(Cancelled("stop"))
    call.answer(header=header_of(LARGE), data=[b""], regions=[1])
    call.stream.cancel.assert_called_once_with(1)
    assert ([type(each) for each in call.outcomes], shared.regions[1].reusable) == ([Cancelled], False)
    shared.regions[1].hold_result.assert_not_called()


def test_a_call_leaves_before_its_streamed_input_is_copied_and_says_so_again_when_it_is_sent_again():
    shared, array = SharedMemory(), np.arange(3 * 2**20, dtype=np.int64)
    first = Call(array, shared)
    assert "is_filling" not in first.sent()[0]
    first.answer(header=header_of(SMALL), data=[SMALL.tobytes()], streamed_input=0)
    call = Call(array, shared)
    assert call.sent()[0]["is_filling"]
    call.answer(room=[LARGE_BYTES])
    sent = [(name, *arguments) if name == "fill" else name for name, arguments, _ in call.stream.method_calls]
    assert sent == ["send", *[("fill", 1, part * 2**23) for part in (1, 2, 3)], "send", ("fill", 2, array.nbytes)]
    assert (shared.regions[2].memory.view(np.int64) == array).all()
