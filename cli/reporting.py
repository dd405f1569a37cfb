"""What the commands share: finding the metrics, and showing figures and failures."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from lossd.server import Settings

from .samples import NoMetrics, replicas_behind

MetricsOption = Annotated[
    str | None,
    typer.Option(
        "--metrics",
        metavar="HOST:PORT",
        help="The servers' metrics pages, separated by commas.",
        show_default="port 9464 beside port 50051",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print each report as a line of JSON.")]


def failure(error: Exception) -> typer.Exit:
    """Shows the error, and gives what to raise."""
    typer.echo(f"lossd: {error}", err=True)
    return typer.Exit(1)


def listed(addresses: str) -> list[str]:
    return [address.strip() for address in addresses.split(",") if address.strip()]


def metrics_pages(addresses: str, metrics: str | None) -> list[str]:
    """The pages of the servers at `addresses`. Beside a port of its own, the default page may be another server's."""
    pages = listed(metrics) if metrics else map(_default_page, listed(addresses))
    return sorted({replica for page in pages for replica in replicas_behind(page)})


def _default_page(address: str) -> str:
    host, _, port = address.rpartition(":")
    if port != Settings.listen.rpartition(":")[2]:
        raise NoMetrics(address, "their port is known only beside the default one")
    return f"{host}:{str(Settings.metrics).rpartition(':')[2]}"


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def table(title: str, headings: Mapping[str, str], rows: Iterable[Mapping[str, Any]]) -> Table:
    """`headings` has the heading of each key that is shown. The first column names the row."""
    result = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, heading in enumerate(headings.values()):
        result.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*[_cell(row[key]) for key in headings])
    return result


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return "-" if value is None else str(value)
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
