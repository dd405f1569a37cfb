"""Tells the server that a client which trains is alive, so that no other job's `load` undoes its work."""

import contextlib
import threading
import weakref
from collections.abc import Callable

from lossd.protos.errors import LossdError

from ._concurrency.forks import Origin

_PERIOD_SECONDS = 1.0
TIMEOUT_SECONDS = 0.5  # less than a fork waits for a call


class Heartbeat:
    """`send(leaving)` is a method, whose object this does not keep alive."""

    def __init__(self, send: Callable[[bool], None]) -> None:
        self._send, self._stopped = weakref.WeakMethod(send), threading.Event()
        self._origin: Origin | None = None  # of the thread that beats

    def start(self) -> None:
        if not (self._origin and self._origin.is_here()):
            self._origin, self._stopped = Origin(), threading.Event()
            threading.Thread(target=self._run, name="lossd-heartbeat", daemon=True).start()

    def stop(self) -> None:
        if self._origin and self._origin.is_here() and not self._stopped.is_set():
            self._stopped.set()
            self._beat(leaving=True)

    def _run(self) -> None:
        while self._beat(leaving=False) and not self._stopped.wait(_PERIOD_SECONDS):
            pass

    def _beat(self, *, leaving: bool) -> bool:
        if (send := self._send()) is None:
            return False
        with contextlib.suppress(LossdError):  # the calls that train will say what is wrong
            send(leaving)
        return True
