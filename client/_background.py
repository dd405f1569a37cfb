"""Non-blocking calls that do not use the stream. They are few or long, so each gets a thread."""

import array
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from lossd.protos.errors import InvalidArgument

from ._arrays import as_array
from ._concurrency.future import CallFuture, failed
from ._concurrency.signals import uninterrupted, wait
from ._concurrency.timers import DeliveryThread
from ._handles import Handle


class BackgroundCall(threading.Thread):
    def __init__(self, call: Callable[[], None], earlier: Iterable["BackgroundCall"]) -> None:
        super().__init__(name="lossd-call", daemon=True)
        self._call, self._earlier, self.turn_is_over = call, list(earlier), threading.Event()

    def run(self) -> None:
        try:
            while self._earlier:
                self._earlier.pop().has_had_its_turn(None)
            self._call()
        finally:
            del self._call
            self.turn_is_over.set()

    def has_had_its_turn(self, timeout: float | None) -> bool:
        return not self.is_alive() or self.turn_is_over.wait(timeout)  # after a fork it is not alive


def end_turn(thread: threading.Thread | None = None) -> None:
    """If this thread, or that one, is a background call's, let the later calls on its handles begin."""
    if isinstance(thread := thread or threading.current_thread(), BackgroundCall):
        thread.turn_is_over.set()


_last: weakref.WeakKeyDictionary[Handle, BackgroundCall] = weakref.WeakKeyDictionary()


def start_in_background[Result](call: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
    """It cannot be cancelled. Calls on one trainable handle run in the order in which they were made."""
    try:
        arguments, keywords = _snapshot(arguments), _snapshot(keywords)
    except InvalidArgument as error:
        return failed(error)
    future: CallFuture[Result] = CallFuture()
    future.set_running_or_notify_cancel()
    handles = list(_trainable([arguments, keywords]))

    def run() -> None:
        try:
            future.set_result(call(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)

    with uninterrupted():
        thread = BackgroundCall(run, [_last[handle] for handle in handles if handle in _last])
        thread.start()
        _last.update(dict.fromkeys(handles, thread))
    return future


def wait_for_background_calls(handles: Iterable[Handle]) -> None:
    """So that a blocking call takes its place in that order. A future's callback cannot: they may be waiting for it."""
    if _last and not isinstance(threading.current_thread(), BackgroundCall | DeliveryThread):
        for thread in filter(None, map(_last.get, handles)):
            with uninterrupted():
                wait(thread.has_had_its_turn)


def _snapshot(value: Any) -> Any:
    """What the caller can no longer change."""
    if isinstance(value, str | bytes | range | np.generic):
        return value
    if isinstance(value, array.array | memoryview) or hasattr(value, "__dlpack__") or hasattr(value, "__array__"):
        return as_array("a tensor", value, "numeric").copy()
    if isinstance(value, Mapping):
        return {key: _snapshot(each) for key, each in value.items()}
    if isinstance(value, tuple):  # which embedding_bags tells from a list
        return tuple(map(_snapshot, value))
    return list(map(_snapshot, value)) if isinstance(value, Iterable) else value


def _trainable(snapshot: Any) -> Iterator[Handle]:
    if isinstance(snapshot, Handle) and snapshot.trainable:
        yield snapshot
    elif isinstance(snapshot, dict):
        yield from _trainable([*snapshot, *snapshot.values()])
    elif isinstance(snapshot, list | tuple):
        for each in snapshot:
            yield from _trainable(each)
