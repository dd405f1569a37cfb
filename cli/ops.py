"""`lossd ops`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ..protos import lossd_pb2 as pb
from ..protos.attributes import decode_attribute
from ..server import describe_ops


def ops(name: Annotated[str | None, typer.Argument(help="Show only this op.")] = None) -> None:
    """Describe the ops: their inputs, attributes and outputs."""
    known = describe_ops()
    chosen = [op for op in known if name is None or op.name == name.lower()]
    if not chosen:
        raise typer.BadParameter(f"there is no op {name!r}; known: {', '.join(op.name for op in known)}.")
    console = Console(markup=False, highlight=False)
    for op in chosen:
        console.print(op.name, style="bold cyan", end=": ")
        console.print(op.doc, _table(op), "", sep="\n")


def _table(op: pb.OpInfo) -> Table:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(style="bold", no_wrap=True)
    for tensor in op.inputs:
        notes = [
            tensor.elements,
            *["optional"] * tensor.optional,
            *["differentiable"] * tensor.differentiable,
        ]
        table.add_row("input", tensor.name, f"{tensor.doc} ({'; '.join(notes)})")
    for option in op.attributes:
        default = decode_attribute(option.default_value)
        note = option.allowed if default is None else f"{option.allowed}; default {default!r}"
        table.add_row("attribute", option.name, f"{option.doc} ({note})")
    for output in op.outputs:
        table.add_row("output", output.name, output.doc + " (on request)" * output.on_request)
    return table
