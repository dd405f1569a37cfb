"""`lossd status`."""

import json
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from lossd.client import Handle, LossdError, connect
from lossd.client._transports.sharded.shards import PREFIX
from lossd.server import Settings

from .reporting import JsonOption, MetricsOption, listed, metrics_pages, milliseconds
from .samples import NoMetrics, Samples
from .status_shards import describe_shards
from .status_view import Report, render

_TIMEOUT_SECONDS = 5.0
_GAUGES = "uptime_seconds", "in_flight_bytes", "memory_limit_bytes", "resident_bytes", "resident_parameters"


def status(
    address: Annotated[
        str,
        typer.Argument(
            envvar=["LOSSD_SHARDS", "LOSSD_ADDRESS"], help="HOST:PORT or unix:PATH, or several with commas."
        ),
    ] = Settings.listen,
    metrics: MetricsOption = None,
    run: Annotated[str, typer.Option(help="The run whose resident parameters are listed.")] = "",
    interval: Annotated[float, typer.Option(min=0.01, max=3600, help="The seconds that recent figures cover.")] = 1.0,
    watch: Annotated[bool, typer.Option("--watch", help="Report after each interval, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show servers' health, device, parameters, shards, rates and percentiles. Exits with 1 unless all is well."""
    if not listed(address := address.strip().removeprefix(PREFIX)):
        raise typer.BadParameter("the address is empty.")
    console = Console(markup=False, highlight=False)
    reports = _reports(address, metrics, run, interval)
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for report in reports:
                live.update(render(report, interval), refresh=True)
    for report in reports:
        if as_json:
            typer.echo(json.dumps(report))
        else:
            console.print(render(report, interval))
        if not watch:
            raise typer.Exit(1 if report["problems"] else 0)


def _reports(addresses: str, metrics: str | None, run: str, interval: float) -> Iterator[Report]:
    before = _read_pages(addresses, metrics, [])
    while True:
        time.sleep(interval)
        problems: list[str] = []
        answers = {address: _ask(address, run, problems) for address in listed(addresses)}
        now = _read_pages(addresses, metrics, problems)
        gained = {page: samples.since(before[page]) for page, samples in now.items() if page in before}
        gains, shards = list(gained.values()), describe_shards(now, gained, problems)
        yield {
            "health": {address: health for address, (health, _) in answers.items()},
            "parameters": {address: parameters for address, (_, parameters) in answers.items()},
            "problems": problems,
            "servers": [_describe_server(page, samples) for page, samples in now.items()],
            "shards": shards,
            "recent": _describe_ops(gains),
            "since_start": _describe_ops(list(now.values())),
            "tables": {"recent": _describe_tables(gains), "since_start": _describe_tables(list(now.values()))},
        }
        before = now


def _ask(address: str, run: str, problems: list[str]) -> tuple[str, list[Report]]:
    """A server's health, and the parameters that the run can use."""
    health = "UNREACHABLE"
    try:
        with connect(address, run=run, timeout=_TIMEOUT_SECONDS, patience=0) as client:
            health = "SERVING" if client.is_serving() else "NOT_SERVING"
            if health == "SERVING":
                return health, [_describe_parameter(each) for each in client.list_parameters().values()]
            problems.append(f"lossd at {address} is warming up or draining.")
    except LossdError as error:
        problems.append(str(error))
    return health, []


def _describe_parameter(handle: Handle) -> Report:
    facts = {name: getattr(handle, name) for name in ("name", "shape", "trainable", "steps")}
    return {**facts, "dtype": handle.dtype.name, "bytes": handle.nbytes}


def _read_pages(addresses: str, metrics: str | None, problems: list[str]) -> dict[str, Samples]:
    pages, readings = [], {}
    try:
        pages = metrics_pages(addresses, metrics)
    except NoMetrics as error:
        problems.append(str(error))
    for page in pages:
        try:
            readings[page] = Samples.scrape(page)
        except NoMetrics as error:
            problems.append(str(error))
    return readings


def _describe_server(page: str, samples: Samples) -> Report:
    facts, _ = next(samples.select("lossd_info"))
    return {
        "metrics": page,
        "version": facts["version"],
        "device": facts.get("device"),
        "threads": int(facts["threads"]) if "threads" in facts else None,
        **{name: int(samples.total(f"lossd_{name}")) for name in _GAUGES},
    }


def _describe_tables(servers: list[Samples]) -> Report:
    samples = Samples.together(servers)
    return {
        "rows_looked_up": int(samples.total("lossd_rows_looked_up_total")),
        "distinct_rows": int(samples.total("lossd_distinct_rows_total")),
        "steps": int(samples.total("lossd_step_seconds_count")),
        "step_p50_ms": milliseconds(samples.quantile(0.5, "lossd_step_seconds")),
        "step_p99_ms": milliseconds(samples.quantile(0.99, "lossd_step_seconds")),
    }


def _describe_ops(servers: list[Samples]) -> dict[str, Report]:
    """Each server's samples cover the time that its own lossd_uptime_seconds gives."""
    samples = Samples.together(servers)
    ops = {labels["op"] for labels, calls in samples.select("lossd_requests_total") if calls}
    return {
        op: {
            "calls": (calls := int(samples.total("lossd_requests_total", op=op))),
            "errors": calls - int(samples.total("lossd_requests_total", op=op, code="OK")),
            "calls_per_second": sum(
                server.total("lossd_requests_total", op=op) / server.total("lossd_uptime_seconds") for server in servers
            ),
            "p50_ms": milliseconds(samples.quantile(0.5, "lossd_request_seconds", op=op)),
            "p99_ms": milliseconds(samples.quantile(0.99, "lossd_request_seconds", op=op)),
            "queue_ms": milliseconds(samples.mean("lossd_queue_seconds", op=op)),
            "compute_ms": milliseconds(samples.mean("lossd_compute_seconds", op=op)),
        }
        for op in sorted(ops - {"none"})  # which is the label of calls that have no op
    }
