"""When a call that failed is sent again. Every call may be: none has an effect that a second sending repeats."""

import random
import time
from typing import Protocol

from lossd.client._concurrency.forks import ForkUnderWay
from lossd.protos.errors import LossdError, Overloaded, Unavailable

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.005, 0.5
_FORK_PAUSE_SECONDS = 0.01
_SECONDS_BETWEEN_OUTAGES = 2.0  # an attempt that lasted longer than this had found a server

_WARMING_UP = "backend unhealthy"  # gRPC's words when the only replicas that answer are NOT_SERVING

_jitter = random.SystemRandom()  # leaves a training script's seeded sequence alone


class Servers(Protocol):
    """Those that a call may fail to reach."""

    def patience(self) -> float:
        """The seconds for which a call goes on trying while none can be reached."""

    def resolved_since(self) -> float:
        """When all their addresses were first known."""


class Retries:
    """Of one call. Overloaded is tried again until the deadline, and Unavailable for the patience of `servers`."""

    def __init__(self, servers: Servers | None = None) -> None:
        self._servers = servers
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._last: Overloaded | Unavailable | None = None
        self._failed = self._outage_began = -_SECONDS_BETWEEN_OUTAGES

    def pause_after(self, error: LossdError) -> float | None:
        """The seconds until the next attempt, or None if the error is final."""
        if isinstance(error, ForkUnderWay):
            return _FORK_PAUSE_SECONDS
        now = time.monotonic()
        if isinstance(error, Unavailable):
            if self._has_lost_patience(error, now):
                return None
        elif not isinstance(error, Overloaded):
            return None
        self._last, self._failed = error, now
        pause, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)
        return pause * _jitter.uniform(0.5, 1.5)

    def cause_of_delay(self, timeout: float) -> LossdError | None:
        """A better error than DeadlineExceeded, if there is one."""
        if self._last and (isinstance(self._last, Overloaded) or self._in_outage()):
            return type(self._last)(f"after trying for {timeout:g} s, {self._last}").identified(self._last.request_id)
        return None

    def _has_lost_patience(self, error: Unavailable, now: float) -> bool:
        if self._servers is None:
            return True
        has_tried_all = self._failed > self._servers.resolved_since()
        if not has_tried_all or not self._in_outage() or _WARMING_UP in str(error):
            self._outage_began = now
        return has_tried_all and now - self._outage_began >= self._servers.patience()

    def _in_outage(self) -> bool:
        return isinstance(self._last, Unavailable) and time.monotonic() - self._failed < _SECONDS_BETWEEN_OUTAGES
