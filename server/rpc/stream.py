"""The Stream RPC: many calls in flight, with their tensors inline, in chunks or in shared memory."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc
import numpy as np

from lossd.protos import framing, status
from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Cancelled, DeadlineExceeded, InvalidArgument, LossdError, Unavailable
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array
from lossd.server.engine.calls import Call
from lossd.server.engine.engine import Engine
from lossd.server.memory.quotas import Quotas
from lossd.server.telemetry.failures import as_failure
from lossd.server.telemetry.logs import log_request, logs_every_request, new_id

from .callers import Caller
from .placement import Placement, Tensors
from .regions import Regions
from .reporting import Context, clear_frames
from .sequels import Sequel

_MOST_UNSENT_REPLIES = 4096  # before the stream stops reading from a caller that does not
_MOST_FRAMES = 2**16  # in one message, which is handled without a pause
_STALL_SECONDS = 3.0


@dataclass(slots=True)
class _Upload:
    tensors: Tensors
    assembly: framing.Assembly


class _StreamCall:
    """A call's tensors and reply on a stream, from its frame to the last of its reply."""

    is_replying = False
    _regions_wanted: Sequence[int] = ()  # for its results, with which it will come again
    _result_regions: Sequence[int] | None = None  # if some results may be large
    _upload: _Upload | None = None  # while chunks are to come
    _unfilled = 0  # bytes of a region that the caller is still filling
    _expiry: asyncio.TimerHandle | None = None  # of a call that waits for either
    _sequel: Sequel | None = None
    _following: asyncio.Task[bytes] | None = None  # the sequel, once the call itself has succeeded and is closed

    def __init__(self, stream: "Stream", call_id: int, timeout: float | None) -> None:
        self._stream, self.id, self._timeout = stream, call_id, timeout
        self._call = stream.engine.new_call(timeout, self._answer, stream.quota)
        self._arrived = time.monotonic()

    def fail(self, error: Exception) -> None:
        self._sequel = None  # a call that has begun to add to a gradient goes on, but nothing follows it
        if self._following:
            self._following.cancel()
        else:
            self._call.fail(error)

    def receive(self, frame: pb.CallFrame) -> None:
        call, memory, timeout = self._call, self._stream.engine.memory, self._timeout
        if timeout and not timeout > 0:
            raise InvalidArgument(f"timeout is {timeout}, but must be 0 or more.")
        if not (header := frame.header) and frame.HasField("sequel"):
            self._follow(Sequel(frame.sequel, None), b"")
            return
        plan, data = call.check(header), frame.data[:]
        if frame.HasField("sequel"):
            self._sequel = Sequel(frame.sequel, plan)
        if list(map(len, data)) == plan.inline_sizes:  # all is small and here, so there is nothing to place
            call.admit(plan.input_bytes + plan.result_bytes)
            inputs = [np.ndarray(slot.shape, slot.dtype, each) for slot, each in zip(plan.inputs, data, strict=True)]
            call.start(inputs, [np.empty(slot.shape, slot.dtype) for slot in plan.results])
            return

        placement = Placement(plan, frame, data)
        call.admit(placement.nbytes)
        if sizes := placement.missing_regions():
            self._regions_wanted = sizes
            call.fail(Cancelled("the call needs regions for its results."))
            return
        tensors = placement.realise(memory, self._stream.regions)
        self._result_regions = placement.result_regions
        if frame.is_filling:
            self._unfilled = placement.streamed_bytes()
            call.expect(self._unfilled)
        if timeout and (tensors.awaited or self._unfilled):
            late = DeadlineExceeded("the call's deadline passed before its last chunk.")
            self._expiry = asyncio.get_running_loop().call_later(timeout, call.fail, late)
        if tensors.awaited:
            memory.budget.reclaim()
            self._upload = _Upload(tensors, framing.Assembly(tensors.awaited))
        else:
            call.start(tensors.inputs, tensors.results, tensors.exposed)

    def feed(self, chunk: bytes | memoryview) -> None:
        if self._upload and self._upload.assembly.feed(chunk):
            tensors, self._upload = self._upload.tensors, None
            try:
                self._call.start(tensors.inputs, tensors.results, tensors.exposed)
            except Exception as error:
                self.fail(error)

    def fill(self, nbytes: int) -> None:
        if self._unfilled and (place := self._call.plan.streamed_input) is not None:
            self._unfilled = max(0, min(self._unfilled, self._call.plan.inputs[place].nbytes - nbytes))
            self._call.expect(self._unfilled)

    def awaits_chunks(self) -> bool:
        return self._upload is not None or self._unfilled > 0

    def starve(self) -> None:
        """No more chunks will come."""
        if self.awaits_chunks():
            self.fail(InvalidArgument("the stream ended before the call's last chunk."))

    def close(self, error: LossdError | None = None) -> None:
        """With an error if its reply was cut short."""
        if not self._following:
            self._call.error = self._call.error or error
            self._call.close(is_counted=not self._regions_wanted)

    def _answer(self, call: Call) -> None:
        stream, self._upload, self._unfilled = self._stream, None, 0
        if self._expiry:
            self._expiry.cancel()
        if self._regions_wanted:
            return stream.send(self, {"id": self.id, "room": self._regions_wanted})
        if call.error or stream.verbose:
            call.log(f"{stream.name}-{self.id}", stream.peer)
        if call.error:
            return stream.send(self, {"id": self.id, "error": status.to_frame(call.error)})
        if self._sequel:
            call.close()  # since the sequel may wait for ranks that need its memory
            return self._follow(self._sequel, call.plan.reply_header)
        frame: framing.Fields = {"id": self.id, "header": call.plan.reply_header}
        if self._result_regions is None:
            frame["data"] = [array.tobytes() for array in call.results.values()]
            return stream.send(self, frame)
        late, chunked = len(call.results) - len(self._result_regions), []
        frame["streamed_input"] = call.plan.streamed_input
        frame["data"], frame["regions"] = [], [*self._result_regions, *[0] * late]
        for array, region in zip(call.results.values(), frame["regions"], strict=True):
            inline = not region and array.nbytes < LARGE_BYTES
            frame["data"].append(array.tobytes() if inline else b"")
            if not inline and not region:
                chunked.append(array)
        return stream.send(self, frame, chunked)

    def _follow(self, sequel: Sequel, header: bytes) -> None:
        stream = self._stream

        def reply(task: asyncio.Task[bytes]) -> None:
            error = Cancelled("the caller cancelled the call.") if task.cancelled() else task.exception()
            failure = as_failure(error) if isinstance(error, Exception) else None
            stream.engine.metrics.count(sequel.rpc, "none", failure)
            if not failure:
                return stream.send(self, {"id": self.id, "header": header, "response": task.result()})
            log_request(f"{stream.name}-{self.id}", failure, rpc=sequel.rpc, op="none", peer=stream.peer)
            stream.send(self, {"id": self.id, "error": status.to_frame(failure)})
            return clear_frames(error)

        seconds_left = self._timeout and self._arrived + self._timeout - time.monotonic()
        self._following = asyncio.create_task(sequel.run(stream.engine, seconds_left))
        self._following.add_done_callback(reply)


class Stream:
    def __init__(self, engine: Engine, regions: Regions, quotas: Quotas, context: Context) -> None:
        caller = Caller.of(context)
        self.name, self.peer, self.verbose = caller.name or new_id(), caller.peer, logs_every_request()
        self.engine, self.regions, self._context = engine, regions, context
        self.quota = quotas.of(caller.name or caller.peer)
        self._calls: dict[int, _StreamCall] = {}
        self._outbox = framing.Outbox(pb.StreamResponse)
        self._wake_writer, self._wrote = asyncio.Event(), asyncio.Event()
        self._reading = self._open = True
        self._writes = self._chunks = 0  # `_writes` is odd during one

    async def serve(self) -> None:
        """Raises a LossdError for a fault that belongs to no single call."""
        # Sent with the first reply, they could be stuck behind it, and gRPC could then not end the RPC.
        await self._context.send_initial_metadata(())
        try:
            async with asyncio.timeout(None) as patience:
                watcher = asyncio.create_task(self._end_if_stalled(patience))
                await self._converse()
        except TimeoutError:
            raise Unavailable("the caller stopped reading or sending while it held memory that others need.") from None
        finally:
            watcher.cancel()

    async def _end_if_stalled(self, patience: asyncio.Timeout) -> None:
        while True:
            writes, chunks = self._writes, self._chunks
            uploads = [call_id for call_id, call in self._calls.items() if call.awaits_chunks()]
            await asyncio.sleep(_STALL_SECONDS)
            not_reading = writes % 2 and writes == self._writes
            not_sending = chunks == self._chunks and any(
                call_id in self._calls and self._calls[call_id].awaits_chunks() for call_id in uploads
            )
            if (not_reading or not_sending) and self.quota.is_in_the_way():
                patience.reschedule(0)
                return

    async def _converse(self) -> None:
        writer = asyncio.create_task(self._write())
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                try:
                    self._receive(message)
                finally:
                    self.engine.scheduler.dispatch_soon(self)  # before the next read is set up, which takes a while
                del message
                while len(self._calls) > _MOST_UNSENT_REPLIES and len(self._outbox) > _MOST_UNSENT_REPLIES:
                    self._wrote.clear()
                    await self._wrote.wait()
            self._reading = False
            for call in self._calls.values():
                call.starve()
            self._wake_writer.set()
            await writer
        finally:
            self._open = False
            writer.cancel()
            for call in list(self._calls.values()):
                self._cancel(call)
            await asyncio.gather(writer, return_exceptions=True)

    def send(self, call: _StreamCall, frame: framing.Fields, chunked: Sequence[Array] = ()) -> None:
        call.is_replying = True
        if self._open:
            self._outbox.add(frame, chunked)
            self._wake_writer.set()
        else:
            self._cancel(call)

    def _receive(self, message: bytes) -> None:
        envelope, chunk_id, chunk = framing.parse(pb.StreamRequest, message)
        if len(frames := envelope.frames) > _MOST_FRAMES:
            raise InvalidArgument(f"a message starts {len(frames)} calls, but the limit is {_MOST_FRAMES}.")
        for frame in frames[:]:
            call_id, timeout = frame.id, frame.timeout or None
            if call_id in self._calls:
                raise InvalidArgument(f"call {call_id} is already in flight on this stream.")
            self._calls[call_id] = call = _StreamCall(self, call_id, timeout)
            try:
                call.receive(frame)
            except Exception as error:
                call.fail(error)
        for call_id in envelope.cancels[:]:
            if call_id in self._calls:
                self._cancel(self._calls[call_id])
        for filled in envelope.filled[:]:
            if filled.id in self._calls:
                self._chunks += 1
                self._calls[filled.id].fill(filled.bytes)
        if chunk and chunk_id in self._calls:
            self._chunks += 1
            self._calls[chunk_id].feed(chunk)

    def _cancel(self, call: _StreamCall) -> None:
        """A reply that has begun is cut short. Otherwise the reply says when the work has stopped."""
        cancelled = Cancelled("the caller cancelled the call.")
        if call.is_replying:
            del self._calls[call.id]
            self._outbox.discard(call.id)
            call.close(cancelled)
        else:
            call.fail(cancelled)

    async def _write(self) -> None:
        while self._reading or self._calls:
            if self._outbox:
                await self._write_next()
                self._wrote.set()
            else:
                self._wake_writer.clear()
                await self._wake_writer.wait()

    async def _write_next(self) -> None:
        message, ended = self._outbox.take()
        sent = list(map(self._calls.pop, ended))
        try:
            self._writes += 1
            await self._context.write(message)
            self._writes += 1
        finally:
            for call in sent:
                call.close()
