"""`lossd checkpoints`: looks into a state folder, with or without a server that uses it."""

import datetime
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console

from lossd.protos.addresses import absolute_path
from lossd.protos.errors import LossdError, NotFound, StorageError, quoted
from lossd.protos.parameters_pb2 import SaveInfo
from lossd.protos.saves import current, is_whole
from lossd.protos.shards import WHOLE, Shard
from lossd.server.memory.budget import in_units
from lossd.server.parameters.checkpoints import format as checkpoint_files
from lossd.server.parameters.checkpoints.format import FileReader, Reader
from lossd.server.parameters.checkpoints.regrouping import open_parts
from lossd.server.parameters.checkpoints.state_folder import StateFolder

from .reporting import JsonOption, failure, table

checkpoints = typer.Typer(
    help="List, verify, export and delete the checkpoints in a state folder.", no_args_is_help=True
)

Folder = Annotated[
    Path, typer.Argument(parser=absolute_path, metavar="FOLDER", help="A state folder, such as lossd-checkpoints.")
]
AnyRun = Annotated[str | None, typer.Option("--run", help="Only this run's.", show_default="every run's")]

_HEADINGS = {key: key for key in ("checkpoint", "run", "saved", "size", "parts", "parameters", "steps")} | {
    "for_state_dict": "state_dict"
}


class _Stored(NamedTuple):
    """A save, or without a run and a name what named servers hold."""

    run: str | None
    name: str | None
    parts: int
    files: list[Path]  # of those in this folder
    is_pending: bool = False  # whether the folder does not show that all parts were written


def _opened(path: Path) -> StateFolder:
    if not path.is_dir():
        raise failure(NotFound(f"{path} is not a folder. Give the state folder, which holds the run-* folders."))
    return StateFolder(path)


def _saves(folder: StateFolder, run: str | None) -> list[tuple[str, SaveInfo]]:
    """With their runs, the oldest first: the checkpoints, and saves that may have their other parts elsewhere."""
    found = [
        (its_run, save)
        for its_run, saves in folder.saves(run).items()
        for save in [*current([saves]).values(), *[each for each in saves if not is_whole(each)]]
    ]
    return sorted(found, key=lambda each: (each[1].saved, each[0], each[1].checkpoint))


def _stored(folder: StateFolder, run: str, save: SaveInfo) -> _Stored:
    files = [folder.find_part(run, save, Shard(index, save.count)) for index in sorted(save.part_bytes)]
    return _Stored(run, save.checkpoint, save.count, list(filter(None, files)), not is_whole(save))


def _of_servers(folder: StateFolder) -> list[_Stored]:
    """The last to have been written comes last."""
    files = folder.server_files()
    counts = {shard.count for shard in files}
    found = [_Stored(None, None, n, [files[each] for each in Shard.all(n) if each in files]) for n in counts]
    return sorted(found, key=lambda each: max(file.stat().st_mtime for file in each.files))


def _everything(folder: StateFolder, run: str | None) -> list[_Stored]:
    return [_stored(folder, *each) for each in _saves(folder, run)] + (_of_servers(folder) if run is None else [])


def _find(folder: StateFolder, name: str, run: str | None) -> tuple[str, SaveInfo]:
    """The run may be left out if only one has such a checkpoint."""
    if run is not None and (save := folder.find(run, name)):
        return run, save
    found = dict(
        sorted((each for each in _saves(folder, run) if each[1].checkpoint == name), key=lambda each: is_whole(each[1]))
    )
    if len(found) > 1:
        runs = ", ".join(sorted(map(quoted, found)))
        raise failure(NotFound(f"the runs {runs} each have a checkpoint {quoted(name)}. Choose one with --run."))
    if not found:
        whose = "" if run is None else f" of the run {quoted(run)}"
        raise failure(NotFound(f"{folder.path} holds no checkpoint {quoted(name)}{whose}."))
    return found.popitem()


def _describe(stored: _Stored) -> dict[str, Any]:
    facts = [each.stat() for each in stored.files]
    saved = datetime.datetime.fromtimestamp(max(each.st_mtime for each in facts), datetime.UTC)
    report = {
        "checkpoint": stored.name,
        "run": stored.run,
        "files": list(map(str, stored.files)),
        "parts": stored.parts,
        "pending": stored.is_pending,
        "saved": saved.isoformat(timespec="seconds"),
        "bytes": sum(each.st_size for each in facts),
    }
    try:
        with FileReader(stored.files[0], "it") as reader:
            steps = max((entry.steps for entry in reader.entries), default=0)
            report |= {"version": reader.version, "parameters": len(reader.entries), "steps": steps}
            return report | {"for_state_dict": reader.origin.for_state_dict}
    except StorageError:
        return report | dict.fromkeys(["version", "parameters", "steps", "for_state_dict"])


@checkpoints.command("list")
def list_checkpoints(path: Folder, run: AnyRun = None, as_json: JsonOption = False) -> None:
    """Show each checkpoint, the oldest first, and then a named server's own file."""
    reports = [_describe(each) for each in _everything(_opened(path), run) if each.files]
    if as_json:
        for report in reports:
            typer.echo(json.dumps(report))
    elif reports:
        Console(markup=False, emoji=False).print(table("Checkpoints", _HEADINGS, map(_as_row, reports)))
    else:
        typer.echo(f"{path} holds no checkpoint.")


def _as_row(report: dict[str, Any]) -> dict[str, Any]:
    names = {key: repr(report[key]) for key in ("checkpoint", "run")}
    if report["checkpoint"] is None:
        names = {"checkpoint": "the server's own", "run": "all"}
    here, parts = len(report["files"]), report["parts"]
    shown = f"{here} of {parts}{', pending' * report['pending']}" if here < parts else parts
    return (
        report
        | names
        | {"size": in_units(report["bytes"]), "saved": report["saved"][:19].replace("T", " "), "parts": shown}
    )


@checkpoints.command()
def verify(
    path: Folder,
    name: Annotated[str | None, typer.Argument(help="A checkpoint.", show_default="all of them")] = None,
    run: AnyRun = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="The folder is one shard's own, with only its parts.")
    ] = False,
) -> None:
    """Read checkpoints to their last byte. Exits with 1 if any is damaged or lacks a part, or if there is none."""
    folder = _opened(path)
    chosen = _everything(folder, run) if name is None else [_stored(folder, *_find(folder, name, run))]
    files = dict.fromkeys(
        [*(folder.files(run) if name is None else ()), *[file for each in chosen for file in each.files]]
    )
    if not files:
        raise failure(NotFound(f"{path} holds no checkpoint."))
    are_sound = [_verify(file, str(file.relative_to(path))) for file in files]
    lacking = [
        each for each in chosen if len(each.files) < each.parts and not partial and (name or not each.is_pending)
    ]
    for each in lacking:
        what = (
            "what the named servers saved"
            if each.name is None
            else f"{quoted(each.name)} of the run {quoted(each.run)}"
        )
        typer.echo(f"{what} has only {len(each.files)} of its {each.parts} parts in this folder")
    if lacking or not all(are_sound):
        raise typer.Exit(1)


def _verify(file: Path, label: str) -> bool:
    try:
        with FileReader(file, label) as reader:
            nbytes = sum(block.nbytes for block in reader.blocks_of(reader.entries))
    except StorageError as error:
        typer.echo(error)
        return False
    verdict = "match their checksums" if reader.version > 1 else "can be read, but have no checksums"
    typer.echo(f"{label}: {in_units(nbytes)} {verdict}")
    return True


@checkpoints.command()
def export(
    path: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", parser=absolute_path, metavar="FILE", help="What to write.")
    ],
    name: Annotated[str | None, typer.Argument(help="A checkpoint.", show_default="a named server's own file")] = None,
    run: Annotated[str | None, typer.Option("--run", help="Whose, if there are several runs.")] = None,
) -> None:
    """Write a checkpoint's values, without optimizer state, as one plain safetensors file under their names."""
    folder = _opened(path)
    try:
        if output.exists() and any(map(output.samefile, [*folder.files(), *folder.server_files().values()])):
            raise StorageError(f"{output} is a checkpoint, and would lose its optimizer state. Choose another file.")
        with _joined(folder, name, run) as reader:
            entries = [each for each in reader.entries if name is not None or run in (None, each.run)]
            if len(runs := {quoted(each.run) for each in entries}) != 1:
                held = ", ".join(sorted(runs or {quoted(each.run) for each in reader.entries})) or "none"
                raise NotFound(f"choose one of the file's runs with --run: {held}.")
            checkpoint_files.export(reader, entries, output)
    except LossdError as error:
        raise failure(error) from None
    except OSError as error:
        raise failure(StorageError(f"cannot write {output}: {error.strerror or error}.")) from None
    typer.echo(f"wrote {len(entries)} tensors to {output}")


def _joined(folder: StateFolder, name: str | None, run: str | None) -> Reader:
    if name is not None:
        return folder.open(*_find(folder, name, run), WHOLE, f"the checkpoint {quoted(name)}")
    if not (found := _of_servers(folder)):
        raise NotFound(f"{folder.path} holds no named server's file. Name a checkpoint.")
    return open_parts(folder.server_file, found[-1].parts, WHOLE, f"the named server's file in {folder.path}")


@checkpoints.command()
def prune(
    path: Folder,
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="How many of each run's newest to keep.")],
    run: AnyRun = None,
    named: Annotated[bool, typer.Option("--named", help="Count and delete those that were saved by name too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")] = False,
) -> None:
    """Delete the older checkpoints that were saved for a state_dict. One that names them can then no longer load."""
    kept: Counter[str] = Counter()
    folder, older = _opened(path), []
    for each in reversed(_everything(folder, run)):
        if each.run is not None and each.files and not each.is_pending and (named or _describe(each)["for_state_dict"]):
            kept[each.run] += 1
            if kept[each.run] > keep:
                older.append((each.run, str(each.name)))
    for its_run, name in reversed(older):
        _delete(folder, its_run, name, dry_run=dry_run)
    if not older:
        typer.echo(f"{path} holds nothing to prune.")


@checkpoints.command()
def delete(
    path: Folder,
    name: Annotated[str, typer.Argument(help="A checkpoint.")],
    run: Annotated[str | None, typer.Option("--run", help="Whose, if several runs have one of that name.")] = None,
) -> None:
    """Delete one checkpoint."""
    its_run, _ = _find(folder := _opened(path), name, run)
    _delete(folder, its_run, name)


def _delete(folder: StateFolder, run: str, name: str, *, dry_run: bool = False) -> None:
    for _, file in folder.files_of(run, name):
        try:
            nbytes = file.stat().st_size
            if not dry_run:
                file.unlink()
        except OSError as error:
            raise failure(StorageError(f"cannot delete {file}: {error.strerror or error}.")) from None
        typer.echo(f"{'would delete' if dry_run else 'deleted'} {file.relative_to(folder.path)}: {in_units(nbytes)}")
