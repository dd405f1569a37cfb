"""`lossd checkpoints`: looks into a state folder, with or without a server that uses it."""

import datetime
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from lossd.protos.addresses import absolute_path
from lossd.protos.errors import LossdError, NotFound, StorageError, quoted
from lossd.server.memory.budget import in_units
from lossd.server.parameters.checkpoints import format as checkpoint_files
from lossd.server.parameters.checkpoints.format import Reader
from lossd.server.parameters.checkpoints.state_folder import StateFolder

from .reporting import JsonOption, failure, table

checkpoints = typer.Typer(
    help="List, verify, export and delete the checkpoints in a state folder.", no_args_is_help=True
)

Folder = Annotated[
    Path, typer.Argument(parser=absolute_path, metavar="FOLDER", help="A state folder, such as lossd-checkpoints.")
]
AnyRun = Annotated[str | None, typer.Option("--run", help="Only this run's.", show_default="every run's")]

_HEADINGS = {key: key for key in ("checkpoint", "run", "saved", "size", "parameters", "steps")} | {
    "for_state_dict": "state_dict"
}


def _opened(path: Path) -> StateFolder:
    if not path.is_dir():
        raise failure(NotFound(f"{path} is not a folder. Give the state folder, which holds the run-* folders."))
    return StateFolder(path)


def _find(folder: StateFolder, name: str, run: str | None) -> Path:
    """The run may be left out if only one has such a checkpoint."""
    if run is not None and (path := folder.checkpoint(run, name)).exists():
        return path
    found = [each for each in folder.checkpoints(run) if each.name == name]
    if len(found) > 1:
        runs = ", ".join(sorted(quoted(each.run) for each in found))
        raise failure(NotFound(f"the runs {runs} each have a checkpoint {quoted(name)}. Choose one with --run."))
    if not found:
        whose = "" if run is None else f" of the run {quoted(run)}"
        raise failure(NotFound(f"{folder.path} holds no checkpoint {quoted(name)}{whose}."))
    return found[0].path


def _server_files(folder: StateFolder, run: str | None) -> list[Path]:
    return [folder.server_file] if run is None and folder.server_file.exists() else []


def _describe(path: Path, run: str | None, name: str | None) -> dict[str, Any]:
    facts = path.stat()
    saved = datetime.datetime.fromtimestamp(facts.st_mtime, datetime.UTC).isoformat(timespec="seconds")
    report = {"checkpoint": name, "run": run, "path": str(path), "saved": saved, "bytes": facts.st_size}
    try:
        with Reader(path, str(path)) as reader:
            steps = max((entry.steps for entry in reader.entries), default=0)
            report |= {"version": reader.version, "parameters": len(reader.entries), "steps": steps}
            return report | {"for_state_dict": reader.origin.for_state_dict}
    except StorageError:
        return report | dict.fromkeys(["version", "parameters", "steps", "for_state_dict"])


@checkpoints.command("list")
def list_checkpoints(path: Folder, run: AnyRun = None, as_json: JsonOption = False) -> None:
    """Show each checkpoint, the oldest first, and then a named server's own file."""
    folder = _opened(path)
    reports = [_describe(each.path, each.run, each.name) for each in folder.checkpoints(run)]
    reports += [_describe(each, None, None) for each in _server_files(folder, run)]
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
    return report | names | {"size": in_units(report["bytes"]), "saved": report["saved"][:19].replace("T", " ")}


@checkpoints.command()
def verify(
    path: Folder,
    name: Annotated[str | None, typer.Argument(help="A checkpoint.", show_default="all of them")] = None,
    run: AnyRun = None,
) -> None:
    """Read checkpoints to their last byte. Exits with 1 if any is damaged, or if there is none."""
    folder = _opened(path)
    files = [*folder.files(run), *_server_files(folder, run)] if name is None else [_find(folder, name, run)]
    if not files:
        raise failure(NotFound(f"{path} holds no checkpoint."))
    if not all([_verify(file, str(file.relative_to(path))) for file in files]):  # noqa: C419  # each is reported
        raise typer.Exit(1)


def _verify(file: Path, label: str) -> bool:
    try:
        with Reader(file, label) as reader:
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
    """Write a checkpoint's values, without optimizer state, as a plain safetensors file under their names."""
    folder = _opened(path)
    source = folder.server_file if name is None else _find(folder, name, run)
    try:
        if not source.exists():
            raise NotFound(f"{path} holds no named server's file. Name a checkpoint.")
        if output.exists() and any(map(output.samefile, [*folder.files(), *_server_files(folder, None)])):
            raise StorageError(f"{output} is a checkpoint, and would lose its optimizer state. Choose another file.")
        with Reader(source, str(source)) as reader:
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
    older = []
    for each in reversed(_opened(path).checkpoints(run)):
        if named or _describe(each.path, each.run, each.name)["for_state_dict"]:
            kept[each.run] += 1
            if kept[each.run] > keep:
                older.append(each.path)
    for file in reversed(older):
        _delete(file, path, dry_run=dry_run)
    if not older:
        typer.echo(f"{path} holds nothing to prune.")


@checkpoints.command()
def delete(
    path: Folder,
    name: Annotated[str, typer.Argument(help="A checkpoint.")],
    run: Annotated[str | None, typer.Option("--run", help="Whose, if several runs have one of that name.")] = None,
) -> None:
    """Delete one checkpoint."""
    _delete(_find(_opened(path), name, run), path)


def _delete(file: Path, folder: Path, *, dry_run: bool = False) -> None:
    try:
        nbytes = file.stat().st_size
        if not dry_run:
            file.unlink()
    except OSError as error:
        raise failure(StorageError(f"cannot delete {file}: {error.strerror or error}.")) from None
    typer.echo(f"{'would delete' if dry_run else 'deleted'} {file.relative_to(folder)}: {in_units(nbytes)}")
