"""Looks names up in the background, since getaddrinfo takes no timeout."""

import math
import threading
import time
from collections.abc import Callable

from lossd.client._concurrency.forks import Origin

_RETRY_SECONDS = 1.0  # for a name that had no address


class Resolver:
    """The addresses of one name, which `look_up` gives or raises OSError for."""

    def __init__(self, look_up: Callable[[], list[str]], refresh_seconds: float) -> None:
        self._look_up, self._refresh_seconds = look_up, refresh_seconds
        self.addresses: list[str] = []  # the last that it had
        self.has_failed = False  # at the last look-up
        self.first_ended = math.inf
        self._expires = -math.inf
        self._ended, self._origin = threading.Event(), Origin()  # of the last look-up
        self._ended.set()

    def refresh(self) -> None:
        """Start a look-up if the last is old."""
        if time.monotonic() > self._expires:
            self.start()

    def start(self) -> threading.Event:
        """Start a look-up unless one is under way in this process. The event is set when it ends."""
        if self._ended.is_set() or not self._origin.is_here():
            ended = threading.Event()
            threading.Thread(target=self._run, args=[ended], name="lossd-resolver", daemon=True).start()
            self._ended, self._origin = ended, Origin()
        return self._ended

    def _run(self, ended: threading.Event) -> None:
        try:
            self.addresses, self.has_failed = self._look_up(), False
        except OSError:
            self.has_failed = True
        finally:
            now = time.monotonic()
            self._expires = now + (_RETRY_SECONDS if self.has_failed else self._refresh_seconds)
            self.first_ended = min(self.first_ended, now)
            ended.set()
