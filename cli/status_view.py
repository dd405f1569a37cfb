"""A report of `lossd status` as people read it."""

import datetime
from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from lossd.server.memory.budget import in_units

from .reporting import table

Report = dict[str, Any]

_PARAMETER_HEADINGS = {key: key for key in ("name", "shape", "dtype", "trainable", "steps", "size")}
_OP_HEADINGS = {
    "op": "op",
    "calls": "calls",
    "errors": "errors",
    "calls_per_second": "calls/s",
    "p50_ms": "p50",
    "p99_ms": "p99",
    "queue_ms": "queue",
    "compute_ms": "compute",
}
_TABLE_HEADINGS = {
    "time": "time",
    "rows_looked_up": "rows looked up",
    "distinct_rows": "distinct rows",
    "steps": "steps",
    "step_p50_ms": "step p50",
    "step_p99_ms": "step p99",
}
_SHARD_HEADINGS = {
    "shard": "shard",
    "metrics": "metrics at",
    "rows": "rows",
    "stored": "stored",
    "limit": "limit",
    "lookups_per_second": "lookups/s",
    "cores": "cores",
    "step_p50_ms": "step p50",
}


def render(report: Report, interval: float) -> Group:
    parts: list[RenderableType] = [
        Text.assemble(f"{address} is ", (state, "bold green" if state == "SERVING" else "bold red"))
        for address, state in report["health"].items()
    ]
    parts += [Text(problem, "red") for problem in report["problems"]]
    shards, held = {each["metrics"]: each for each in report["shards"]}, report["parameters"]
    parts += [_render_server(server) for server in report["servers"] if server["metrics"] not in shards]
    if shards:
        parts += ["", _render_shards(report["shards"], interval)]
        held = _of_all_shards(held) if len(shards) == len(held) and not report["problems"] else held
    parts += ["", *[_render_parameters(address, some) for address, some in held.items() if some]]
    if report["servers"]:
        parts += [_render_ops(f"In the last {interval:g} s", report["recent"])]
        parts += [_render_ops("Since the start", report["since_start"])]
    recent, since_start = report["tables"]["recent"], report["tables"]["since_start"]
    if since_start["rows_looked_up"] or since_start["steps"]:
        rows = [{"time": f"last {interval:g} s", **recent}, {"time": "since the start", **since_start}]
        parts += [table("Lookups and steps, with times in ms", _TABLE_HEADINGS, rows)]
    return Group(*parts)


def _render_server(server: Report) -> str:
    device = f"{server['device']} with {server['threads']} threads" if server["device"] else "warming up"
    return (
        f"\nlossd {server['version']}, with its metrics at {server['metrics']}\n"
        f"  device  {device}\n"
        f"  uptime  {datetime.timedelta(seconds=server['uptime_seconds'])}\n"
        f"  calls   hold {in_units(server['in_flight_bytes'])} of {in_units(server['memory_limit_bytes'])}\n"
        f"  stored  {in_units(server['resident_bytes'])} in {server['resident_parameters']} parameters of all runs"
    )


def _render_shards(shards: list[Report], interval: float) -> RenderableType:
    rows = [
        {**each, "stored": in_units(each["resident_bytes"]), "limit": in_units(each["memory_limit_bytes"])}
        for each in shards
    ]
    return table(f"Shards, with their load in the last {interval:g} s and times in ms", _SHARD_HEADINGS, rows)


def _of_all_shards(held: Mapping[str, list[Report]]) -> dict[str, list[Report]]:
    """Each shard tells a parameter's whole shape, and the bytes of its own rows."""
    joined: dict[str, Report] = {}
    for each in (parameter for some in held.values() for parameter in some):
        joined.setdefault(each["name"], {**each, "bytes": 0})["bytes"] += each["bytes"]
    return {"all shards": list(joined.values())}


def _render_parameters(address: str, parameters: list[Report]) -> RenderableType:
    rows = [
        {**each, "name": repr(each["name"]), "shape": tuple(each["shape"]), "size": in_units(each["bytes"])}
        for each in parameters
    ]
    return table(f"Parameters at {address}", _PARAMETER_HEADINGS, rows)


def _render_ops(title: str, ops: Mapping[str, Report]) -> RenderableType:
    rows = [{"op": op, **figures} for op, figures in ops.items()]
    return (
        table(f"{title}, with times in ms", _OP_HEADINGS, rows)
        if rows
        else Text.assemble((title, "bold"), ": no calls\n")
    )
