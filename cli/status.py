"""`lossd status`."""

import datetime
import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..protos.addresses import grpc_target
from ..protos.errors import from_rpc
from ..server import Settings
from ..server.admission import in_units
from .reporting import JsonOption, MetricsOption, listed, metrics_pages, milliseconds, table
from .samples import NoMetrics, Samples

Report = dict[str, Any]

_HEALTH_TIMEOUT_SECONDS = 5.0
_GAUGES = "uptime_seconds", "in_flight_bytes", "memory_limit_bytes"
_HEADINGS = {
    "op": "op",
    "calls": "calls",
    "errors": "errors",
    "calls_per_second": "calls/s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "queue_ms": "queue ms",
    "compute_ms": "compute ms",
}


def status(
    address: Annotated[
        str, typer.Argument(envvar="LOSSD_ADDRESS", help="HOST:PORT or unix:PATH, or several with commas.")
    ] = Settings.listen,
    metrics: MetricsOption = None,
    interval: Annotated[float, typer.Option(min=0.01, max=3600, help="The seconds that recent figures cover.")] = 1.0,
    watch: Annotated[bool, typer.Option("--watch", help="Report after each interval, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show servers' health, device, memory, rates and percentiles. Exits with 1 unless all is well."""
    if not listed(address):
        raise typer.BadParameter("the address is empty.")
    console = Console(markup=False, highlight=False)
    reports = _reports(address, metrics, interval)
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for report in reports:
                live.update(_render(report, interval), refresh=True)
    for report in reports:
        if as_json:
            typer.echo(json.dumps(report))
        else:
            console.print(_render(report, interval))
        if not watch:
            raise typer.Exit(1 if report["problems"] else 0)


def _reports(addresses: str, metrics: str | None, interval: float) -> Iterator[Report]:
    before = _read_pages(addresses, metrics, [])
    while True:
        time.sleep(interval)
        problems: list[str] = []
        health = {address: _check_health(address, problems) for address in listed(addresses)}
        now = _read_pages(addresses, metrics, problems)
        gains = [samples.since(before[page]) for page, samples in now.items() if page in before]
        yield {
            "health": health,
            "problems": problems,
            "servers": [_describe_server(page, samples) for page, samples in now.items()],
            "recent": _describe_ops(gains),
            "since_start": _describe_ops(list(now.values())),
        }
        before = now


def _check_health(address: str, problems: list[str]) -> str:
    try:
        with grpc.insecure_channel(grpc_target(address), [("grpc.enable_http_proxy", 0)]) as channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        problems.append(str(from_rpc(error, address)))
        return "UNREACHABLE"
    if reply.status != reply.SERVING:
        problems.append(f"lossd at {address} is warming up or draining.")
    return str(reply.ServingStatus.Name(reply.status))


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


def _render(report: Report, interval: float) -> Group:
    parts: list[RenderableType] = [
        Text.assemble(f"{address} is ", (state, "bold green" if state == "SERVING" else "bold red"))
        for address, state in report["health"].items()
    ]
    parts += [Text(problem, "red") for problem in report["problems"]]
    parts += [_render_server(server) for server in report["servers"]]
    if report["servers"]:
        parts += ["", _render_ops(f"In the last {interval:g} s", report["recent"])]
        parts += [_render_ops("Since the start", report["since_start"])]
    return Group(*parts)


def _render_server(server: Report) -> str:
    device = f"{server['device']} with {server['threads']} threads" if server["device"] else "warming up"
    return (
        f"\nlossd {server['version']}, with its metrics at {server['metrics']}\n"
        f"  device  {device}\n"
        f"  uptime  {datetime.timedelta(seconds=server['uptime_seconds'])}\n"
        f"  memory  {in_units(server['in_flight_bytes'])} in calls, of {in_units(server['memory_limit_bytes'])}"
    )


def _render_ops(title: str, ops: Mapping[str, Report]) -> RenderableType:
    rows = [{"op": op, **figures} for op, figures in ops.items()]
    return table(title, _HEADINGS, rows) if rows else Text.assemble((title, "bold"), ": no calls\n")
