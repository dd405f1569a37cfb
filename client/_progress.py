"""The progress bar of a long transfer."""

import contextlib
import threading
from typing import Any

from lossd.protos.errors import quoted

from ._checks import checked_flag
from ._transports.base import Progress

_LONG_BYTES = 256 * 1024**2


def reporting(progress: Progress | bool, name: str) -> contextlib.AbstractContextManager[Progress]:
    """The callback that a call's `progress` argument stands for."""
    if callable(progress):
        return contextlib.nullcontext(progress)
    if checked_flag("progress", progress):
        return contextlib.closing(_Bar(name))
    return contextlib.nullcontext(lambda done, total: None)


class _Bar:
    """Appears with the first report, which may come from any thread, even after the call has been interrupted."""

    def __init__(self, name: str) -> None:
        self._name, self._lock, self._closed = name, threading.Lock(), False
        self._display: Any = None

    def __call__(self, done: int, total: int) -> None:
        with self._lock:
            if total >= _LONG_BYTES and not self._closed:
                self._display = self._display or _show(self._name, total)
                self._display.update(self._display.task_ids[0], completed=done)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._display:
                self._display.stop()


def _show(name: str, total: int) -> Any:
    from rich import console, markup, progress

    screen = console.Console(stderr=True)
    columns = "{task.description}", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    display = progress.Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal)
    display.add_task(markup.escape(quoted(name)), total=total)
    display.start()
    return display
