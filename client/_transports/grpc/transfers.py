"""A parameter's bytes on their way to or from the server, a chunk at a time."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any

from lossd.client._concurrency.signals import receive
from lossd.client._transports.base import Progress, allocate
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError
from lossd.protos.framing import Assembly, chunks_of
from lossd.protos.tensors import Array, dtype_of

from .rpcs import finish


def upload(
    first: messages.PutRequest, array: Array | None, progress: Progress, put: Any, **options: Any
) -> messages.ParameterInfo:
    failures: list[Exception] = []  # of `progress`, which runs on gRPC's thread

    def requests() -> Iterator[messages.PutRequest]:
        yield first
        if array is None or not array.size:
            return
        done = 0
        for chunk in chunks_of([array]):
            try:
                progress(done := done + len(chunk), array.nbytes)
            except Exception as error:
                failures.append(error)
                return  # short of its last bytes, so the server keeps none
            yield messages.PutRequest(data=chunk.tobytes())

    call = put.future(requests(), **options)
    finish(call)
    if failures:
        raise failures.pop()
    info: messages.ParameterInfo = call.result().info
    return info


def _read_ahead(call: Iterator[Any]) -> Generator[Any, None, None]:
    """A stream's replies, of which a thread reads one ahead: gRPC's own wait for them could not be interrupted."""
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        try:
            for reply in call:
                arrived.put(reply)
                if not wanted.get():
                    return
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, name="lossd-download", daemon=True).start()
    try:
        while (reply := receive(arrived)) is not None:
            if isinstance(reply, Exception):
                raise reply
            wanted.put(True)
            yield reply
    finally:
        wanted.put(False)


def download(request: messages.GetRequest, progress: Progress, get: Any, **options: Any) -> Array:
    call = get(request, **options)
    replies = _read_ahead(call)
    try:
        info = next(replies).info
        array = allocate(info.shape, dtype_of(info.dtype))
        assembly, done = Assembly([array]), 0
        for reply in replies:
            assembly.feed(data := reply.data)
            progress(done := done + len(data), array.nbytes)
    finally:
        call.cancel()
        replies.close()
    if done < array.nbytes:
        raise LossdError(f"the download ended after {done} of {array.nbytes} bytes.")
    return array
