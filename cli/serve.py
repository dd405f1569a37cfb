"""`lossd serve`."""

import asyncio
import contextlib
import enum
import json
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from lossd.protos.addresses import absolute_path
from lossd.protos.errors import LossdError
from lossd.protos.shards import WHOLE, Shard
from lossd.server import Settings, StartupError
from lossd.server.app.devices import WrapBackend
from lossd.server.app.lifecycle import Server, running
from lossd.server.app.owner import end_with_owner
from lossd.server.app.settings import MOST_THREADS, half_the_memory, parse_device, parse_size, usable_cpus
from lossd.server.kernels import DeviceLost
from lossd.server.telemetry.logs import start_logging

from .reporting import failure
from .stopping import exit_on_stop_signals, stop_signals

_log = logging.getLogger("lossd")

# Slurm and systemd send these to every process of a job. The owner may answer one by saving, and needs its server then.
_OWNERS_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 10**6:
        raise typer.BadParameter(f"{text!r} is not a number of seconds from 0 to a million.")
    return float(text)


def _parser(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Typer would drop a ValueError's message."""

    def parse_option(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parse_option


_device, _size, _shard = _parser(parse_device), _parser(parse_size), _parser(Shard.parse)


def _option(name: str, doc: str, **details: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"LOSSD_{name.upper().replace('-', '_')}", help=doc, **details)


def _file(name: str, doc: str) -> Any:
    return _option(name, doc, metavar="FILE", parser=absolute_path, rich_help_panel="Security")


def serve(
    context: typer.Context,
    listen: Annotated[str, _option("listen", "HOST:PORT or unix:PATH.")] = Settings.listen,
    metrics: Annotated[str, _option("metrics", "HOST:PORT for Prometheus and probes, or 'off'.")] = str(
        Settings.metrics
    ),
    device: Annotated[
        str, _option("device", "auto, cpu, cuda or cuda:N.", parser=_device, metavar="DEVICE")
    ] = Settings.device,
    threads: Annotated[
        int | None, _option("threads", "Compute threads.", min=1, max=MOST_THREADS, show_default="the usable CPUs")
    ] = None,
    memory_limit: Annotated[
        int | None,
        _option(
            "memory-limit",
            "What calls in flight and resident parameters may hold.",
            parser=_size,
            metavar="SIZE",
            show_default="half the memory",
        ),
    ] = None,
    device_memory_limit: Annotated[
        int | None,
        _option(
            "device-memory-limit",
            "What the server may take of a GPU's memory.",
            parser=_size,
            metavar="SIZE",
            show_default="90% of what is free",
        ),
    ] = None,
    drain_seconds: Annotated[
        float, _option("drain-seconds", "How long calls may go on after SIGTERM.", parser=_seconds, metavar="SECONDS")
    ] = Settings.drain_seconds,
    connection_seconds: Annotated[
        float,
        _option(
            "connection-seconds",
            "How often clients are asked to reconnect, and so to find new replicas; 0 for never.",
            parser=_seconds,
            metavar="SECONDS",
        ),
    ] = Settings.connection_seconds,
    load: Annotated[
        list[Path] | None,
        _option(
            "load",
            "A safetensors file, or a model's folder, whose tensors every run can read. "
            "Those in FP8 or another type that lossd lacks are skipped. May be repeated.",
            metavar="PATH",
        ),
    ] = None,
    shard: Annotated[
        Any,
        _option(
            "shard",
            "Hold only this shard's rows of every parameter. The index counts from 0.",
            parser=_shard,
            metavar="INDEX/COUNT",
        ),
    ] = None,
    name: Annotated[
        str | None, _option("name", "Makes the server save its parameters when it stops, and restore them at start.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        _option(
            "state-dir",
            "Where checkpoints go.",
            parser=absolute_path,
            metavar="DIR",
            show_default="the user's state folder",
        ),
    ] = None,
    tls_cert: Annotated[Path | None, _file("tls-cert", "The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, _file("tls-key", "The certificate's key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _file("tls-client-ca", "Require client certificates that these authorities signed.")
    ] = None,
    token_file: Annotated[
        Path | None, _file("token-file", "Require one of these tokens, one a line. Or set LOSSD_TOKEN to one.")
    ] = None,
    insecure: Annotated[
        bool,
        _option("insecure", "Listen beyond loopback even without TLS or authentication.", rich_help_panel="Security"),
    ] = False,
    log_level: Annotated[
        LogLevel, _option("log-level", "The least that is logged.", case_sensitive=False)
    ] = LogLevel.INFO,
    log_format: Annotated[
        LogFormat, _option("log-format", "The form of the log's lines.", case_sensitive=False)
    ] = LogFormat.TEXT,
    default_gpu: Annotated[int, typer.Option(hidden=True)] = 0,
    per_host: Annotated[int, typer.Option(hidden=True, min=1)] = 1,  # servers that divide the default limits
    private_to: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a server. Once it is ready it prints its addresses, as a line of JSON."""
    start_logging(log_level, as_json=log_format is LogFormat.JSON)
    exported = None if metrics.strip().lower() == "off" else metrics
    limits: dict[str, Any] = {
        "threads": threads or max(1, usable_cpus() // per_host),
        "memory_limit": memory_limit or half_the_memory() // per_host,
        "device_memory_limit": device_memory_limit,
    }
    settings = Settings(
        listen,
        exported,
        device,
        default_gpu=default_gpu,
        drain_seconds=drain_seconds,
        connection_seconds=connection_seconds,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
        token_file=token_file,
        token=os.environ.get("LOSSD_TOKEN", "").strip(),
        insecure=insecure,
        load=[absolute_path(path) for path in load or ()],
        shard=shard or WHOLE,
        name=name,
        state_dir=state_dir,
        **{setting: limit for setting, limit in limits.items() if limit},
    )
    exit_on_stop_signals()  # until it is ready, there is nothing to drain or save
    try:
        asyncio.run(_serve(settings, private_to, context.obj))
    except (StartupError, DeviceLost, LossdError) as error:
        if log_format is LogFormat.TEXT:
            raise failure(error) from None
        _log.error("%s", error)
        raise typer.Exit(1) from None


async def _serve(settings: Settings, owner: int | None, wrap: WrapBackend | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    ready: asyncio.Future[Server] = loop.create_future()
    with contextlib.ExitStack() as stack:
        if owner:
            stack.callback(loop.create_task(end_with_owner(owner, settings.listen, ready)).cancel)
        async with running(settings, stop.set, wrap) as server:
            ready.set_result(server)
            for number in _OWNERS_SIGNALS if owner else stop_signals():
                loop.add_signal_handler(number, (lambda: None) if owner else stop.set)
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps({"listen": server.listen, "metrics": server.metrics}), flush=True)
            await stop.wait()
            stack.close()
