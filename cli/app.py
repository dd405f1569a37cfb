"""The `lossd` command, and the list of its subcommands."""

from typing import Annotated

import typer

from lossd.server.version import VERSION

from .bench import bench
from .checkpoints import checkpoints
from .demo import demo
from .ops import ops
from .serve import serve
from .status import status

app = typer.Typer(
    help="Losses and gradients for training workers, over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in serve, status, bench, ops, demo:
    app.command()(command)
app.add_typer(checkpoints, name="checkpoints")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lossd {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
