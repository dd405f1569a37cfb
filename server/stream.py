"""The Stream RPC: many calls in flight, with their tensors inline, in chunks or in shared memory."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from ..protos import errors, framing
from ..protos import lossd_pb2 as pb
from ..protos.errors import Cancelled, DeadlineExceeded, InvalidArgument
from ..protos.framing import LARGE_BYTES
from ..protos.tensors import Array
from .calls import Call, Engine
from .placement import Placement
from .regions import Regions

_MOST_UNSENT_REPLIES = 4096  # before the stream stops reading from a caller that does not


@dataclass(slots=True)
class _Upload:
    """A call that waits for chunks."""

    assembly: framing.Assembly
    start: Callable[[], None]
    expiry: asyncio.TimerHandle | None


@dataclass(slots=True)
class _Entry:
    """A call between its frame and the last of its reply."""

    call: Call
    result_regions: Sequence[int] = ()
    replying: bool = False
    counted: bool = True


class Stream:
    def __init__(
        self, engine: Engine, regions: Regions, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        self._engine, self._regions, self._context = engine, regions, context
        self._entries: dict[int, _Entry] = {}
        self._uploads: dict[int, _Upload] = {}
        self._outbox = framing.Outbox(pb.StreamResponse)
        self._wake_writer, self._wrote = asyncio.Event(), asyncio.Event()
        self._reading = self._open = True

    async def serve(self) -> None:
        writer = asyncio.create_task(self._write())
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                self._receive(message)
                del message
                while len(self._outbox) > _MOST_UNSENT_REPLIES:
                    self._wrote.clear()
                    await self._wrote.wait()
            self._reading = False
            for call_id in list(self._uploads):
                self._entries[call_id].call.fail(
                    InvalidArgument("the stream ended before the call's last chunk.")
                )
            self._wake_writer.set()
            await writer
        finally:
            self._open = False
            writer.cancel()
            for call_id in list(self._entries):
                self._cancel(call_id)
            await asyncio.gather(writer, return_exceptions=True)

    def _receive(self, message: bytes) -> None:
        """Raises InvalidArgument for a fault that belongs to no single call."""
        envelope, chunk_id, chunk = framing.parse(pb.StreamRequest, message)
        for frame in envelope.frames:
            self._begin(frame)
        for call_id in envelope.cancels:
            self._cancel(call_id)
        upload = self._uploads.get(chunk_id) if chunk else None
        if upload and upload.assembly.feed(chunk):
            self._end_upload(chunk_id)
            upload.start()

    def _begin(self, frame: pb.CallFrame) -> None:
        call_id, timeout = frame.id, frame.timeout or None
        if call_id in self._entries:
            raise InvalidArgument(f"call {call_id} is already in flight on this stream.")
        call = Call(self._engine, frame.header, timeout, functools.partial(self._reply, call_id))
        self._entries[call_id] = entry = _Entry(call)
        try:
            if timeout and not timeout > 0:
                raise InvalidArgument(f"timeout is {timeout}, but must be 0 or more.")
            placement = Placement(call.plan, frame)
            call.admit(placement.nbytes)
            if room := placement.missing_room():
                entry.counted = False  # it will come again
                self._send(entry, {"id": call_id, "room": room}, [])
                return
            tensors = placement.realise(self._engine, self._regions)
        except Exception as error:
            call.fail(error)
            return
        entry.result_regions = placement.result_regions
        start = functools.partial(call.start, tensors.inputs, tensors.results, placement.exposed)
        if tensors.awaited:
            late = DeadlineExceeded("the call's deadline passed before its last chunk.")
            expiry = asyncio.get_running_loop().call_later(timeout, call.fail, late) if timeout else None
            self._uploads[call_id] = _Upload(framing.Assembly(tensors.awaited), start, expiry)
        else:
            start()

    def _end_upload(self, call_id: int) -> None:
        upload = self._uploads.pop(call_id, None)
        if upload and upload.expiry:
            upload.expiry.cancel()

    def _cancel(self, call_id: int) -> None:
        entry = self._entries.get(call_id)
        if entry and entry.replying:
            del self._entries[call_id]
            self._outbox.discard(call_id)
            entry.call.error = entry.call.error or Cancelled()
            entry.call.close(counted=entry.counted)
        elif entry:
            entry.call.fail(Cancelled("the caller cancelled the call."))

    def _reply(self, call_id: int, call: Call) -> None:
        self._end_upload(call_id)
        entry = self._entries[call_id]
        if call.error:
            self._send(entry, {"id": call_id, "error": errors.to_frame(call.error)}, [])
            return
        data, chunked = [], []
        for array, region in zip(call.results, entry.result_regions, strict=True):
            inline = not region and array.nbytes < LARGE_BYTES
            data.append(array.tobytes() if inline else b"")
            if not inline and not region:
                chunked.append(array)
        frame = {"id": call_id, "header": call.plan.reply_header, "data": data}
        if any(entry.result_regions):
            frame["regions"] = entry.result_regions
        self._send(entry, frame, chunked)

    def _send(self, entry: _Entry, frame: framing.Fields, chunked: list[Array]) -> None:
        entry.replying = True
        if self._open:
            self._outbox.add(frame, chunked)
            self._wake_writer.set()
        else:
            self._cancel(frame["id"])

    async def _write(self) -> None:
        while self._reading or self._entries:
            if self._outbox:
                await self._write_next()
                self._wrote.set()
            else:
                self._wake_writer.clear()
                await self._wake_writer.wait()

    async def _write_next(self) -> None:
        message, ended = self._outbox.take()
        sent = [self._entries.pop(call_id) for call_id in ended]
        try:
            await self._context.write(message)
        finally:
            for entry in sent:
                entry.call.close(counted=entry.counted)
