"""What the demo shows."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress, ProgressColumn, SpinnerColumn, Task, TimeElapsedColumn
from rich.text import Text

from lossd.client import Unavailable
from lossd.server.kernels.cache import cache_folder

from .reporting import failure

_BAR = 44


def _cached_kernels() -> set[Path]:
    return set(cache_folder(variable="NUMBA_CACHE_DIR").rglob("*.nbc"))


class _CompiledColumn(ProgressColumn):
    """Counts the kernels that a server adds to the cache."""

    max_refresh = 0.5

    def __init__(self) -> None:
        super().__init__()
        self._before = _cached_kernels()

    def render(self, task: Task) -> Text:
        count = len(_cached_kernels() - self._before)
        return Text(f"{count} kernels compiled, which only a first start needs" if count else "")


@contextlib.contextmanager
def starting(console: Console, what: str) -> Iterator[None]:
    """For a block that starts servers. If one fails, it says why and exits."""
    columns = SpinnerColumn("line"), "{task.description}", TimeElapsedColumn(), _CompiledColumn()
    with Progress(*columns, console=console) as progress:
        progress.add_task(what, total=None)
        try:
            yield
        except Unavailable as error:
            raise failure(error) from None


def chart(console: Console, title: str, values: dict[str, float], style: str) -> None:
    console.print(f"\n{title}", style="bold")
    top = np.nanmax(list(values.values()))
    for label, value in values.items():
        bar = ("#" if console.options.ascii_only else "█") * int(np.nan_to_num(np.ceil(_BAR * value / top)))
        console.print(f"{label:>10}  [cyan]{bar}[/] {style.format(value)}")


def check_fell(console: Console, losses: Sequence[float]) -> None:
    first, *_, last = losses
    if not last < first:
        console.print(f"\nThe loss did not fall: it went from {first:.3f} to {last:.3f}.", style="bold red")
        raise typer.Exit(1)
    console.print(f"\nThe loss fell from {first:.3f} to {last:.3f}.\n", style="bold green")
