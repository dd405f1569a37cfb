"""The state folder, which one server has to itself, and the checkpoints in it."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

from ...protos.errors import Conflict, InvalidArgument, NotFound, StorageError, quoted
from ...protos.parameters_pb2 import CheckpointInfo
from .files import Entry, Reader, save
from .parameter import Name, Parameter
from .store import Store

_log = logging.getLogger(__name__)

_LONGEST_ESCAPED = 200  # of a name in a path, where file systems take 255
_OF_THE_SERVER = "server.safetensors"


def _percent_encoded(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape").replace(".", "%2E")


def escaped(what: str, name: str) -> str:
    """A part of a path that stays in its folder, whatever the name."""
    text = _percent_encoded(name)
    if len(text) > _LONGEST_ESCAPED:
        raise InvalidArgument(
            f"the {what} {quoted(name)} is too long for a file name: it takes {len(text)} of "
            f"{_LONGEST_ESCAPED} characters."
        )
    return text


@contextlib.contextmanager
def _on_disk(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the server cannot {doing}: {error.strerror or error}.") from None


class Checkpoints:
    """The folder is made and locked when it is first needed, so servers that save nothing leave it alone."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._lock: IO[bytes] | None = None

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    async def save(self, run: str, checkpoint: str) -> list[Parameter]:
        path, parameters = self._path(run, checkpoint), self._store.of_run(run)
        if not parameters:
            raise NotFound(f"the run {quoted(run)} has no parameters to save.")
        await self._write(parameters, path, f"the checkpoint {quoted(checkpoint)}")
        return parameters

    async def load(self, run: str, checkpoint: str) -> list[Parameter]:
        path, label, store = self._path(run, checkpoint), f"the checkpoint {quoted(checkpoint)}", self._store
        self._claim()
        if not path.exists():
            raise NotFound(f"the run {quoted(run)} has no checkpoint {quoted(checkpoint)} on this server.")
        with Reader(path, label) as reader:
            reader.entries = [entry._replace(run=run) for entry in reader.entries]  # it may be another run's copy
            _make_way(store, [Name(run, entry.name) for entry in reader.entries], reader.nbytes())
            parameters = await reader.read(store)
        store.add(parameters)
        return parameters

    async def describe(self, run: str) -> list[CheckpointInfo]:
        """The oldest first."""
        with _on_disk("list the checkpoints"):
            found = await asyncio.to_thread(_described, self._folder_of(run))
        return sorted(found, key=lambda each: (each.saved, each.name))

    async def delete(self, run: str, checkpoint: str) -> bool:
        """A load that has the file open reads it to the end."""
        path = self._path(run, checkpoint)
        with _on_disk(f"delete the checkpoint {quoted(checkpoint)}"):
            if existed := path.exists():
                self._claim()
                await asyncio.to_thread(path.unlink, missing_ok=True)
        return existed

    async def save_all(self) -> None:
        await self._write(list(self._store.own.values()), self._folder / _OF_THE_SERVER, "its parameters")
        _log.info("saved %d parameters in %s", len(self._store.own), self._folder)

    async def restore_all(self) -> None:
        self._claim()
        if (path := self._folder / _OF_THE_SERVER).exists():
            with Reader(path, str(path)) as reader:
                self._store.add(await reader.read(self._store))
            _log.info("restored %d parameters from %s", len(self._store.own), path)

    def _folder_of(self, run: str) -> Path:
        return self._folder / f"run-{escaped('run', run)}"

    def _path(self, run: str, checkpoint: str) -> Path:
        if not checkpoint:
            raise InvalidArgument("the checkpoint needs a name.")
        return self._folder_of(run) / f"{escaped('checkpoint', checkpoint)}.safetensors"

    async def _write(self, parameters: Sequence[Parameter], path: Path, label: str) -> None:
        self._claim()
        with _on_disk(f"write {label}"):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            await save(self._store.storage, parameters, path, self._folder / f"{secrets.token_hex(8)}.unfinished")

    def _claim(self) -> None:
        if self._lock:
            return
        with _on_disk(f"use its state folder {self._folder}"), contextlib.ExitStack() as on_failure:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = on_failure.enter_context((self._folder / "lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Conflict(
                    f"another server uses the state folder {self._folder}. Give each its own --state-dir or --name."
                ) from None
            for leftover in self._folder.glob("*.unfinished"):  # of a server that was killed
                leftover.unlink()
            on_failure.pop_all()
        self._lock = lock


def _described(folder: Path) -> list[CheckpointInfo]:
    found = []
    for path in folder.glob("*.safetensors"):
        if _percent_encoded(name := unquote(path.stem)) == path.stem:  # or no name would lead to it
            with contextlib.suppress(FileNotFoundError):  # it was deleted meanwhile
                facts = path.stat()
                found.append(CheckpointInfo(name=name, bytes=facts.st_size, saved=facts.st_mtime))
    return found


def _make_way(store: Store, names: Sequence[Name], nbytes: int) -> None:
    """Parameters serve until those that replace them are whole, unless only one of the two sets fits."""
    if 0 < nbytes - store.budget.room <= sum(map(store.cost_of, set(names))):
        for name in names:
            store.remove(name)


def _files_of(path: Path) -> list[Path]:
    """A folder stands for the shards in it."""
    if not (files := sorted(path.glob("*.safetensors")) if path.is_dir() else [path]):
        raise StorageError(f"the folder {path} holds no .safetensors file.")
    return files


async def load_common(store: Store, paths: Sequence[Path]) -> None:
    """Frozen tensors for every run, from files of any origin."""
    for path in [file for each in paths for file in _files_of(each)]:
        with Reader(path, str(path)) as reader:
            reader.entries = [Entry("", entry.name, entry.value) for entry in reader.entries]
            parameters = await reader.read(store)
        for parameter in parameters:
            if store.common.setdefault(parameter.name.name, parameter) is not parameter:
                raise StorageError(f"{path} holds {parameter.name}, which is loaded already.")
        _log.info("loaded %d tensors from %s", len(parameters), path)
