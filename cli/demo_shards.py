"""The demo's second half: a click model whose table is held and trained by two shards, and never by this process."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from rich.console import Console
from rich.progress import track

from lossd.client import Client, Normal, PrivateServer, connect
from lossd.protos.shards import Shard
from lossd.protos.tensors import Array

from .demo_view import chart, check_fell, starting
from .samples import Samples
from .tables import batches

_ROWS, _WIDTH = 2_000_000, 64
_BATCH, _BAG = 512, 8
_MOST_STEPS, _CHECKS = 200, 5


def train_on_shards(console: Console, steps: int) -> None:
    with contextlib.ExitStack() as stack:
        with starting(console, "Starting two shards"):
            servers = _start(2, stack)
        client = stack.enter_context(connect(shards=[each.address for each in servers]))
        console.print(f"A click model looks up bags of {_BAG} items in a table of {_ROWS:,} by {_WIDTH} on the shards.")
        curve = _train(client, min(steps, _MOST_STEPS), console)
        pages = [Samples.scrape(str(each.metrics_address)) for each in servers]
    memory = {f"shard {index}": page.total("lossd_resident_bytes") for index, page in enumerate(pages)}
    chart(console, "Held-out loss", {f"step {step}": loss for step, loss in curve.items()}, "{:.3f}")
    chart(
        console,
        "Memory: each shard's half of the table and its optimizer state, and all of this process",
        {name: nbytes / 2**20 for name, nbytes in (memory | {"worker": psutil.Process().memory_info().rss}).items()},
        "{:,.0f} MiB",
    )
    check_fell(console, list(curve.values()))


def _start(count: int, stack: contextlib.ExitStack) -> list[PrivateServer]:
    folder = stack.enter_context(tempfile.TemporaryDirectory())

    def start(shard: Shard) -> PrivateServer:
        return stack.enter_context(PrivateServer(metrics=True, state_dir=folder, shard=str(shard)))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(start, Shard.all(count)))


def _examples() -> Iterator[tuple[Array, Array]]:
    """Bags of items, and whether each led to a click. It does if most of its items are of the liked half."""
    is_liked = np.random.default_rng(0).integers(2, size=_ROWS, dtype=bool)
    for (ids,) in batches(_BATCH, [_ROWS], [_BAG]):
        yield ids, (is_liked[ids].mean(axis=1) > 0.5).astype(np.int64)


def _train(client: Client, steps: int, console: Console) -> dict[int, float]:
    """The held-out loss by step."""
    table = client.put("items", Normal((_ROWS, _WIDTH), std=0.01), trainable=True)
    head = np.random.default_rng(1).standard_normal((_WIDTH, 2), np.float32) / _WIDTH**0.5
    examples = _examples()
    held_out = next(examples)

    def loss_and_gradient(ids: Array, clicks: Array) -> tuple[float, Array]:
        out = client.cross_entropy(client.embedding_bags([ids], [table]) @ head, clicks)
        return float(out.loss), out.grad @ head.T

    curve = {0: loss_and_gradient(*held_out)[0]}
    for step, (ids, clicks) in enumerate(
        track(itertools.islice(examples, steps), "Training", steps, console=console), 1
    ):
        client.accumulate("embedding_bags", loss_and_gradient(ids, clicks)[1], inputs=[ids], tables=[table], defer=True)
        client.step(table, "rowwise_adagrad", lr=0.05)
        if step % max(1, steps // _CHECKS) == 0 or step == steps:
            curve[step] = loss_and_gradient(*held_out)[0]
    return curve
