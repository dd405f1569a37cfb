"""Tells the server that a client which trains is alive, so that no other job's `load` undoes its work."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable

from lossd.protos.errors import LossdError

_PERIOD_SECONDS = 1.0
TIMEOUT_SECONDS = 0.5  # less than a fork waits for a call


class Heartbeat:
    """`send(leaving)` is a method, whose object this does not keep alive."""

    def __init__(self, send: Callable[[bool], None]) -> None:
        self._send, self._stopped = weakref.WeakMethod(send), threading.Event()
        self._pid: int | None = None  # of the process in which it beats

    def start(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._stopped = os.getpid(), threading.Event()
            threading.Thread(target=self._run, name="lossd-heartbeat", daemon=True).start()

    def stop(self) -> None:
        if self._pid == os.getpid() and not self._stopped.is_set():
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
