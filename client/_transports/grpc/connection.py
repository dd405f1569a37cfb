"""A process's connections to its server or replicas, and the calls in flight on them."""

import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from lossd.client._concurrency.forks import Origin, between_forks, register
from lossd.client._concurrency.timers import later
from lossd.protos.addresses import CALLER, unix_path
from lossd.protos.errors import Cancelled, LossdError, Unavailable
from lossd.protos.pool import Pool, keep_chunks_on_the_heap, private_block
from lossd.protos.shards import SHARD_KEY

from .regions import SharedMemorySession
from .route import Route
from .stream import Stream

_SESSION_RETRY_SECONDS = 1.0


class Pending(Protocol):
    deadline: float

    def expire(self) -> None: ...

    def fail(self, error: LossdError) -> None: ...


class Connection:
    """Large calls have a connection of their own, so that small ones do not wait behind their bytes."""

    def __init__(self, route: Route, server: object = None) -> None:
        keep_chunks_on_the_heap()
        self.route, self.address, self.origin = route, route.name, Origin()
        self.name = secrets.token_hex(6)  # by which servers know this caller; the start of its request ids
        self._server = server  # a private one lives as long as any call to it
        self._path = unix_path(route.addresses[0])
        self._channels: list[grpc.Channel] = []
        self._stubs: dict[tuple[object, bool], Any] = {}
        # Also those that newer ones have replaced, while an RPC holds their stub.
        self._channels_in_use: weakref.WeakKeyDictionary[Any, grpc.Channel] = weakref.WeakKeyDictionary()
        self._target = ""
        self._opened_with: object = None
        self._streams: list[Stream | None] = [None, None]
        self.pool = Pool(private_block, later)
        self.ids = itertools.count(1)

        self._lock = threading.Lock()  # of the pending calls. Deadlines need it, so nothing blocks under it
        self._channel_lock, self._session_lock = threading.Lock(), threading.Lock()
        self._session: SharedMemorySession | None = None
        self._next_session = 0.0
        self._pending: set[Pending] = set()
        self._alarm = math.inf
        self._closed = False
        register(self)

    def stream(self, *, large: bool) -> Stream:
        stream = self._streams[large]
        if stream is not None and not stream.is_retired():
            return stream
        with between_forks(), self._channel_lock:
            self.check_open()
            stream = self._streams[large]
            if stream is None or stream.is_retired():
                stream = self._streams[large] = Stream(self._channel(large), self.route, self.metadata())
            return stream

    def leave_streams(self) -> None:
        self._streams = [None, None]

    def stub(self, kind: Callable[[grpc.Channel], Any], *, large: bool) -> Any:
        with self._channel_lock:
            self.check_open()
            channel = self._channel(large)
            if (kind, large) not in self._stubs:
                self._stubs[kind, large] = stub = kind(channel)
                self._channels_in_use[stub] = channel
            return self._stubs[kind, large]

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What every RPC carries."""
        shard = [(SHARD_KEY, str(self.route.shard))] if self.route.shard else []
        return (CALLER, self.name), *shard, *self.route.credentials.metadata()

    def _channel(self, large: bool) -> grpc.Channel:
        """A channel keeps its target and certificates, so others need a new one. The old one ends with its RPCs."""
        self._target = self.route.target() or self._target
        if not self._target:
            raise Unavailable(f"cannot reach lossd at {self.address}: none of the names has resolved to an address.")
        wanted = self._target, self.route.credentials.for_channels()
        if wanted != self._opened_with:
            self._channels, self._stubs, self._opened_with = [self.route.open(*wanted) for _ in range(2)], {}, wanted
        return self._channels[large]

    def session(self, seconds_left: float, *, verify: bool) -> SharedMemorySession | None:
        """None where there is no shared memory. Without `verify` its server may have gone."""
        if self._path is None or (self._session and not verify) or seconds_left <= 0:
            return self._session
        if not self._session_lock.acquire(timeout=min(seconds_left, threading.TIMEOUT_MAX)):
            return self._session
        try:
            if (session := self._session) and not session.is_open():
                self._session = None
            if self._session is None and not self._closed and time.monotonic() > self._next_session:
                try:
                    self._session = SharedMemorySession(self._path, seconds_left)
                except OSError:
                    self._next_session = time.monotonic() + _SESSION_RETRY_SECONDS
            return self._session
        finally:
            self._session_lock.release()

    def check_open(self) -> None:
        if self._closed:
            raise Cancelled("the client is closed.") from None

    def watch(self, call: Pending) -> None:
        """Expire the call at its deadline, unless it is forgotten first."""
        with self._lock:
            self.check_open()
            self._pending.add(call)
            self._set_alarm(call.deadline)

    def is_busy(self) -> bool:
        return bool(self._pending)

    def forget(self, call: Pending) -> None:
        with self._lock:
            self._pending.discard(call)

    def _set_alarm(self, deadline: float) -> None:
        """One timer, for the earliest deadline, so that most calls set none."""
        if deadline < self._alarm:
            self._alarm, ring = deadline, weakref.WeakMethod(self._ring)
            later(deadline - time.monotonic(), lambda: (method := ring()) and method())

    def _ring(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now < self._alarm:  # a timer that an earlier one replaced
                return
            expired = [call for call in self._pending if call.deadline <= now]
            self._alarm = math.inf
            self._set_alarm(min((call.deadline for call in self._pending if call.deadline > now), default=math.inf))
        for call in expired:
            later(0, call.expire)  # each by itself, since it runs a future's callbacks

    def close(self) -> None:
        with self._lock:
            self._closed, pending = True, list(self._pending)
        for call in pending:
            call.fail(Cancelled("the client was closed during the call."))
        with self._channel_lock:
            self.leave_streams()
            channels = {*self._channels, *self._channels_in_use.values()}
        for channel in channels:
            channel.close()
        session, self._session = self._session, None
        if session:
            session.close()
        self.pool.close()
