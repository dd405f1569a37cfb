"""Brings gRPC to rest for a fork, and tells a child if that failed.

A child that is forked while another thread waits inside gRPC inherits that thread's state, and aborts or
hangs at random when it makes a call. Every open RPC has such a thread, even an idle stream.
"""

import os
import threading
from collections.abc import Callable

from ..protos.errors import LossdError

_PATIENCE_SECONDS = 1.0  # for an idle stream to end, which takes one round trip

_open: set["OpenRpc"] = set()
_forked_during_a_call = False


class OpenRpc:
    """Made before an RPC starts. `hasten` asks it to end, and tells whether it is about to."""

    def __init__(self, hasten: Callable[[], bool] = lambda: False) -> None:
        self.hasten, self.ended = hasten, threading.Event()
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self.ended.set()


def check_usable() -> None:
    if _forked_during_a_call:
        raise LossdError(
            "this process was forked while its parent had a call in flight, which leaves gRPC unusable in it. "
            "Fork between calls, or start processes with multiprocessing's 'spawn' method."
        )


def _before_fork() -> None:
    for rpc in [rpc for rpc in _open.copy() if rpc.hasten()]:
        rpc.ended.wait(_PATIENCE_SECONDS)


def _in_child() -> None:
    global _forked_during_a_call
    _forked_during_a_call |= bool(_open)
    _open.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
