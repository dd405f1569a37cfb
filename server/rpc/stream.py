"""The Stream RPC: many calls in flight, with their tensors inline, in chunks or in shared memory."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import grpc
import numpy as np

from lossd.protos import framing, status
from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Cancelled, DeadlineExceeded, InvalidArgument, Unavailable
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array
from lossd.server.engine.calls import Call, Engine
from lossd.server.memory.quotas import Quotas
from lossd.server.telemetry.logs import logs_every_request, new_id

from .callers import Caller
from .placement import Placement, Tensors
from .regions import Regions
from .reporting import Context

_MOST_UNSENT_REPLIES = 4096  # before the stream stops reading from a caller that does not
_MOST_FRAMES = 2**16  # in one message, which is handled without a pause
_STALL_SECONDS = 3.0


@dataclass(slots=True)
class _Upload:
    tensors: Tensors
    assembly: framing.Assembly
    expiry: asyncio.TimerHandle | None


class _StreamCall(Call):
    """A call from its frame to the last of its reply."""

    replying = False
    _result_regions: Sequence[int] | None = None  # if some results may be large
    _upload: _Upload | None = None

    def receive(self, stream: "Stream", frame: pb.CallFrame, call_id: int, timeout: float | None) -> None:
        self._stream, self.id = stream, call_id
        plan, data = self.check(frame.header), frame.data[:]
        if timeout and not timeout > 0:
            raise InvalidArgument(f"timeout is {timeout}, but must be 0 or more.")
        if list(map(len, data)) == plan.inline_sizes:  # all is small and here, so there is nothing to place
            self.admit(plan.input_bytes + plan.result_bytes)
            inputs = [np.ndarray(slot.shape, slot.dtype, each) for slot, each in zip(plan.inputs, data)]
            self.start(inputs, [np.empty(slot.shape, slot.dtype) for slot in plan.results])
            return

        placement = Placement(plan, frame, data)
        self.admit(placement.nbytes)
        if room := placement.missing_room():
            self.counted = False  # it will come again
            stream.send(self, {"id": call_id, "room": room})
            return
        tensors = placement.realise(self._engine, stream.regions)
        self._result_regions = placement.result_regions
        if not tensors.awaited:
            self.start(tensors.inputs, tensors.results, tensors.exposed)
            return
        self._engine.budget.reclaim()
        late = DeadlineExceeded("the call's deadline passed before its last chunk.")
        expiry = asyncio.get_running_loop().call_later(timeout, self.fail, late) if timeout else None
        self._upload = _Upload(tensors, framing.Assembly(tensors.awaited), expiry)

    def feed(self, chunk: bytes | memoryview) -> None:
        if self._upload and self._upload.assembly.feed(chunk):
            tensors = self._end_upload(self._upload)
            self.start(tensors.inputs, tensors.results, tensors.exposed)

    def awaits_chunks(self) -> bool:
        return self._upload is not None

    def starve(self) -> None:
        """No more chunks will come."""
        if self._upload:
            self.fail(InvalidArgument("the stream ended before the call's last chunk."))

    def _end_upload(self, upload: _Upload) -> Tensors:
        self._upload = None
        if upload.expiry:
            upload.expiry.cancel()
        return upload.tensors

    def answer(self) -> None:
        if self._upload:
            self._end_upload(self._upload)
        if self.error or self._stream.verbose:
            self.log(f"{self._stream.name}-{self.id}", self._stream.peer)
        if self.error:
            self._stream.send(self, {"id": self.id, "error": status.to_frame(self.error)})
            return
        frame: framing.Fields = {"id": self.id, "header": self.plan.reply_header}
        chunked = []
        if self._result_regions is not None:
            late = len(self.results) - len(self._result_regions)
            frame["data"], frame["regions"] = [], [*self._result_regions, *[0] * late]
            for array, region in zip(self.results.values(), frame["regions"]):
                inline = not region and array.nbytes < LARGE_BYTES
                frame["data"].append(array.tobytes() if inline else b"")
                if not inline and not region:
                    chunked.append(array)
        else:
            frame["data"] = [array.tobytes() for array in self.results.values()]
        self._stream.send(self, frame, chunked)


class Stream:
    def __init__(self, engine: Engine, regions: Regions, quotas: Quotas, context: Context) -> None:
        caller = Caller.of(context)
        self.name, self.peer, self.verbose = caller.name or new_id(), caller.peer, logs_every_request()
        self._quota = quotas.of(caller.name or caller.peer)
        self._engine, self.regions, self._context = replace(engine, budget=self._quota), regions, context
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
            if (not_reading or not_sending) and self._quota.is_in_the_way():
                patience.reschedule(0)
                return

    async def _converse(self) -> None:
        writer = asyncio.create_task(self._write())
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                self._receive(message)
                del message
                self._engine.scheduler.hurry(self)  # before the next read is set up, which takes a while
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
        call.replying = True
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
            self._calls[call_id] = call = _StreamCall(self._engine, timeout)
            try:
                call.receive(self, frame, call_id, timeout)
            except Exception as error:
                call.fail(error)
        for call_id in envelope.cancels[:]:
            if call_id in self._calls:
                self._cancel(self._calls[call_id])
        if chunk and chunk_id in self._calls:
            self._chunks += 1
            self._calls[chunk_id].feed(chunk)

    def _cancel(self, call: _StreamCall) -> None:
        """A reply that has begun is cut short. Otherwise the reply says when the work has stopped."""
        cancelled = Cancelled("the caller cancelled the call.")
        if call.replying:
            del self._calls[call.id]
            self._outbox.discard(call.id)
            call.error = call.error or cancelled
            call.close()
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
