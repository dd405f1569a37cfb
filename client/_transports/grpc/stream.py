"""One Stream RPC, with the threads that write and read it."""

import contextlib
import copy
import queue
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import grpc

from lossd.client._concurrency.forks import OpenRpc
from lossd.client._concurrency.timers import DeliveryThread
from lossd.protos import framing
from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import LossdError, Unavailable
from lossd.protos.tensors import Array

from .route import Route

_METHOD = "/lossd.v1.LossService/Stream"

# gRPC balances streams, not the calls in them, and a draining server waits for its streams to end.
_LIFETIME_SECONDS = 1.0
_POLL_SECONDS = 0.05
# A message costs several times what a small call does, so while the server has others to work on, a call waits
# this long in case more follow. A call that is alone never waits.
_LINGER_SECONDS = 10e-6


# A frame with its chunked tensors, the progress of a call's region, or the id of a call to cancel.
type _Outgoing = tuple[framing.Fields, list[Array]] | pb.Filled | int


class Receiver(Protocol):
    """A call, as its stream sees it."""

    def on_frame(self, frame: pb.ReplyFrame) -> list[Array]:
        """Take the reply's frame, and return the arrays that chunks must fill."""

    def on_reply(self) -> None:
        """The reply is whole."""

    def on_lost(self, error: LossdError) -> None:
        """The stream has ended without the reply."""


class Stream:
    """Takes calls for a second, and ends once those are answered."""

    def __init__(self, channel: grpc.Channel, route: Route, metadata: tuple[tuple[str, str], ...]) -> None:
        self._route = route
        self._lock = threading.Lock()
        self._retires = time.monotonic() + _LIFETIME_SECONDS
        self._calls: dict[int, Receiver] = {}
        self._assemblies: dict[int, framing.Assembly] = {}
        self._failure: LossdError | None = None
        self._outgoing: queue.SimpleQueue[_Outgoing] = queue.SimpleQueue()
        open_stream: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
        rpc = OpenRpc(self._retire_if_idle)
        try:
            replies = open_stream(self._messages(), metadata=metadata)
            DeliveryThread(target=self._read, args=[replies, rpc], name="lossd-reader", daemon=True).start()
        except BaseException:
            rpc.close()
            raise

    def _retire_if_idle(self) -> bool:
        if self._calls:
            return False
        self._retires = 0.0
        self._outgoing.put(0)  # wakes the writer, with an id that no call has
        return True

    def is_retired(self) -> bool:
        return time.monotonic() > self._retires or self._failure is not None

    def send(self, call: Receiver, frame: framing.Fields, chunked: list[Array]) -> LossdError | None:
        """Returns the reason if the stream has ended."""
        with self._lock:
            if self._failure is None:
                self._calls[frame["id"]] = call
                self._outgoing.put((frame, chunked))
            return self._failure

    def fill(self, call_id: int, nbytes: int) -> None:
        self._outgoing.put(pb.Filled(id=call_id, bytes=nbytes))

    def cancel(self, call_id: int) -> None:
        if self._calls.pop(call_id, None):
            self._assemblies.pop(call_id, None)
            self._outgoing.put(call_id)

    def _messages(self) -> Iterator[bytes]:
        """Runs on a thread of gRPC's. Whatever queued during the last write leaves in the next."""
        outbox = framing.Outbox(pb.StreamRequest)
        filled: list[pb.Filled] = []
        while outbox or not self._is_over():
            cancels: list[int] = []
            with contextlib.suppress(queue.Empty):
                if not outbox:
                    self._unpack(self._outgoing.get(timeout=self._patience()), outbox, cancels, filled)
                    if len(self._calls) > 1:
                        time.sleep(_LINGER_SECONDS)
                for _ in range(self._outgoing.qsize()):
                    self._unpack(self._outgoing.get(), outbox, cancels, filled)
            if cancels:
                yield pb.StreamRequest(cancels=cancels).SerializeToString()
            if outbox:
                yield outbox.take()[0]
            if filled and not outbox:  # which may hold their calls' frames
                yield pb.StreamRequest(filled=filled).SerializeToString()
                filled.clear()

    def _patience(self) -> float:
        return max(self._retires - time.monotonic(), _POLL_SECONDS)

    @staticmethod
    def _unpack(
        item: _Outgoing, outbox: framing.Outbox[pb.StreamRequest], cancels: list[int], filled: list[pb.Filled]
    ) -> None:
        if isinstance(item, int):
            outbox.discard(item)
            cancels.append(item)
        elif isinstance(item, pb.Filled):
            filled.append(item)
        else:
            outbox.add(*item)

    def _is_over(self) -> bool:
        if self._calls or not self.is_retired():
            return False
        with self._lock:
            if not self._calls and self._outgoing.empty():
                self._failure = self._failure or Unavailable("the stream was retired.")
            return self._failure is not None

    def _read(self, replies: Iterator[bytes], rpc: OpenRpc) -> None:
        failure: LossdError = Unavailable(f"lossd at {self._route.name} ended the stream.")
        try:
            for message in replies:
                self._route.reached = True
                self._receive(message)
        except grpc.RpcError as error:
            failure = self._route.explain(error)
        except Exception as error:
            failure = LossdError(f"the reply from {self._route.name} could not be read: {error!r}")
        rpc.close()
        with self._lock:
            self._failure, calls, self._calls = failure, self._calls, {}
        self._assemblies.clear()
        for call in list(calls.values()):
            call.on_lost(copy.copy(failure))

    def _receive(self, message: bytes) -> None:
        envelope, chunk_id, chunk = framing.parse(pb.StreamResponse, message)
        for frame in envelope.frames:
            call_id = frame.id
            if call := self._calls.get(call_id):
                if awaited := call.on_frame(frame):
                    self._assemblies[call_id] = framing.Assembly(awaited)
                    continue
                if frame.HasField("error") or frame.room:
                    self._outgoing.put(call_id)  # stops chunks that the server would only drop
                self._complete(call_id)
        assembly = self._assemblies.get(chunk_id) if chunk else None
        if assembly and assembly.feed(chunk):
            self._assemblies.pop(chunk_id, None)
            self._complete(chunk_id)

    def _complete(self, call_id: int) -> None:
        if call := self._calls.pop(call_id, None):
            call.on_reply()
