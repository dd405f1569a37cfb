"""`lossd demo`: training in NumPy, with a loss from a private server, and then a table that lives on two shards."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from lossd.client import Client, PrivateServer, connect
from lossd.protos.tensors import Array

from .demo_shards import train_on_shards
from .demo_view import chart, check_fell, starting
from .language_model import CONTEXT, Corpus, Model
from .samples import Samples

_ROWS = 32  # for each worker and step
_CHECKS = 10
_LONGEST_SECONDS = 10.0  # of training, on a slow machine


@dataclass
class _Record:
    curve: dict[int, float] = field(default_factory=dict)  # the held-out loss by step
    latencies: list[float] = field(default_factory=list)


def demo(
    workers: Annotated[int, typer.Option(min=1, max=64, help="Workers that share each step.")] = 4,
    steps: Annotated[int, typer.Option(min=1, help="Steps to take, within ten seconds.")] = 600,
    learning_rate: Annotated[float, typer.Option(min=0, help="Adam's step size.")] = 0.005,
) -> None:
    """Train a small next-word model through a private server, and then a table over two shards."""
    console = Console(highlight=False)
    rng = np.random.default_rng(0)
    corpus = Corpus.load(rng)
    with starting(console, "Starting a private server"):
        server = PrivateServer(metrics=True)
    with server, connect(server.address) as client:
        console.print(
            f"{workers} workers learn to predict the next word of Python's reference,\n"
            f"from {len(corpus.training):,} examples and a vocabulary of {len(corpus.vocabulary):,}."
        )
        record = _train(client, corpus, rng, workers, steps, learning_rate, console)
        batches = _batch_sizes(str(server.metrics_address))

    chart(console, "Held-out loss", {f"step {step}": loss for step, loss in record.curve.items()}, "{:.3f}")
    chart(console, "The server's batches, by the calls in them", batches, "{:,.0f}")
    percentiles = {f"p{p}": 1000 * float(np.percentile(record.latencies, p)) for p in (50, 90, 99)}
    chart(
        console,
        f"Latency of {len(record.latencies):,} calls, as busy workers saw it",
        percentiles,
        "{:.2f} ms",
    )
    check_fell(console, list(record.curve.values()))
    train_on_shards(console, steps)


def _train(
    client: Client,
    corpus: Corpus,
    rng: np.random.Generator,
    workers: int,
    steps: int,
    rate: float,
    console: Console,
) -> _Record:
    model, record = Model(len(corpus.vocabulary), rng), _Record()

    def evaluate(step: int) -> None:
        logits, _ = model.forward(corpus.held_out[:, :CONTEXT])
        out = client.forward("cross_entropy", input=logits, target=corpus.held_out[:, CONTEXT])
        record.curve[step] = float(out.output)

    def gradients(rows: Array) -> list[Array]:
        logits, hidden = model.forward(rows[:, :CONTEXT])
        started = time.perf_counter()
        # Each worker divides by the whole step's rows, so their gradients add up to the mean's.
        out = client.cross_entropy(logits, rows[:, CONTEXT], denominator=workers * _ROWS)
        record.latencies.append(time.perf_counter() - started)
        return model.backward(rows[:, :CONTEXT], hidden, out.grad)

    evaluate(0)
    ends = time.monotonic() + _LONGEST_SECONDS
    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool, Progress(console=console) as progress:
        for step in progress.track(range(1, steps + 1), description="Training"):
            shares = pool.map(gradients, rng.choice(corpus.training, (workers, _ROWS)))
            model.step([np.sum(parts, axis=0) for parts in zip(*shares, strict=True)], rate)
            if time.monotonic() > ends:
                break
            if step % max(1, steps // _CHECKS) == 0:
                evaluate(step)
    evaluate(step)
    return record


def _batch_sizes(metrics_address: str) -> dict[str, float]:
    return {
        f"{low + 1:g}" if low + 1 == high else f"{low + 1:g} to {high:g}": count
        for low, high, count in Samples.scrape(metrics_address).buckets("lossd_batch_requests")
    }
