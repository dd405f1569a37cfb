"""The `lossd` command."""

import typer

from .demo import demo
from .ops import ops
from .serve import serve

app = typer.Typer(
    help="Losses and gradients for training workers, over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in serve, ops, demo:
    app.command()(command)
