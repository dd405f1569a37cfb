"""Real servers that are the shards of one set."""

import contextlib
import tempfile

from .servers import Server


class ShardSet:
    """They start side by side, and share a state folder. Inside a `with` block it can stand in for a Server."""

    def __init__(self, count, *flags, own_flags=None, **options):
        self._stack = contextlib.ExitStack()
        self.state_dir = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="lossd-test-"))
        self._count, self._flags, self._options = count, flags, options
        self._own_flags = own_flags or {}  # by index
        self.servers = [self._start(index) for index in range(count)]

    def _start(self, index, *flags):
        own = "--shard", f"{index}/{self._count}", "--state-dir", self.state_dir
        server = Server(*own, *self._flags, *self._own_flags.get(index, ()), *flags, **self._options)
        self._stack.callback(server.close)
        return server

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._stack.close)
            self.addresses = [server.__enter__().address for server in self.servers]
            on_failure.pop_all()
        self.address = "shards=" + ",".join(self.addresses)
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def kill(self, index):
        self.servers[index].process.kill()
        self.servers[index].exit_status()

    def stop(self, index):
        self.servers[index].process.terminate()
        assert self.servers[index].exit_status() == 0

    def restart(self, index):
        """One that has ended, at its old address."""
        self.servers[index] = self._start(index, "--listen", self.addresses[index]).__enter__()

    def metric(self, name, **labels):
        return sum(server.metric(name, **labels) for server in self.servers)

    def wait_until_idle(self):
        for server in self.servers:
            server.wait_until_idle()
