"""`lossd ops`."""

import re
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import decode_attribute
from lossd.server import describe_ops


def ops(
    name: Annotated[str | None, typer.Argument(help="Show only this op.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write Markdown, as in docs/ops.md.")] = False,
) -> None:
    """Describe the ops: their inputs, attributes and outputs."""
    known = describe_ops()
    chosen = [op for op in known if name is None or op.name == name.lower()]
    if not chosen:
        raise typer.BadParameter(f"there is no op {name!r}; known: {', '.join(op.name for op in known)}.")
    if markdown:
        typer.echo("\n\n".join(map(_section, chosen)))
        return
    console = Console(markup=False, highlight=False)
    for op in chosen:
        console.print(op.name, style="bold cyan", end=": ")
        console.print(op.doc, _table(op), "", sep="\n")


def _rows(op: pb.OpInfo) -> Iterator[tuple[str, str, str, str]]:
    """The kind, name, meaning and notes of each part of an op."""
    for tensor in op.inputs:
        notes = [tensor.elements, *["optional"] * tensor.optional, *["differentiable"] * tensor.differentiable]
        yield "input", tensor.name, tensor.doc, "; ".join(notes)
    for option in op.attributes:
        default = decode_attribute(option.default_value)
        note = option.allowed if default is None else f"{option.allowed}; default {default!r}"
        yield "attribute", option.name, option.doc, note
    for output in op.outputs:
        yield "output", output.name, output.doc, "on request" * output.on_request


def _table(op: pb.OpInfo) -> Table:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(style="bold", no_wrap=True)
    for kind, name, doc, notes in _rows(op):
        table.add_row(kind, name, f"{doc} ({notes})" if notes else doc)
    return table


def _section(op: pb.OpInfo) -> str:
    lines = [f"### `{op.name}`", "", _escaped(op.doc), "", "| Kind | Name | Meaning | Notes |", "|---|---|---|---|"]
    lines += [f"| {kind} | `{name}` | {_escaped(doc)} | {_escaped(notes)} |" for kind, name, doc, notes in _rows(op)]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """Formulas have characters that Markdown would take for a cell's end or for emphasis."""
    return re.sub(r"[|*]", r"\\\g<0>", text)
