"""The folders of the runs that a server trains, which only the other shards of its job may write to meanwhile."""

import contextlib
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lossd.protos.errors import Conflict, quoted
from lossd.server.parameters.store import Store

from .state_folder import Claim, StateFolder

_log = logging.getLogger(__name__)


class Claims:
    """A run's folder is held while a call needs it, and while the run has a trainable parameter."""

    def __init__(self, store: Store, folder: StateFolder) -> None:
        self._store, self._folder = store, folder
        self._held: dict[str, Claim] = {}
        self._calls: Counter[str] = Counter()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    @contextlib.contextmanager
    def for_writing(self, run: str) -> Iterator[Path]:
        """Raises Conflict if another server has the folder, and OSError if none can have it."""
        folder = self._folder.of_run(run)
        if run not in self._held:
            try:
                self._held[run] = Claim(folder, self._store.shard)
            except BlockingIOError:
                raise Conflict(
                    f"another server is training the run {quoted(run)} with its checkpoints in {self._folder.path}, "
                    "and each would overwrite the other's. Pass connect another run=, or use another state folder."
                ) from None
        self._calls[run] += 1
        try:
            yield folder
        finally:
            self._calls -= Counter([run])
            self.release_if_unused(run)

    @contextlib.contextmanager
    def scratch_file(self, run: str) -> Iterator[IO[bytes]]:
        """One without a name, in the run's folder. It raises as `for_writing` does."""
        with self.for_writing(run) as folder, tempfile.TemporaryFile(dir=folder) as file:
            yield file

    @contextlib.contextmanager
    def for_training(self, run: str) -> Iterator[None]:
        """For a block that adds trainable parameters. Not every job saves, so a read-only folder does not stop one."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.for_writing(run))
            except OSError as error:
                reason = error.strerror or error
                _log.warning("the run %s cannot be saved in %s: %s", quoted(run), self._folder.path, reason)
            yield

    def release_if_unused(self, run: str) -> None:
        if run in self._held and not self._calls[run] and not any(each.trainable for each in self._store.of_run(run)):
            self._held.pop(run).close()
