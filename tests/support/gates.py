"""Servers with a back end that a test can hold up, watch and break."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import pytest

from lossd.client import connect

from .problems import problem
from .servers import FIND_SUPPORT, Server, eventually

MEMORY_LIMIT = 64 * 2**20


class GatedBackend:
    """Stands in front of a back end in the server's process, and takes its orders from the files in a folder."""

    inline_bytes = 0  # or a small call would wait at the gate on the event loop

    def __init__(self, folder, backend):
        self._folder, self._backend = Path(folder), backend
        self._pass_gate()

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @property
    def workers(self):
        """Which a plan asks for."""
        self._fail_if(self._orders().get("plans"))
        return self._backend.workers

    def run(self, launches):
        rows = [launch.rows for launch in launches]
        with (self._folder / "batches").open("a") as batches:
            batches.write(f"{rows}\n")
        self._pass_gate()
        self._fail_if(self._orders().get("rows") in rows)
        self._backend.run(launches)

    def _orders(self):
        return json.loads((self._folder / "faults").read_text())

    def _pass_gate(self):
        while (self._folder / "shut").exists():
            time.sleep(0.002)

    def _fail_if(self, is_ordered):
        if is_ordered:
            raise RuntimeError("a planted fault")


class GatedServer(Server):
    """Has one compute thread, which stops before each batch, and before warming up, while the gate is shut."""

    def __init__(self, *flags, shut=False, **options):
        self._controls = tempfile.TemporaryDirectory(prefix="lossd-gate-")
        self._shut, self._batches = Path(self._controls.name, "shut"), Path(self._controls.name, "batches")
        self._order_faults({})
        self.forget_batches()
        if shut:
            self.shut()
        prelude = f"{FIND_SUPPORT}from support.gates import GatedBackend"
        backend = f"lambda backend: GatedBackend({self._controls.name!r}, backend)"
        flags = "--threads", 1, "--memory-limit", MEMORY_LIMIT, *flags
        super().__init__(*flags, prelude=prelude, backend=backend, **options)

    def close(self):
        super().close()
        self._controls.cleanup()

    def shut(self):
        self._shut.touch()

    def open(self):
        self._shut.unlink(missing_ok=True)

    @contextlib.contextmanager
    def failing(self, **faults):
        """Inside the block, a launch with so many `rows` fails, or with `plans=True` the making of any new plan."""
        self._order_faults(faults)
        try:
            yield
        finally:
            self._order_faults({})

    def _order_faults(self, faults):
        (path := Path(self._controls.name, "new")).write_text(json.dumps(faults))
        path.replace(path.with_name("faults"))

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
