"""Servers whose work a test can hold up, watch and break. This is all that tests know of a server's insides."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import pytest

from lossd.client import connect

from .problems import problem
from .servers import FIND_SUPPORT, Server, eventually

# A request with this many rows meets a fault: in its kernel, while its batch is put together, or in its plan.
ROWS_THAT_FAIL_TO_RUN, ROWS_THAT_FAIL_TO_JOIN, ROWS_THAT_FAIL_TO_PLAN = 113, 117, 119

MEMORY_LIMIT = 64 * 2**20


def plant(folder):
    """Runs in the server's process."""
    from lossd.server.kernels import Launch
    from lossd.server.kernels.cpu import CpuBackend
    from lossd.server.ops.loss.rows import Rows

    warm_up, run, key, cut_rows = CpuBackend.__init__, CpuBackend.run, Launch.key, Rows.__init__

    def pass_gate():
        while Path(folder, "shut").exists():
            time.sleep(0.002)

    def gated_warm_up(self, *arguments):
        pass_gate()
        warm_up(self, *arguments)

    def gated_run(self, launches):
        rows = [launch.rows for launch in launches]
        with Path(folder, "batches").open("a") as batches:
            batches.write(f"{rows}\n")
        pass_gate()
        if ROWS_THAT_FAIL_TO_RUN in rows:
            raise RuntimeError("a planted fault")
        run(self, launches)

    def faulty_key(self):
        if self.rows == ROWS_THAT_FAIL_TO_JOIN:
            raise RuntimeError("a planted fault")
        return key(self)

    def faulty_rows(self, spec, *arguments):
        if spec.shape[0] == ROWS_THAT_FAIL_TO_PLAN:
            raise RuntimeError("a planted fault")
        cut_rows(self, spec, *arguments)

    Rows.__init__ = faulty_rows
    CpuBackend.__init__, CpuBackend.run, Launch.key = gated_warm_up, gated_run, faulty_key
    CpuBackend.inline_bytes = -1  # or a small call would wait at the gate on the event loop


class GatedServer(Server):
    """Has one compute thread, which stops before each batch, and before warming up, while the gate is shut."""

    def __init__(self, *flags, shut=False, **options):
        self._controls = tempfile.TemporaryDirectory(prefix="lossd-gate-")
        self._shut, self._batches = Path(self._controls.name, "shut"), Path(self._controls.name, "batches")
        self.forget_batches()
        if shut:
            self.shut()
        prelude = f"{FIND_SUPPORT}from support.gates import plant; plant({self._controls.name!r})"
        super().__init__("--threads", 1, "--memory-limit", MEMORY_LIMIT, *flags, prelude=prelude, **options)

    def close(self):
        super().close()
        self._controls.cleanup()

    def shut(self):
        self._shut.touch()

    def open(self):
        self._shut.unlink(missing_ok=True)

    def batches(self):
        """Each batch that has reached the gate, as the rows of each of its requests."""
        return [json.loads(line) for line in self._batches.read_text().split("\n")[:-1]]

    def forget_batches(self):
        self._batches.write_text("")

    @contextlib.contextmanager
    def busy(self):
        """Inside the block calls can only queue. `batches` then lists what runs after the one in their way."""
        with connect(self.address) as client:
            self.shut()
            self.forget_batches()
            blocker = client.futures.cross_entropy(*problem(1, 2))
            eventually(self.batches)
            self.forget_batches()
            try:
                yield
            finally:
                self.open()
            blocker.result()

    def queue(self, call, *arguments, **options):
        """Make a non-blocking call to a busy server, and return its future once the server has admitted it."""
        before = self.metric("lossd_in_flight_bytes")
        future = call(*arguments, **options)
        eventually(lambda: future.done() or self.metric("lossd_in_flight_bytes") > before)
        with connect(self.address) as client:
            client.list_ops()  # answered once the event loop has finished with the call
        return future


@pytest.fixture(scope="session")
def gated_servers():
    """Each is started when a test first needs it."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(transport):
            if transport not in started:
                started[transport] = stack.enter_context(GatedServer(unix=transport == "unix"))
            return started[transport]

        yield get


@pytest.fixture
def gated(request, gated_servers):
    """An idle gated server, on TCP unless the test is marked with `on_both_transports` or `on_unix`."""
    server = gated_servers(getattr(request, "param", "tcp"))
    server.forget_batches()
    yield server
    server.open()
    server.wait_until_idle()


@pytest.fixture
def gated_client(gated):
    with connect(gated.address, timeout=60) as client:
        yield client


on_both_transports = pytest.mark.parametrize("gated", ["tcp", "unix"], indirect=True)
on_unix = pytest.mark.parametrize("gated", ["unix"], indirect=True)
