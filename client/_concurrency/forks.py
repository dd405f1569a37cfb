"""All that the SDK does about a fork: the order of its hooks, telling a child from its parent, and resting gRPC.

A child that is forked while another thread waits inside gRPC inherits that thread's state, and aborts or hangs at
random when it makes a call. Every open RPC has such a thread, even an idle stream. If gRPC is at work, as when it
opens a connection, the child can crash without making one. So a fork holds new RPCs back, and waits for those open.
"""

import contextlib
import enum
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from lossd.protos.errors import LossdError, Overloaded

_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.001
_GATE_SECONDS = 0.01


class Hook(enum.IntEnum):
    """Hooks run in this order after a fork, and in the reverse order before it."""

    SIGNALS = enum.auto()
    TIMERS = enum.auto()
    RPCS = enum.auto()
    REGIONS = enum.auto()  # so that it sees the results that arrive while RPCS waits
    SOCKETS = enum.auto()


_before: dict[Hook, Callable[[], object]] = {}
_in_parent: dict[Hook, Callable[[], object]] = {}
_in_child: dict[Hook, Callable[[], object]] = {}


def at_fork(
    hook: Hook,
    *,
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object],
) -> None:
    _before[hook], _in_parent[hook], _in_child[hook] = before, in_parent, in_child


def _run(hooks: dict[Hook, Callable[[], object]], *, reverse: bool = False) -> None:
    """Each runs even if another raises."""
    with contextlib.ExitStack() as stack:
        for hook in sorted(hooks, reverse=not reverse):
            stack.callback(hooks[hook])


os.register_at_fork(
    before=lambda: _run(_before, reverse=True),
    after_in_parent=lambda: _run(_in_parent),
    after_in_child=lambda: _run(_in_child),
)


class Origin:
    """The process in which something was made."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def is_here(self) -> bool:
        return self._pid == os.getpid()


class ForkUnderWay(Overloaded):
    """Nothing was sent, so the call is tried again as for a full server. Callers never see it."""


class StreamOwner(Protocol):
    def leave_streams(self) -> None:
        """Send no more calls on those that are open."""


_stream_owners: weakref.WeakSet[StreamOwner] = weakref.WeakSet()
_open: set["OpenRpc"] = set()
_gate = threading.RLock()  # which a fork holds
_forked_during_a_call = False


class OpenRpc:
    """Made before an RPC starts. `hasten` asks it to end, and tells whether it is about to."""

    def __init__(self, hasten: Callable[[], bool] = lambda: False) -> None:
        self._hasten, self._is_ending = hasten, False
        self.has_outlasted_a_fork = False
        _open.add(self)

    def is_worth_waiting_for(self) -> bool:
        """A long call delays only the first of several forks."""
        self._is_ending = self._is_ending or self._hasten()
        return self._is_ending or not self.has_outlasted_a_fork

    def close(self) -> None:
        _open.discard(self)


@contextlib.contextmanager
def between_forks() -> Iterator[None]:
    """The block counts as an open RPC. During a fork this raises, since to wait could outlast a deadline."""
    if not _gate.acquire(timeout=_GATE_SECONDS):
        raise ForkUnderWay("the process is forking.")
    try:
        rpc = OpenRpc()
    finally:
        _gate.release()
    with contextlib.closing(rpc):
        yield


def register(owner: StreamOwner) -> None:
    """Raises if this process cannot use gRPC."""
    if _forked_during_a_call:
        raise LossdError(
            "this process was forked while its parent had a long call in flight, which leaves gRPC unusable in it. "
            "Fork between calls, or start processes with multiprocessing's 'spawn' method."
        )
    with _gate:
        _stream_owners.add(owner)


def _rest_rpcs() -> None:
    _gate.acquire()
    ends = time.monotonic() + _PATIENCE_SECONDS
    while [rpc for rpc in _open.copy() if rpc.is_worth_waiting_for()] and time.monotonic() < ends:
        for owner in _stream_owners:
            owner.leave_streams()
        time.sleep(_POLL_SECONDS)
    for rpc in _open.copy():
        rpc.has_outlasted_a_fork = True


def _forget_rpcs() -> None:
    global _forked_during_a_call
    _forked_during_a_call |= bool(_open)
    _open.clear()
    _stream_owners.clear()
    _gate.release()


at_fork(Hook.RPCS, before=_rest_rpcs, in_parent=_gate.release, in_child=_forget_rpcs)
