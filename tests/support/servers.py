"""Real servers, started as users start them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


def clean_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("LOSSD_")} | variables


class Server:
    """`lossd serve` on a free loopback port, or on a Unix socket. It is ready inside a `with` block.

    `prelude` is Python source that runs in the server's process first, which is how a test plants a fault.
    """

    def __init__(self, *flags, unix=False, prelude="", env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="lossd-test-")
        self._log = Path(self._folder.name, "log")
        listen = f"unix:{self._folder.name}/socket" if unix else "127.0.0.1:0"
        program = f"{prelude}\nfrom lossd.cli import app\napp(prog_name='lossd')"
        defaults = ["--listen", listen, "--metrics", "127.0.0.1:0", "--device", "cpu"]  # later flags win
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, "serve", *defaults, *map(str, flags)],
                stdout=subprocess.PIPE,
                stderr=log,
                env=clean_environment(**env or {}),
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
        self.process.communicate()
        self._folder.cleanup()

    def log(self):
        return self._log.read_text()

    def metrics_page(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.metrics_address}/metrics") as page:
            return page.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics_page())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def eventually(condition, seconds=30):
    """Wait until `condition()` holds. The limit only keeps a failure from hanging."""
    ends = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < ends, "the condition never held"
        time.sleep(0.02)
