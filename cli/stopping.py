"""The signals that stop a server."""

import os
import signal


def stop_signals() -> list[signal.Signals]:
    """Not SIGHUP under nohup."""
    hears_hang_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *[signal.SIGHUP] * hears_hang_up]


def exit_on_stop_signals() -> None:
    """As their default action would, which process 1, as in a container, does not have."""
    for number in stop_signals():
        signal.signal(number, (lambda number, frame: os._exit(128 + number)) if os.getpid() == 1 else signal.SIG_DFL)
