"""A parameter's bytes on their way to or from the server, a chunk at a time."""

import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from lossd.client._concurrency.signals import receive
from lossd.client._transports.base import Download, Progress, Upload, chunks_with_progress
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError
from lossd.protos.tensors import Array

from .rpcs import finish


def upload(
    first: Upload, arrays: Sequence[Array], progress: Progress, put: Any, **options: Any
) -> messages.ParameterInfo:
    failures: list[Exception] = []  # of `progress`, which runs on gRPC's thread

    def requests() -> Iterator[Upload]:
        yield first
        try:
            for chunk in chunks_with_progress(arrays, progress):
                yield type(first)(data=chunk.tobytes())
        except Exception as error:
            failures.append(error)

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


def download(request: messages.GetRequest, progress: Progress, get: Any, **options: Any) -> Download:
    call = get(request, **options)
    replies = _read_ahead(call)
    try:
        result = Download.announced_by(next(replies))
        assembly, done = result.assembly(), 0
        for reply in replies:
            assembly.feed(data := reply.data)
            progress(done := done + len(data), result.nbytes)
    finally:
        call.cancel()
        replies.close()
    if done < result.nbytes:
        raise LossdError(f"the download ended after {done} of {result.nbytes} bytes.")
    return result
