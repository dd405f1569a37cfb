"""A process's connections to one server, and the calls in flight on them."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from ..protos.addresses import grpc_target, unix_path
from ..protos.errors import Cancelled, DeadlineExceeded, LossdError, from_rpc
from ..protos.lossd_pb2_grpc import LossServiceStub
from ..protos.pool import Pool, private_block
from ._forks import OpenRpc, check_usable
from ._regions import Session
from ._stream import Stream
from ._timers import later

_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or the two channels would share one connection
    ("grpc.enable_retries", 0),  # the SDK retries by itself
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_SESSION_RETRY_SECONDS = 1.0


class Pending(Protocol):
    deadline: float

    def expire(self) -> None: ...

    def fail(self, error: LossdError) -> None: ...


class Transport:
    """Large calls have a connection of their own, so that small ones do not wait behind their bytes."""

    def __init__(self, address: str, server: object = None) -> None:
        check_usable()
        self.address, self.pid = address, os.getpid()
        self._server = server  # a private one lives as long as any call to it
        self._path = unix_path(address)
        self._channels = [grpc.insecure_channel(grpc_target(address), _GRPC_OPTIONS) for _ in range(2)]
        self._streams: list[Stream | None] = [None, None]
        self.stub = LossServiceStub(self._channels[0])
        self.pool = Pool(private_block, later)
        self.ids = itertools.count(1)

        self._lock, self._session_lock = threading.Lock(), threading.Lock()
        self._session: Session | None = None
        self._next_session = 0.0
        self._pending: set[Pending] = set()
        self._alarm = math.inf
        self._closed = False

    def stream(self, *, large: bool) -> Stream:
        with self._lock:
            self.check_open()
            stream = self._streams[large]
            if stream is None or stream.is_retired():
                stream = self._streams[large] = Stream(self._channels[large], self.address)
            return stream

    def session(self, seconds_left: float, *, verify: bool) -> Session | None:
        """None where there is no shared memory. Without `verify` its server may have gone."""
        if self._path is None or (self._session and not verify) or seconds_left <= 0:
            return self._session
        with self._session_lock:
            if (session := self._session) and not session.is_open():
                self._session = None
            if self._session is None and not self._closed and time.monotonic() > self._next_session:
                try:
                    self._session = Session(self._path, seconds_left)
                except OSError:
                    self._next_session = time.monotonic() + _SESSION_RETRY_SECONDS
            return self._session

    def invoke(self, method: Callable[..., Any], request: object, seconds: float) -> Any:
        """Call one of `stub`'s methods, with its errors translated."""
        if seconds <= 0:
            raise DeadlineExceeded("the call's timeout left it no time.")
        rpc, reply = OpenRpc(), None
        try:
            reply = method(request, timeout=seconds)
        except grpc.RpcError as error:
            raise from_rpc(error, self.address) from None
        except ValueError:  # how gRPC says that another thread has closed the channel
            self.check_open()
            raise
        finally:
            if isinstance(reply, grpc.Future):
                reply.add_done_callback(lambda _: rpc.close())
            else:
                rpc.close()
        return reply

    def check_open(self) -> None:
        if self._closed:
            raise Cancelled("the client is closed.")

    def watch(self, call: Pending) -> None:
        """Expire the call at its deadline, unless it is forgotten first."""
        with self._lock:
            self.check_open()
            self._pending.add(call)
            self._set_alarm(call.deadline)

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
            call.expire()

    def close(self) -> None:
        with self._lock:
            self._closed, pending = True, list(self._pending)
        for call in pending:
            call.fail(Cancelled("the client was closed during the call."))
        for channel in self._channels:
            channel.close()
        session, self._session = self._session, None
        if session:
            session.close()
        self.pool.close()
