"""Postpones signal handlers while the main thread is inside the SDK.

Python runs a handler between any two bytecodes. One that raises there leaves locks held, gRPC's and `threading`'s among
them, and one that calls the client waits for a lock that its own thread holds. So inside `uninterrupted()` signals are
only recorded, and their handlers run in `wait`, `receive` and `sleep`, or when the outermost block ends.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at several microseconds a call
import contextlib
import functools
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from .forks import Hook, at_fork

type _Handler = Callable[[int, FrameType | None], object]

# PyTorch's DataLoader has a handler for SIGCHLD, which raises if a worker has died.
_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGCHLD"
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES]
_POLL_SECONDS = 0.02


class BrokenOff(BaseException):
    """A wait has been given up, so that the block can put things in order before the handlers run."""


class _Signal(NamedTuple):
    handler: _Handler
    number: int
    frame: FrameType | None
    arrived: float


class _Deferral:
    """The state of an outermost block. Outside one its proxies pass signals on, so one left behind does no harm."""

    def __init__(self) -> None:
        self.grace = 0.0
        self.breaks_off = False
        self.held = 0  # of the pending signals, those that have broken off a wait and now wait for the block's end
        self.pending: list[_Signal] = []
        self._proxies: dict[int, functools.partial[None]] = {}

    def install(self) -> None:
        for number in _NUMBERS:
            if callable(handler := _signal.getsignal(number)) and handler is not self._proxies.get(number):
                self._proxies[number] = proxy = functools.partial(_on_signal, handler)
                _signal.signal(number, proxy)

    def uninstall(self) -> None:
        for number, proxy in self._proxies.items():
            if _signal.getsignal(number) is proxy:  # or the program has set another since
                _signal.signal(number, proxy.args[0])

    def is_due(self) -> bool:
        """A second signal cuts the grace short, but not SIGCHLD: the same Ctrl-C may have ended a child."""
        if self.held:
            return any(each.number != signal.SIGCHLD for each in self.pending[self.held :])
        repeated = sum(each.number != signal.SIGCHLD for each in self.pending) > 1
        return repeated or time.monotonic() >= self.pending[0].arrived + self.grace

    def run_handlers(self) -> None:
        self.held = 0
        try:
            while self.pending:
                handler, number, frame, _ = self.pending.pop(0)
                handler(number, frame)
        finally:
            if self.pending:
                self.run_handlers()


# Python runs handlers only at calls and loops, so none lands between an assignment to this and its `try`.
_active: _Deferral | None = None


def _on_signal(handler: _Handler, number: int, frame: FrameType | None) -> None:
    if _active:
        _active.pending.append(_Signal(handler, number, frame, time.monotonic()))
    else:
        handler(number, frame)


def on_main_thread() -> bool:
    """The only one on which handlers run."""
    return threading.get_ident() == threading.main_thread().ident


class uninterrupted:  # noqa: N801  # a class, since handlers could land in the frames of a generator's wrapper
    """A block in which signal handlers run only in `wait`, `receive` and `sleep`. Blocks may nest.

    With `grace`, those too keep a signal back, until it has waited that many seconds or a second one comes.
    """

    _deferral: _Deferral | None = None
    _outer_grace: float | None = None  # None for the outermost block

    def __init__(self, grace: float = 0.0) -> None:
        self._grace = grace

    def __enter__(self) -> None:
        global _active
        if not on_main_thread():
            return
        if _active:
            self._deferral, self._outer_grace = _active, _active.grace
            _active.grace = max(_active.grace, self._grace)
            return
        self._deferral = deferral = _Deferral()
        deferral.grace = self._grace
        try:
            deferral.install()
            _active = deferral
        except BaseException:
            deferral.uninstall()
            raise

    def __exit__(self, *exception: object) -> None:
        global _active
        if not (deferral := self._deferral):
            return
        if self._outer_grace is not None:
            deferral.grace = self._outer_grace
            return
        try:
            _active = None
            deferral.uninstall()
        except BaseException:  # from a handler, half way through
            deferral.uninstall()
            raise
        finally:
            deferral.run_handlers()


@contextlib.contextmanager
def breaking_off() -> Iterator[None]:
    """Inside `uninterrupted`, makes a wait raise BrokenOff where it would run handlers.

    They then run when the outermost block ends, or in a wait if one more signal comes.
    """
    deferral = _active if _active and on_main_thread() else _Deferral()
    deferral.breaks_off = True
    try:
        yield
    finally:
        deferral.breaks_off = False


def _run_due_handlers() -> None:
    """The caller must hold no lock. They run as outside any block, so they may call the client and be interrupted."""
    global _active
    if (deferral := _active) and deferral.pending and on_main_thread() and deferral.is_due():
        if deferral.breaks_off and not deferral.held:
            deferral.held = len(deferral.pending)
            raise BrokenOff
        try:
            _active = None
            deferral.run_handlers()
        finally:
            _active = deferral
            deferral.install()  # a handler may have set another


def _longest_poll() -> float:
    return _POLL_SECONDS if _active and on_main_thread() else threading.TIMEOUT_MAX / 2


def wait(poll: Callable[[float], object], seconds: float = math.inf) -> bool:
    """Wait for something for up to `seconds`, run handlers meanwhile, and tell whether it came.

    `poll(timeout)` waits for it at most that long, and is true once it has come, as `threading.Event.wait` is.
    """
    ends, longest = time.monotonic() + seconds, _longest_poll()
    while True:
        _run_due_handlers()
        left = ends - time.monotonic()
        if poll(max(0, min(left, longest))):
            return True
        if not left > longest:
            return False


def receive[Item](items: queue.SimpleQueue[Item]) -> Item:
    """`items.get()`, running handlers meanwhile."""
    while True:
        _run_due_handlers()
        try:
            return items.get(timeout=_longest_poll())
        except queue.Empty:
            continue


def sleep(seconds: float) -> None:
    wait(time.sleep, seconds)


def _in_child() -> None:
    """The child may never leave the block, and the pending signals were its parent's."""
    global _active
    if deferral := _active:
        deferral.pending.clear()
        _active = None
        deferral.uninstall()


at_fork(Hook.SIGNALS, in_child=_in_child)
