"""Where checkpoints lie on disk, and which server may write them. Nothing here needs a server."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from lossd.protos.errors import StorageError
from lossd.protos.parameters_pb2 import SaveInfo
from lossd.protos.saves import current, joined
from lossd.protos.shards import MOST_SHARDS, WHOLE, Shard

from .format import FileReader, Origin, Reader
from .regrouping import open_parts
from .tensor_files import UNFINISHED, flush_folder, reading

_LONGEST_ENCODED = 200  # of a name in a path, where file systems take 255
_SHORTENED = "+"  # which percent-encoding never leaves
_LOCK_ATTEMPTS = 5
_RUN, _SUFFIX, _PENDING = "run-", ".safetensors", ".pending"
_FILE = re.compile(
    r"(?P<name>[^.]+)(\.(?P<number>[0-9a-f]{16})\.(?P<index>\d{1,4})-of-(?P<count>\d{1,4}))?\.(safetensors|pending)"
)
_SERVER_FILE = re.compile(r"server(?:\.(\d{1,4})-of-(\d{1,4}))?\.safetensors")


def file_name(name: str) -> str:
    """A part of a path that stays in its folder and fits there, whatever the name."""
    encoded = quote(name, safe="", errors="surrogateescape").replace(".", "%2E")
    if len(encoded) <= _LONGEST_ENCODED:
        return encoded
    return encoded[:150] + _SHORTENED + hashlib.sha256(encoded.encode()).hexdigest()[:32]


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def server_file(self, shard: Shard) -> Path:
        """A named server's own."""
        return self.path / (f"server{_SUFFIX}" if shard == WHOLE else f"server.{shard.index}-of-{shard.count}{_SUFFIX}")

    def server_files(self) -> dict[Shard, Path]:
        matches = [(_SERVER_FILE.fullmatch(path.name), path) for path in sorted(self.path.glob("server.*"))]
        return {Shard(int(match[1] or 0), int(match[2] or 1)): path for match, path in matches if match}

    def of_run(self, run: str) -> Path:
        return self.path / (_RUN + file_name(run))

    def checkpoint(self, run: str, name: str) -> Path:
        """The file of one that a single server has saved."""
        return self.of_run(run) / (file_name(name) + _SUFFIX)

    def part(self, run: str, save: SaveInfo, shard: Shard, *, pending: bool = False) -> Path:
        """It is pending until its shard has heard that all parts are whole."""
        if save.count == 1:
            return self.checkpoint(run, save.checkpoint)
        stem = f"{file_name(save.checkpoint)}.{save.number:016x}.{shard.index}-of-{shard.count}"
        return self.of_run(run) / (stem + (_PENDING if pending else _SUFFIX))

    def find_part(self, run: str, save: SaveInfo, shard: Shard) -> Path | None:
        """Pending or not. It looks in the order in which a file is renamed."""
        return next(filter(Path.exists, [self.part(run, save, shard, pending=each) for each in (True, False)]), None)

    def open(self, run: str, save: SaveInfo, shard: Shard, label: str) -> Reader:
        """What that shard holds of it."""

        def path_of(part: Shard) -> Path:
            with reading(label):
                if path := self.find_part(run, save, part):
                    return path
            raise StorageError(
                f"{label} was saved {'by one server' if part == WHOLE else f'in {part.count} parts'}, and "
                f"{self.part(run, save, part)} is missing. Shards with a folder each load only what they saved "
                "themselves. For anything else, give them one folder, or copy the files into each."
            )

        return open_parts(path_of, save.count, shard, label)

    def files(self, run: str | None = None) -> list[Path]:
        """Those of one run or of all, even if no name leads to them."""
        folders = self.path.glob(f"{_RUN}*") if run is None else [self.of_run(run)]
        return sorted(path for folder in folders for path in folder.glob("*") if path.suffix in (_SUFFIX, _PENDING))

    def saves(self, run: str | None = None) -> dict[str, list[SaveInfo]]:
        """By run: those of one or of all, whole or not."""
        return self._saves_in(self.files(run), run)

    def saves_named(self, run: str, name: str) -> list[SaveInfo]:
        """Even if the name is a long one, and can no longer be read from the files."""
        return self._saves_in([path for _, path in self.files_of(run, name)], run, name)[run]

    def find(self, run: str, name: str) -> SaveInfo | None:
        """The save that is this checkpoint."""
        return current([self.saves_named(run, name)]).get(name)

    def files_of(self, run: str, name: str) -> list[tuple[int, Path]]:
        """Those of every save with this name, and their saves' numbers, the lowest first."""
        matches = [(_FILE.fullmatch(path.name), path) for path in self.of_run(run).glob(f"{file_name(name)}.*")]
        return sorted((int(match["number"] or "0", 16), path) for match, path in matches if match)

    def remove(self, run: str, name: str, chosen: Callable[[int], bool] = lambda number: True) -> None:
        """The saves with this name and a chosen number. Several shards may do so at once."""
        for number, path in self.files_of(run, name):
            if chosen(number):
                path.unlink(missing_ok=True)

    def commit(self, run: str, save: SaveInfo, shard: Shard) -> None:
        """Once all parts are whole: mark this shard's, and remove the earlier saves with its name."""
        try:
            self.part(run, save, shard, pending=True).rename(self.part(run, save, shard))
        except FileNotFoundError:  # which is in order if another rank has done it, or a later save has removed it
            is_outdated = any(number > save.number for number, _ in self.files_of(run, save.checkpoint))
            if not (is_outdated or self.part(run, save, shard).exists()):
                raise
        flush_folder(self.of_run(run))
        self.remove(run, save.checkpoint, lambda number: number < save.number)

    def _saves_in(self, paths: Iterable[Path], run: str | None, name: str | None = None) -> dict[str, list[SaveInfo]]:
        found: dict[str, list[SaveInfo]] = defaultdict(list)
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # it was deleted or committed meanwhile
                for its_run, save in self._identify(path, run, name):
                    found[its_run].append(save)
        return defaultdict(list, {its_run: joined([saves]) for its_run, saves in found.items()})

    def _identify(self, path: Path, run: str | None, name: str | None) -> Iterator[tuple[str, SaveInfo]]:
        if not (match := _FILE.fullmatch(path.name)):
            return
        origin, shard = Origin(), Shard(int(match["index"] or 0), int(match["count"] or 1))
        if (name is None and _SHORTENED in path.name) or (run is None and _SHORTENED in path.parent.name):
            with contextlib.suppress(StorageError), FileReader(path, str(path)) as reader:
                origin = reader.origin
        runs = [unquote(path.parent.name.removeprefix(_RUN)), origin.run or ""] if run is None else [run]
        facts, is_pending = path.stat(), path.suffix == _PENDING
        names = [unquote(match["name"]), origin.name or ""] if name is None else [name]
        for its_run, its_name in set(itertools.product(runs, names)):
            save = SaveInfo(checkpoint=its_name, number=int(match["number"] or "0", 16), count=shard.count)
            if shard.index < shard.count <= MOST_SHARDS and self.part(its_run, save, shard, pending=is_pending) == path:
                save.saved, save.is_committed = facts.st_mtime, not is_pending
                save.part_bytes[shard.index] = facts.st_size
                yield its_run, save


class Claim:
    """A shard's sole right to write its parts in a folder. Making one raises BlockingIOError if another server has it.

    Closing it removes the folders that it made, unless something was saved in them.
    """

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._path = folder / (f"lock.{shard.index}" if shard.index else "lock")
        self._made: list[Path] = []  # the innermost first
        if not any(self._lock() for _ in range(_LOCK_ATTEMPTS)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        for leftover in folder.glob(f"*{UNFINISHED}"):  # of a server that was killed, perhaps one of more shards
            writer = leftover.stem.partition(".")[2]
            if (int(writer) if writer.isdecimal() else 0) % shard.count == shard.index:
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
