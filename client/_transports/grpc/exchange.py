"""One call with tensors: send it, send it again if the server asks or goes, and collect the results."""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lossd.client._concurrency.timers import later
from lossd.client._headers import result_slots
from lossd.client._results import Results
from lossd.client._transports.base import expand
from lossd.client._transports.retries import Retries
from lossd.protos import lossd_pb2 as pb
from lossd.protos import status
from lossd.protos.errors import DeadlineExceeded, LossdError, Overloaded, TooLarge
from lossd.protos.tensors import Array, Slot

from .connection import Connection
from .payload import Payload
from .stream import Stream

Outcome = Results[Any] | LossdError

RESPONSE = "response"  # the one result of a call with a sequel


def _expanded(results: Results[Any], compact: Iterable[Slot]) -> Outcome:
    try:
        whole = {slot.name: expand(slot, **vars(results[slot.name])) for slot in compact}
        return Results({**results, **whole})
    except TooLarge as error:
        return error


class _Unsent:
    """Before the first attempt, and between attempts."""


class _Sent(NamedTuple):
    """The server may be working on the call, and writing to its regions."""

    stream: Stream
    call_id: int


class _Done:
    """The outcome has been chosen."""


_UNSENT, _DONE = _Unsent(), _Done()


class Exchange:
    """Unsent and sent by turns, and then done. `deliver` gets the outcome once, on any thread."""

    def __init__(
        self, connection: Connection, header: bytes, timeout: float, deliver: Callable[[Outcome], None]
    ) -> None:
        self._connection, self._timeout, self._deliver = connection, timeout, deliver
        self.deadline = time.monotonic() + timeout
        self._lock = threading.Lock()  # of the state, the payload and the reply
        self._state: _Unsent | _Sent | _Done = _UNSENT
        self._payload = Payload(connection, header, timeout)
        self._reply: Outcome | list[int] | None = None  # until it is whole. A list asks for result regions
        self._filled = 0  # bytes of the streamed input
        self._compact: tuple[Slot, ...] = ()
        self._retries: Retries | None = None  # from the first failure on

    def start(self, arrays: list[Array], *, copy: bool, sequel: pb.Sequel | None = None) -> None:
        """Without `copy`, the arrays are read until the outcome is delivered."""
        if sequel:
            self._payload.fields["sequel"] = sequel
        self._payload.stage(arrays, copy=copy)
        self._connection.watch(self)
        self._send()
        for filled in self._payload.filling or ():
            with self._lock:
                if "is_filling" not in self._payload.fields:  # it is done, or has left shared memory
                    break
                self._filled = filled
                self._report_filling()
            os.sched_yield()  # or the thread that sends that may wait for the copy's core

    def _report_filling(self) -> None:
        if isinstance(state := self._state, _Sent):
            state.stream.fill(state.call_id, self._filled)

    def _send(self) -> None:
        failure: LossdError | None = None
        with self._lock:
            seconds_left = self.deadline - time.monotonic()
            if self._state is _DONE or seconds_left <= 0:  # then it is about to expire
                return
            call_id, chunked = next(self._connection.ids), self._payload.chunked
            frame = {**self._payload.fields, "id": call_id, "timeout": seconds_left}
            try:
                for _ in range(2):  # a stream may retire between being chosen and taking the call
                    stream = self._connection.stream(large=bool(chunked))
                    self._state = _Sent(stream, call_id)
                    if not (failure := stream.send(self, frame, chunked)):
                        if self._filled and "is_filling" in frame:
                            self._report_filling()
                        return
            except LossdError as error:
                failure = error
        if failure:
            self.on_lost(copy.copy(failure))

    def on_frame(self, frame: pb.ReplyFrame) -> list[Array]:
        try:
            with self._lock:
                return [] if self._state is _DONE else self._read(frame)
        except TooLarge as error:
            self.fail(error)
            return []

    def _read(self, frame: pb.ReplyFrame) -> list[Array]:
        header = frame.header
        if not header and (frame.room or frame.HasField("error")):
            self._reply = frame.room[:] or status.from_frame(frame.error)
            return []
        if frame.HasField("response"):
            self._reply = Results({RESPONSE: frame.response})
            return []
        (slots, self._compact), awaited, results = result_slots(header), [], {}
        for slot, data, region_id in zip(slots, frame.data, frame.regions or [0] * len(slots)):  # noqa: B905
            if data or not slot.nbytes:
                results[slot.name] = np.ndarray(slot.shape, slot.dtype, bytearray(data))
            else:
                results[slot.name] = self._payload.large_result(slot, region_id)
                if not region_id:
                    awaited.append(results[slot.name])
        if frame.HasField("streamed_input"):
            self._payload.note_streamed_input(frame.streamed_input)
        self._reply = Results(results)
        return awaited

    def on_reply(self) -> None:
        with self._lock:
            if self._state is _DONE:
                return
            reply, self._reply, self._state = self._reply, None, _UNSENT
            if isinstance(reply, list):
                self._payload.add_result_regions(reply)
        if isinstance(reply, list):
            self._send()
        elif isinstance(reply, LossdError):
            self._retry(reply)
        elif reply is not None:
            self._settle(_expanded(reply, self._compact) if self._compact else reply)

    def on_lost(self, error: LossdError) -> None:
        with self._lock:
            if self._state is _DONE:
                return
            self._reply, self._state = None, _UNSENT
            self._payload.spoil_regions()
        self._retry(error)

    def _retry(self, error: LossdError) -> None:
        self._retries = self._retries or Retries(self._connection.route)
        pause = self._retries.pause_after(error)
        with self._lock:
            # A full server has touched nothing. Any other may have written results over the inputs in its regions.
            again = pause is not None and (isinstance(error, Overloaded) or self._payload.leave_shared_memory())
        if again and pause is not None:
            later(pause, self._send)
        else:
            self._settle(error)

    def expire(self) -> None:
        error = DeadlineExceeded(f"no answer from {self._connection.address} within {self._timeout:g} s.")
        # For a call of a round, an id would say that the server gave up waiting, and so has done nothing.
        if isinstance(state := self._state, _Sent) and "sequel" not in self._payload.fields:
            error.identified(f"{self._connection.name}-{state.call_id}")
        self.fail((self._retries and self._retries.cause_of_delay(self._timeout)) or error)

    def fail(self, error: LossdError) -> None:
        self._settle(error)

    def _settle(self, outcome: Outcome) -> None:
        with self._lock:
            state, self._state, self._reply = self._state, _DONE, None
            if state is _DONE:
                return
            if isinstance(state, _Sent):
                state.stream.cancel(state.call_id)
                self._payload.spoil_regions()
            self._payload.release()
        self._connection.forget(self)
        self._deliver(outcome)
