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
from collections.abc import Mapping, Sequence
from typing import IO, Self

from lossd.protos.errors import Unavailable

from ._checks import checked_flag
from ._concurrency.forks import Origin
from ._environment import File, callers_gpu, chosen_state_dir

_log = logging.getLogger("lossd.server")

_STOP_SECONDS = 2.0
_LONGEST_TEMP_FOLDER = 75  # a socket's whole path has room for about 100 bytes
_NOT_INHERITED = "LOSSD_NAME", "LOSSD_SHARD", "LOSSD_TLS_", "LOSSD_TOKEN", "LOSSD_INSECURE", "LOSSD_LOG_FORMAT"


class ChildServer:
    """A ready `lossd serve` that ends with this object or process. It listens on `host`, or else on a Unix socket.

    The server gets `variables` beside those of this process, and inherits the open `files`.
    """

    def __init__(
        self,
        flags: Sequence[str],
        *,
        host: str | None = None,
        variables: Mapping[str, str] = {},
        files: Sequence[int] = (),
    ) -> None:
        folder = None if host else _socket_folder()
        own = "--listen", f"{host}:0" if host else f"unix:{folder}/socket", "--private-to", str(os.getpid())
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lossd.cli", "serve", "--log-level", "warning", *own, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=files,
            env={**inherited, **variables},
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C in a notebook or a debugger must not end it
        )
        self._origin = Origin()
        self.close = weakref.finalize(self, _stop, process, folder, self._origin)
        assert process.stdout
        try:
            ready = _wait_until_ready(process.stdout)
        except BaseException:
            process.kill()
            self.close()
            process.stdout.close()
            raise
        self.address, self.metrics_address = str(ready["listen"]), ready["metrics"]
        threading.Thread(target=_relay, args=[process.stdout], name="lossd-log", daemon=True).start()

    def release(self) -> None:
        """Instead of `close`: it serves on until its last client has left, even if this process ends."""
        if self._origin.is_here() and self.close.detach():
            _say(self._process, "release")
            threading.Thread(target=self._process.wait, name="lossd-reaper", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PrivateServer(ChildServer):
    """A ready server on a Unix socket that only this user can reach. It ends with this object or process.

    It takes its settings from the LOSSD_* variables, apart from its addresses, security and name. With `metrics` it
    exports them on a free loopback port, `metrics_address`. Its log goes to the logger "lossd.server".
    Checkpoints go to `state_dir`, or LOSSD_STATE_DIR, or else "lossd-checkpoints" in the working directory.
    With `shard`, such as "0/2", it is one of that many shards on this host.
    """

    def __init__(self, *, metrics: bool = False, state_dir: File | None = None, shard: str | None = None) -> None:
        flags = [
            *("--metrics", "127.0.0.1:0" if checked_flag("metrics", metrics) else "off"),
            *("--state-dir", str(chosen_state_dir(state_dir))),
            *("--default-gpu", str(callers_gpu())),
            *(() if shard is None else ("--shard", str(shard), "--per-host", str(shard).rpartition("/")[2])),
        ]
        super().__init__(flags)


def _socket_folder() -> str:
    too_deep = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_FOLDER
    return tempfile.mkdtemp(prefix="lossd-", dir="/tmp" if too_deep else None)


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


def _say(process: "subprocess.Popen[str]", last_word: str) -> None:
    """Closing the pipe would not do, since a fork may hold it too."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(f"{last_word}\n")


def _stop(process: "subprocess.Popen[str]", folder: str | None, origin: Origin) -> None:
    assert process.stdin
    if not origin.is_here():
        process.poll()  # finds that it is no child of this fork, and so gives no warning that it still runs
        process.stdin.close()
        return
    _say(process, "stop")
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
