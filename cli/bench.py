"""`lossd bench`: callers that each send a call as soon as they have the last one's answer."""

import contextlib
import enum
import functools
import itertools
import json
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from lossd.client import Client, Handle, LossdError, PrivateServer, connect

from .reporting import JsonOption, MetricsOption, failure, metrics_pages, milliseconds, table
from .samples import NoMetrics, Samples
from .tables import MULTI_HOT, ONE_HOT, batches, capped, put_tables, train_step
from .workloads import TABLES, WORKLOADS, Arguments, Draw

_WARM_UP_SHARE = 0.1  # of the time that is measured
_BATCHES = 16  # of ids that take turns, so that the caches do not hold their rows
_HEADINGS = {
    "shape": "shape",
    "concurrency": "callers",
    "calls_per_second": "calls/s",
    "p50_ms": "p50",
    "p90_ms": "p90",
    "p99_ms": "p99",
    "mean_ms": "mean",
    "wire_ms": "wire",
    "queue_ms": "queue",
    "compute_ms": "compute",
}


class FloatType(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


def bench(
    address: Annotated[
        str | None,
        typer.Argument(
            envvar="LOSSD_ADDRESS",
            help="HOST:PORT or unix:PATH, or several with commas.",
            show_default="a private server",
        ),
    ] = None,
    op: Annotated[
        str,
        typer.Option(
            help="Its forward is called; for the cross-entropies, loss and gradient; for "
            "embedding_bags, a whole training step of 26 tables."
        ),
    ] = "cross_entropy",
    shape: Annotated[
        list[str] | None, typer.Option(help="Sizes such as 256x1000. Repeat it for more rows.", show_default="the op's")
    ] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="Callers. Repeat it for more rows.", show_default="1")
    ] = None,
    dtype: Annotated[FloatType, typer.Option(case_sensitive=False, help="The type of floats.")] = FloatType.FLOAT32,
    backward: Annotated[bool, typer.Option("--backward", help="Call the op's backward.")] = False,
    resident: Annotated[bool, typer.Option("--resident", help="Keep the op's weight on the server meanwhile.")] = False,
    multi_hot: Annotated[bool, typer.Option("--multi-hot", help="Give embedding_bags up to 100 ids a bag.")] = False,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="How long each row is measured.")] = 3.0,
    timeout: Annotated[float, typer.Option(min=0.01, help="The seconds that a call may take.")] = 30.0,
    metrics: MetricsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put load on a server. Show the throughput, the latency, and its split into wire, queue and compute."""
    op = op.strip().lower()
    if op not in WORKLOADS:
        raise typer.BadParameter(f"there is no op {op!r}; known: {', '.join(WORKLOADS)}.", param_hint="--op")
    shapes = [_parse_shape(op, text) for text in shape or [WORKLOADS[op].default]]
    work, rows = {"op": op, "dtype": dtype, "backward": backward, "resident": resident}, []
    try:
        with _connected(address, metrics, timeout) as (client, pages):
            for sizes in shapes:
                draw, counts = Draw(np.dtype(dtype.value)), concurrency or [1]
                with (
                    _training(client, sizes, draw, max(counts), multi_hot)
                    if op == TABLES
                    else _prepared(client, op, sizes, draw, backward, resident)
                ) as call:
                    for callers in counts:
                        load = {"shape": "x".join(map(str, sizes)), "concurrency": callers}
                        rows.append({**work, **load, **_measure(call, callers, seconds, op, pages)})
                        if as_json:
                            typer.echo(json.dumps(rows[-1]))
    except (LossdError, NoMetrics, MemoryError, ValueError) as error:  # the last two for a shape beyond NumPy
        raise failure(error) from None
    finally:
        if rows and not as_json:
            title = f"{op}{' backward' * backward} in {dtype}, with times in ms"
            Console(markup=False, highlight=False).print(table(title, _HEADINGS, rows))


def _parse_shape(op: str, text: str) -> list[int]:
    workload, sizes = WORKLOADS[op], re.split("[x×,]", text.lower())
    if len(sizes) != len(workload.default.split("x")) or not all(s.strip().isdecimal() and int(s) for s in sizes):
        raise typer.BadParameter(
            f"{op} needs {workload.axes}, such as {workload.default}; got {text!r}.", param_hint="--shape"
        )
    return list(map(int, sizes))


@contextlib.contextmanager
def _connected(address: str | None, metrics: str | None, timeout: float) -> Iterator[tuple[Client, list[str]]]:
    """A client, and its servers' metrics pages if they can be read."""
    with contextlib.ExitStack() as stack:
        if address is None:
            server = stack.enter_context(PrivateServer(metrics=True))
            address, metrics = server.address, server.metrics_address
        client = stack.enter_context(connect(address, run=f"bench-{secrets.token_hex(4)}", timeout=timeout))
        client.list_ops()  # so that a wrong address is reported before its missing metrics are
        try:
            pages = metrics_pages(address, metrics)
            for page in pages:
                Samples.scrape(page)
        except NoMetrics as error:
            typer.echo(f"lossd: no split into wire, queue and compute: {error}", err=True)
            pages = []
        yield client, pages


@contextlib.contextmanager
def _prepared(
    client: Client, op: str, sizes: list[int], draw: Draw, backward: bool, resident: bool
) -> Iterator[Callable[[], object]]:
    """The call that is repeated."""
    arguments = WORKLOADS[op].arguments(draw, *sizes)
    with contextlib.ExitStack() as stack:
        if resident:
            if not (name := next((name for name in arguments if name.endswith("weight")), None)):
                raise typer.BadParameter(f"{op} has no weight to keep.", param_hint="--resident")
            arguments[name] = client.put(name, arguments[name])
            stack.callback(client.delete, name)
        yield _bind(client, op, arguments, draw, backward)


@contextlib.contextmanager
def _training(
    client: Client, sizes: list[int], draw: Draw, callers: int, multi_hot: bool
) -> Iterator[Callable[[], object]]:
    """A step, of one of as many models as there are callers."""
    (batch_size, most_rows, width), idle = sizes, queue.SimpleQueue[list[Handle]]()
    rows = capped(most_rows)
    drawn = batches(batch_size, rows, MULTI_HOT if multi_hot else ONE_HOT)
    ids, upstream = itertools.cycle(list(itertools.islice(drawn, _BATCHES))), draw.floats(batch_size, len(rows) * width)

    def step() -> None:
        tables = idle.get()
        try:
            train_step(client, tables, next(ids), upstream)
        finally:
            idle.put(tables)

    try:
        for caller in range(callers):
            idle.put(put_tables(client, rows, width, f"model-{caller}-table"))
        yield step
    finally:
        for name in client.list_parameters():
            if name.startswith("model-"):
                client.delete(name)


def _bind(client: Client, op: str, arguments: Arguments, draw: Draw, backward: bool) -> Callable[[], object]:
    if backward:
        upstream = draw.floats(*client.forward(op, **arguments).output.shape)
        return functools.partial(client.backward, op, upstream, **arguments)
    if op in ("cross_entropy", "linear_cross_entropy"):
        return functools.partial(getattr(client, op), *arguments.values())
    return functools.partial(client.forward, op, **arguments)


def _measure(call: Callable[[], object], callers: int, seconds: float, op: str, pages: list[str]) -> dict[str, Any]:
    _load(call, callers, _WARM_UP_SHARE * seconds)
    before = [Samples.scrape(page) for page in pages]
    started = time.perf_counter()
    latencies = _load(call, callers, seconds)
    elapsed = time.perf_counter() - started
    served = Samples.together(Samples.scrape(page).since(earlier) for page, earlier in zip(pages, before, strict=True))

    # Means add up, which percentiles do not. Wire is all that is left: the SDK, the transport and the checks.
    mean = float(np.mean(latencies))
    counted = op
    if op in ("embedding", "embedding_bag") and not served.total("lossd_request_seconds_count", op=op):
        counted = TABLES  # as which the SDK sends a lookup whose repeated rows travel once
    queued, compute = (served.mean(f"lossd_{phase}_seconds", op=counted) for phase in ("queue", "compute"))
    timed = int(served.total("lossd_request_seconds_count", op=counted))
    if op == TABLES and queued is not None and compute is not None:  # a step is two calls of the op and an update
        queued, compute, timed = 2 * queued, 2 * compute + (served.mean("lossd_step_seconds") or 0), timed // 2
    if pages and abs(timed - len(latencies)) > callers:  # a server counts a call after it has answered
        typer.echo(
            f"lossd: the metrics count {timed:,} calls of {op} for the {len(latencies):,} that were sent, "
            "so the split includes other callers or leaves out a server.",
            err=True,
        )
    return {
        "calls": len(latencies),
        "calls_per_second": len(latencies) / elapsed,
        **{f"p{rank}_ms": milliseconds(float(np.percentile(latencies, rank))) for rank in (50, 90, 99)},
        "mean_ms": milliseconds(mean),
        "wire_ms": None if queued is None or compute is None else milliseconds(mean - queued - compute),
        "queue_ms": milliseconds(queued),
        "compute_ms": milliseconds(compute),
    }


def _load(call: Callable[[], object], callers: int, seconds: float) -> list[float]:
    """The seconds that each call took. Every caller makes at least one, and the first error ends the run."""
    stop = threading.Event()

    def keep_calling() -> list[float]:
        latencies: list[float] = []
        while not (latencies and stop.is_set()):
            started = time.perf_counter()
            call()
            latencies.append(time.perf_counter() - started)
        return latencies

    with ThreadPoolExecutor(callers) as pool:
        try:
            futures = [pool.submit(keep_calling) for _ in range(callers)]
            wait(futures, seconds, FIRST_EXCEPTION)
        finally:
            stop.set()
    return list(itertools.chain.from_iterable(future.result() for future in futures))
