"""A parameter's bytes on their way to or from the server, a chunk at a time and with their progress shown."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias

import numpy as np

from lossd.client._concurrency.signals import receive
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError, TooLarge, quoted
from lossd.protos.framing import Assembly, chunks_of
from lossd.protos.tensors import Array, dtype_of

from .rpcs import finish

Progress: TypeAlias = Callable[[int, int], object] | bool

_LONG_BYTES = 256 * 1024**2


@contextlib.contextmanager
def _reporting(progress: Progress, name: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields what to call with the bytes that have moved so far."""
    if callable(progress):
        yield lambda done: progress(done, total)
    elif progress and total >= _LONG_BYTES:
        from rich import console, markup
        from rich import progress as bars

        screen = console.Console(stderr=True)
        columns = "{task.description}", bars.BarColumn(), bars.DownloadColumn(), bars.TimeRemainingColumn()
        with bars.Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as shown:
            task = shown.add_task(markup.escape(quoted(name)), total=total)
            yield lambda done: shown.update(task, completed=done)
    else:
        yield lambda done: None


def upload(put: Any, first: messages.PutRequest, array: Array | None, progress: Progress, **options: Any) -> Any:
    failures: list[Exception] = []  # of `progress`, which runs on gRPC's thread

    def requests() -> Iterator[messages.PutRequest]:
        yield first
        done = 0
        for chunk in chunks_of([array] if array is not None and array.size else []):
            try:
                report(done := done + len(chunk))
            except Exception as error:
                failures.append(error)
                return  # short of its last bytes, so the server keeps none
            yield messages.PutRequest(data=chunk.tobytes())

    with _reporting(progress, first.parameter.name, 0 if array is None else array.nbytes) as report:
        call = put.future(requests(), **options)
        finish(call)
    if failures:
        raise failures.pop()
    return call.result().info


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


def download(get: Any, request: messages.GetRequest, progress: Progress, **options: Any) -> Array:
    call = get(request, **options)
    replies = _read_ahead(call)
    try:
        info = next(replies).info
        try:
            array = np.empty(tuple(info.shape), dtype_of(info.dtype))
        except MemoryError:
            raise TooLarge(
                f"the client has no memory for {quoted(info.parameter.name)}, {tuple(info.shape)}."
            ) from None
        assembly, done = Assembly([array]), 0
        with _reporting(progress, info.parameter.name, array.nbytes) as report:
            for reply in replies:
                assembly.feed(data := reply.data)
                report(done := done + len(data))
    finally:
        call.cancel()
        replies.close()
    if done < array.nbytes:
        raise LossdError(f"the download ended after {done} of {array.nbytes} bytes.")
    return array
