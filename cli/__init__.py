"""The `lossd` command."""

import typer

from .bench import bench
from .demo import demo
from .ops import ops
from .serve import serve
from .status import status

app = typer.Typer(
    help="Losses and gradients for training workers, over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, status, bench, ops, demo:
    app.command()(command)
