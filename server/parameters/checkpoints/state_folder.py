"""Where checkpoints lie on disk, and which server may write them. Nothing here needs a server."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from lossd.protos.errors import StorageError

from .format import Origin, Reader
from .tensor_files import UNFINISHED, flush_folder

_LONGEST_ENCODED = 200  # of a name in a path, where file systems take 255
_SHORTENED = "+"  # which percent-encoding never leaves
_LOCK_ATTEMPTS = 5
_RUN, _SUFFIX = "run-", ".safetensors"


def file_name(name: str) -> str:
    """A part of a path that stays in its folder and fits there, whatever the name."""
    encoded = quote(name, safe="", errors="surrogateescape").replace(".", "%2E")
    if len(encoded) <= _LONGEST_ENCODED:
        return encoded
    return encoded[:150] + _SHORTENED + hashlib.sha256(encoded.encode()).hexdigest()[:32]


class Stored(NamedTuple):
    run: str
    name: str
    path: Path
    nbytes: int
    saved: float  # in seconds since 1970


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.server_file = path, path / f"server{_SUFFIX}"

    def of_run(self, run: str) -> Path:
        return self.path / (_RUN + file_name(run))

    def checkpoint(self, run: str, name: str) -> Path:
        return self.of_run(run) / (file_name(name) + _SUFFIX)

    def files(self, run: str | None = None) -> list[Path]:
        """Those of one run or of all, even if no name leads to them."""
        folders = self.path.glob(f"{_RUN}*") if run is None else [self.of_run(run)]
        return sorted(path for folder in folders for path in folder.glob(f"*{_SUFFIX}"))

    def checkpoints(self, run: str | None = None) -> list[Stored]:
        """Those of one run or of all, the oldest first."""
        found: list[Stored] = []
        for path in self.files(run):
            with contextlib.suppress(FileNotFoundError, StorageError):  # it was deleted meanwhile, or has lost its name
                found += self._identify(path, run)
        return sorted(found, key=lambda each: (each.saved, each.run, each.name))

    def _identify(self, path: Path, run: str | None) -> Iterator[Stored]:
        origin = Origin()
        if _SHORTENED in path.stem or (run is None and _SHORTENED in path.parent.name):
            with Reader(path, str(path)) as reader:
                origin = reader.origin
        runs = [unquote(path.parent.name.removeprefix(_RUN)), origin.run or ""] if run is None else [run]
        for names in set(itertools.product(runs, [unquote(path.stem), origin.name or ""])):
            if self.checkpoint(*names) == path:
                facts = path.stat()
                yield Stored(*names, path, facts.st_size, facts.st_mtime)


class Claim:
    """A server's sole right to write in a folder. Making one raises BlockingIOError if another server has it.

    Closing it removes the folders that it made, unless something was saved in them.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "lock"
        self._made: list[Path] = []  # the innermost first
        if not any(self._lock() for _ in range(_LOCK_ATTEMPTS)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        for leftover in folder.glob(f"*{UNFINISHED}"):  # of a server that was killed
            leftover.unlink()

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):
            self._path.unlink()
            for folder in self._made:
                folder.rmdir()

    def _lock(self) -> bool:
        """False if another server has just removed the file or its folder."""
        missing = [folder for folder in self._path.parents if not folder.exists()]
        self._made = max(self._made, missing, key=len)
        with contextlib.ExitStack() as on_failure:
            try:
                for folder in reversed(missing):
                    folder.mkdir(mode=0o700, exist_ok=True)
                    flush_folder(folder.parent)
                self._file = on_failure.enter_context(self._path.open("ab"))
            except FileNotFoundError:
                return False
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(self._file.fileno()).st_nlink:
                return False
            on_failure.pop_all()
        return True
