"""A server of the caller's own, in a child process."""

import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO, Self

from lossd.protos.errors import Unavailable

from ._checks import checked_flag
from ._concurrency.forks import Origin
from ._environment import File, callers_gpu, chosen_state_dir

_log = logging.getLogger("lossd.server")

_STOP_SECONDS = 2.0
_LONGEST_TEMP_FOLDER = 75  # a socket's whole path has room for about 100 bytes
_NOT_INHERITED = "LOSSD_NAME", "LOSSD_TLS_", "LOSSD_TOKEN", "LOSSD_INSECURE", "LOSSD_LOG_FORMAT"


class PrivateServer:
    """A ready server on a Unix socket that only this user can reach. It ends with this object or process.

    It takes its settings from the LOSSD_* variables, apart from its addresses, security and name. With `metrics` it
    exports them on a free loopback port, `metrics_address`. Its log goes to the logger "lossd.server".
    Checkpoints go to `state_dir`, or LOSSD_STATE_DIR, or else "lossd-checkpoints" in the working directory.
    """

    def __init__(self, *, metrics: bool = False, state_dir: File | None = None) -> None:
        flags = [
            *("--metrics", "127.0.0.1:0" if checked_flag("metrics", metrics) else "off"),
            *("--state-dir", str(chosen_state_dir(state_dir))),
            *("--log-level", "warning", "--default-gpu", str(callers_gpu()), "--private-to", str(os.getpid())),
        ]
        too_deep = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_FOLDER
        folder = tempfile.mkdtemp(prefix="lossd-", dir="/tmp" if too_deep else None)
        self.address = f"unix:{folder}/socket"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lossd.cli", "serve", "--listen", self.address, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)},
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C in a notebook or a debugger must not end it
        )
        self.close = weakref.finalize(self, _stop, process, folder, Origin())
        assert process.stdout
        try:
            self.metrics_address: str | None = _wait_until_ready(process.stdout)["metrics"]
        except BaseException:
            process.kill()
            self.close()
            process.stdout.close()
            raise
        threading.Thread(target=_relay, args=[process.stdout], name="lossd-log", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _wait_until_ready(output: IO[str]) -> dict[str, str | None]:
    said = []
    for line in output:
        if line.startswith('{"listen"'):
            return dict(json.loads(line))
        said.append(line)
    raise Unavailable(f"the private server did not start:\n{''.join(said).strip()}")


def _relay(output: IO[str]) -> None:
    with output:
        for line in output:
            _log.warning("%s", line.rstrip())


def _stop(process: "subprocess.Popen[str]", folder: str, origin: Origin) -> None:
    assert process.stdin
    if not origin.is_here():
        process.poll()  # finds that it is no child of this fork, and so gives no warning that it still runs
        process.stdin.close()
        return
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write("\n")  # closing would not do, since a fork may hold the pipe too
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
