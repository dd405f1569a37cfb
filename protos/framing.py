"""Stream messages, in either direction: packing frames and chunks, and putting tensors back together.

A message with a chunk starts with a fixed prefix that is written by hand. It is valid protobuf, so any
generated code reads it, and it lets the chunk be cut from the message without two copies.
"""

import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from . import lossd_pb2 as pb
from .errors import InvalidArgument
from .tensors import Array

LARGE_BYTES = 128 * 1024  # from this size on, a tensor travels in chunks or in a region
CHUNK_BYTES = 1024**2
_ERROR_BYTES = 4096  # a generous guess at a frame without a header

type Fields = dict[str, Any]  # of a CallFrame or a ReplyFrame

# The tag of `chunk_id`, its value, the tag of `chunk`, and its length as a varint padded to three bytes.
_PREFIX = struct.Struct("<BQB3B")
_ID_TAG, _CHUNK_TAG = 0x09, 0x12


def _prefix(call_id: int, length: int) -> bytes:
    varint = length & 0x7F | 0x80, length >> 7 & 0x7F | 0x80, length >> 14 & 0x7F
    return _PREFIX.pack(_ID_TAG, call_id, _CHUNK_TAG, *varint)


def parse[Envelope: (pb.StreamRequest, pb.StreamResponse)](
    kind: type[Envelope], message: bytes
) -> tuple[Envelope, int, bytes | memoryview]:
    """A message's frames, and its chunk with the id of the call that it belongs to."""
    try:
        if len(message) > _PREFIX.size and message[0] == _ID_TAG:
            _, call_id, _, low, middle, high = _PREFIX.unpack_from(message)
            length = low & 0x7F | (middle & 0x7F) << 7 | high << 14
            end = _PREFIX.size + length
            if end <= len(message) and message.startswith(_prefix(call_id, length)):
                rest = kind.FromString(message[end:])
                # A field that comes again replaces the first, even with a zero, which only the size shows.
                if not rest.chunk_id and not rest.chunk and rest.ByteSize() == len(message) - end:
                    return rest, call_id, memoryview(message)[_PREFIX.size : end]
        envelope = kind.FromString(message)
    except DecodeError:
        raise InvalidArgument(f"a message on the stream is not a valid {kind.__name__}") from None
    return envelope, envelope.chunk_id, envelope.chunk


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def chunks_of(arrays: Iterable[Array]) -> Iterator[Array]:
    """The arrays' little-endian bytes, converted a chunk at a time where they are not stored that way."""
    for array in arrays:
        if array.flags.c_contiguous and array.dtype.isnative:
            flat = _bytes_of(array)
            yield from (flat[start : start + CHUNK_BYTES] for start in range(0, len(flat), CHUNK_BYTES))
        else:
            pieces: Iterable[Any] = np.nditer(  # type: ignore[call-overload]  # the stubs misspell "contig"
                np.atleast_1d(array),  # NumPy 2.1 leaves a scalar's buffer unfilled
                flags=["external_loop", "buffered"],
                op_flags=[["readonly", "contig"]],
                op_dtypes=[array.dtype.newbyteorder("=")],
                order="C",
                buffersize=CHUNK_BYTES // array.itemsize,
            )
            yield from map(_bytes_of, pieces)


@dataclass(slots=True)
class _Transfer:
    frame: Fields | None  # until it leaves with the first chunk
    chunks: Iterator[Array]
    left: int


class Outbox[Envelope: (pb.StreamRequest, pb.StreamResponse)]:
    """What waits to be sent on a stream. A message takes the frames that wait, and one chunk."""

    def __init__(self, kind: type[Envelope]) -> None:
        self._kind: type[Envelope] = kind
        self._frames: dict[int, Fields] = {}
        self._transfers: dict[int, _Transfer] = {}
        self._oldest_first = False

    def __len__(self) -> int:
        return len(self._frames) + len(self._transfers)

    def add(self, frame: Fields, chunked: Sequence[Array]) -> None:
        if chunked:
            self._transfers[frame["id"]] = _Transfer(frame, chunks_of(chunked), sum(a.nbytes for a in chunked))
        else:
            self._frames[frame["id"]] = frame

    def discard(self, call_id: int) -> None:
        self._frames.pop(call_id, None)
        self._transfers.pop(call_id, None)

    def take(self) -> tuple[bytes, list[int]]:
        """The next message, and the ids of the calls that it holds the last of."""
        frames, ended, size = [], [], 0
        for call_id, frame in self._frames.items():
            frames.append(frame)
            ended.append(call_id)
            size += (len(frame.get("header", b"")) or _ERROR_BYTES) + sum(map(len, frame.get("data", ())))
            if size >= CHUNK_BYTES:
                break
        for call_id in ended:
            del self._frames[call_id]
        envelope = self._kind(frames=frames)
        if not self._transfers:
            return envelope.SerializeToString(), ended

        call_id = self._next_transfer()
        transfer = self._transfers[call_id]
        if transfer.frame:
            envelope.frames.add(**transfer.frame)
            transfer.frame = None
        chunk = next(transfer.chunks)
        transfer.left -= len(chunk)
        if not transfer.left:
            del self._transfers[call_id]
            ended.append(call_id)
        return b"".join((_prefix(call_id, len(chunk)), chunk.data, envelope.SerializeToString())), ended

    def _next_transfer(self) -> int:
        """By turns the shortest, so that it overtakes, and the oldest, so that none starves."""
        self._oldest_first = not self._oldest_first
        if self._oldest_first:
            return next(iter(self._transfers))
        return min(self._transfers, key=lambda call_id: self._transfers[call_id].left)


class Assembly:
    """The tensors of one call that arrive in chunks."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._missing = deque(_bytes_of(array) for array in arrays)

    def feed(self, chunk: bytes | memoryview) -> bool:
        """Store the next chunk, and tell whether it was the last."""
        missing = self._missing[0]
        if len(chunk) > len(missing):
            raise InvalidArgument(f"a chunk has {len(chunk)} bytes, but its tensor lacks only {len(missing)}")
        missing[: len(chunk)] = np.frombuffer(chunk, np.uint8)
        self._missing[0] = missing[len(chunk) :]
        if len(chunk) == len(missing):
            self._missing.popleft()
        return not self._missing
