"""Real servers, started as users start them."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import platformdirs
from prometheus_client.parser import text_string_to_metric_families

FIND_SUPPORT = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
_WARNINGS = "-Werror", "-Wignore:This process:DeprecationWarning"  # but that of a fork beside threads
CACHE = platformdirs.user_cache_dir()  # for a server with another home, which would compile its kernels anew


def clean_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("LOSSD_")} | variables


def http_get(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


class Server:
    """`lossd serve` on a free loopback port, or on a Unix socket. It is ready inside a `with` block.

    `prelude` is Python source that runs in the server's process first. `backend` is an expression there, for a function
    that takes the device's back end and gives the one to use.
    """

    def __init__(self, *flags, unix=False, prelude="", backend=None, env=None, wrapper=()):
        self._folder = tempfile.TemporaryDirectory(prefix="lossd-test-")
        self._log = Path(self._folder.name, "log")
        listen = f"unix:{self._folder.name}/socket" if unix else "127.0.0.1:0"
        program = f"{prelude}\nfrom lossd.cli.__main__ import main\nmain({backend})"
        defaults = {"LOSSD_LISTEN": listen, "LOSSD_METRICS": "127.0.0.1:0", "LOSSD_DEVICE": "cpu"}
        defaults["XDG_STATE_HOME"] = self._folder.name
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-P", "-c", program, "serve", *map(str, flags)],
                stdout=subprocess.PIPE,
                stderr=log,
                env=clean_environment(**defaults | (env or {})),
            )

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            line = self.process.stdout.readline()
            assert line, f"the server did not start:\n{self.log()}"
            on_failure.pop_all()
        ready = json.loads(line)
        self.address, self.metrics_address = ready["listen"], ready["metrics"]
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.process.kill()
        self.process.stdout.close()
        self.process.wait()
        self._folder.cleanup()

    def exit_status(self):
        return self.process.wait(60)

    def log(self):
        return self._log.read_text()

    def events(self, **fields):
        """The lines of a JSON log that have these fields."""
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if fields.items() <= line.items()]

    def metrics_page(self):
        status, page = http_get(self.metrics_address, "/metrics")
        assert status == 200
        return page

    def wait_until_idle(self):
        eventually(lambda: self.metric("lossd_in_flight_bytes") == 0)

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics_page())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def _start_python(source, *arguments, env=None):
    """A user's script, with warnings as errors. It may import from `support`."""
    return subprocess.Popen(
        [sys.executable, "-P", *_WARNINGS, "-c", FIND_SUPPORT + textwrap.dedent(source), *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=clean_environment(**env or {}),
        start_new_session=True,
    )


@contextlib.contextmanager
def running_python(source, *arguments, env=None):
    """The script's process, which is killed after the block with any children that it forked."""
    with _start_python(source, *arguments, env=env) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_python(source, *arguments, env=None):
    """What the script prints. It must end by itself, with status 0 and no Python error or warning."""
    with running_python(source, *arguments, env=env) as process:
        output, errors = process.communicate(timeout=90)
    assert process.returncode == 0, errors
    assert not re.search("Traceback|Exception|Warning", errors), errors
    return output


def eventually(condition, seconds=30):
    """Wait until `condition()` holds. The limit only keeps a failure from hanging."""
    ends = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < ends, "the condition never held"
        time.sleep(0.02)


def free_address():
    """A loopback port that was free a moment ago, for when a test must know it before the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"
