"""One call with tensors: stage them, send, send again if the server asks or goes, and collect the results."""

import copy
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lossd.client._arrays import copy_into, little_endian_bytes
from lossd.client._concurrency.timers import later
from lossd.client._headers import result_slots
from lossd.client._results import Results
from lossd.client._transports.retries import Retries
from lossd.protos import lossd_pb2 as pb
from lossd.protos import status
from lossd.protos.errors import DeadlineExceeded, LossdError, Overloaded, TooLarge
from lossd.protos.framing import LARGE_BYTES, Fields
from lossd.protos.tensors import Array, Slot

from .connection import Connection
from .mappings import Region
from .stream import Stream

Outcome = Results[Array] | LossdError

# The room that a session's server has asked for with each header. To offer it unasked saves a round trip.
_rooms: dict[tuple[bytes, bytes], list[int]] = {}
_MOST_ROOMS = 1024


def _remember_room(frame: Fields, room: list[int]) -> None:
    if len(_rooms) >= _MOST_ROOMS:
        _rooms.clear()
    _rooms[frame["session"], frame["header"]] = room


def _expanded(results: Results[Any], compact: Iterable[Slot]) -> Outcome:
    arrays = dict(results)
    for slot in compact:
        parts = arrays[slot.name]
        try:
            arrays[slot.name] = np.zeros(slot.shape, slot.dtype)
        except MemoryError:
            return _no_memory(slot.nbytes)
        arrays[slot.name].reshape(-1, *parts.values.shape[1:])[parts.indices] = parts.values
    return Results(arrays)


def _no_memory(nbytes: int) -> TooLarge:
    return TooLarge(f"the client has no memory for a tensor of {nbytes} bytes.")


class Exchange:
    """`deliver` gets the outcome once, on any thread."""

    _compact: tuple[Slot, ...] = ()
    _retries: Retries | None = None  # from the first failure on
    _originals: list[Array] | None = None  # the inputs, if regions hold some and the caller still does

    def __init__(
        self, connection: Connection, header: bytes, timeout: float, deliver: Callable[[Outcome], None]
    ) -> None:
        self._connection, self._timeout, self._deliver = connection, timeout, deliver
        self.deadline = time.monotonic() + timeout
        self._lock = threading.Lock()
        self._frame: Fields = {"header": header}
        self._chunked: list[Array] = []
        self._regions: dict[int, tuple[Array, Region]] = {}
        self._sent: tuple[Stream, int] | None = None  # while the server may be working on it
        self._reply: Outcome | list[int] | None = None
        self._done = False

    def start(self, arrays: list[Array], *, copy: bool) -> None:
        """Without `copy`, the arrays are read until the outcome is delivered."""
        self._stage(arrays, copy)
        self._connection.watch(self)
        self._send()

    def _stage(self, arrays: list[Array], copy: bool) -> None:
        nbytes = sum([array.nbytes for array in arrays])
        self._session = session = self._connection.session(self._timeout, verify=nbytes >= LARGE_BYTES)
        if session and nbytes <= session.memory_limit:  # or it is refused, and better before a copy
            self._frame["session"] = session.token
        data, regions = [], []
        for array in arrays:
            small = array.nbytes < LARGE_BYTES
            data.append(little_endian_bytes(array) if small else b"")
            regions.append(0 if small else self._take_region(array.nbytes))
            if regions[-1]:
                copy_into(self._regions[regions[-1]][0], array, self._connection.is_busy)
            elif not small:
                self._chunked.append(
                    copy_into(self._allocate(array.nbytes), array, self._connection.is_busy) if copy else array
                )
        self._frame["data"] = data
        if self._regions:
            self._frame["regions"], self._originals = regions, None if copy else arrays
        if session and (room := _rooms.get((session.token, self._frame["header"]))):
            self._offer_room(room)

    def _allocate(self, nbytes: int) -> Array:
        try:
            return self._connection.pool.take(nbytes)[0]
        except MemoryError:
            raise _no_memory(nbytes) from None

    def _take_region(self, nbytes: int, *, for_result: bool = False) -> int:
        session = self._session if "session" in self._frame else None
        taken = session.take(nbytes, for_result=for_result) if session else None
        if taken is None:
            return 0
        self._regions[taken[1].id] = taken
        return taken[1].id

    def _send(self) -> None:
        failure: LossdError | None = None
        with self._lock:
            seconds_left = self.deadline - time.monotonic()
            if self._done or seconds_left <= 0:  # then it is about to expire
                return
            call_id = next(self._connection.ids)
            frame = {**self._frame, "id": call_id, "timeout": seconds_left}
            try:
                for _ in range(2):  # a stream may retire between being chosen and taking the call
                    stream = self._connection.stream(large=bool(self._chunked))
                    self._sent = stream, call_id
                    if not (failure := stream.send(self, frame, self._chunked)):
                        return
            except LossdError as error:
                failure = error
        if failure:
            self.on_lost(copy.copy(failure))

    def on_frame(self, frame: pb.ReplyFrame) -> list[Array]:
        header = frame.header
        if not header and (frame.room or frame.HasField("error")):
            self._reply = frame.room[:] or status.from_frame(frame.error)
            return []
        (slots, self._compact), regions, awaited, results = result_slots(header), self._regions, [], {}
        for slot, data, region_id in zip(slots, frame.data, frame.regions or [0] * len(slots)):
            if data or not slot.nbytes:
                results[slot.name] = np.ndarray(slot.shape, slot.dtype, bytearray(data))
            elif self._done:
                return []
            elif region_id:
                lent, region = regions[region_id]
                region.hold_result(lent)
                results[slot.name] = slot.over(lent)
            else:
                try:
                    results[slot.name] = slot.over(self._allocate(slot.nbytes))
                except TooLarge as error:
                    self.fail(error)
                    return []
                awaited.append(results[slot.name])
        self._reply = Results(results)
        return awaited

    def on_reply(self) -> None:
        with self._lock:
            reply, self._reply, self._sent = self._reply, None, None
            if isinstance(reply, list) and not self._done:
                _remember_room(self._frame, reply)
                self._offer_room(reply)
        if isinstance(reply, list):
            self._send()
        elif isinstance(reply, LossdError):
            self._retry(reply)
        elif reply is not None:
            self._settle(_expanded(reply, self._compact) if self._compact else reply)

    def on_lost(self, error: LossdError) -> None:
        with self._lock:
            self._reply = self._sent = None
            self._spoil_regions()
        self._retry(error)

    def _retry(self, error: LossdError) -> None:
        self._retries = self._retries or Retries(self._connection.route)
        pause = self._retries.pause_after(error)
        # A full server has touched nothing. Any other may have written results over the inputs in its regions.
        if pause is not None and (isinstance(error, Overloaded) or self._leave_shared_memory()):
            later(pause, self._send)
        else:
            self._settle(error)

    def _leave_shared_memory(self) -> bool:
        """Let the stream carry the tensors. False if regions held the only copy."""
        with self._lock:
            if "regions" in self._frame:
                if self._originals is None:
                    return False
                self._chunked = [array for array in self._originals if array.nbytes >= LARGE_BYTES]
            self._frame = {name: value for name, value in self._frame.items() if name in ("header", "data")}
            self._regions = {}
            return True

    def _spoil_regions(self) -> None:
        for _, region in self._regions.values():
            region.reusable = False  # the server may still write to it

    def _offer_room(self, room: list[int]) -> None:
        session = self._connection.session(self._timeout, verify=True)
        if not self._regions and session:  # the call has none yet, so it can move to a new session
            self._session, self._frame["session"] = session, session.token
        usable = session is self._session
        self._frame["result_regions"] = [
            self._take_region(size, for_result=True) if size and usable else 0 for size in room
        ]

    def expire(self) -> None:
        sent = self._sent
        late = DeadlineExceeded(f"no answer from {self._connection.address} within {self._timeout:g} s.")
        cause = self._retries and self._retries.cause_of_delay(self._timeout)
        self.fail(cause or late.identified(sent and f"{self._connection.name}-{sent[1]}"))

    def fail(self, error: LossdError) -> None:
        self._settle(error)

    def _settle(self, outcome: Outcome) -> None:
        with self._lock:
            if self._done:
                return
            self._done = True
            if self._sent:
                self._sent[0].cancel(self._sent[1])
                self._spoil_regions()
            self._frame, self._chunked, self._regions, self._reply, self._originals = {}, [], {}, None, None
        self._connection.forget(self)
        self._deliver(outcome)
