"""A recommender's workload: 26 tables of very different sizes, and ids of which a few are frequent."""

from collections.abc import Iterator, Sequence

import numpy as np

from lossd.client import Client, Handle, Normal
from lossd.protos.tensors import Array

_MILLION = 1_000_000
ROWS = (
    *(1460, 583, _MILLION, _MILLION, 305, 24, 12517, 633, 3, 93145, 5683, _MILLION, 3194),
    *(27, 14992, _MILLION, 10, 5652, 2173, 4, _MILLION, 18, 15, 286181, 105, 142572),
)
ONE_HOT = (1,) * len(ROWS)
MULTI_HOT = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1  # ids in a bag
WIDTH = 64

_SCATTER = 2654435761  # a prime, so that multiplying by it permutes a table's rows


def capped(most_rows: int) -> list[int]:
    """The tables' rows, where the largest have `most_rows`."""
    return [most_rows if rows == _MILLION else min(rows, most_rows) for rows in ROWS]


def batches(
    size: int,
    rows: Sequence[int] = ROWS,
    lengths: Sequence[int] = ONE_HOT,
    *,
    uniform: bool = False,
    by_frequency: bool = False,
    seed: int = 0,
) -> Iterator[list[Array]]:
    """Endless batches: for each table, (size, length) ids that are log-uniform, or else `uniform`.

    The frequent ones are scattered over the table, or with `by_frequency` are its first rows.
    """
    rng = np.random.default_rng(seed)

    def draw(height: int, length: int) -> Array:
        if uniform:
            return rng.integers(height, size=(size, length))
        ranks = np.exp(rng.random((size, length)) * np.log(height + 1)).astype(np.int64) - 1
        return np.asarray(ranks if by_frequency else ranks * _SCATTER % height)

    while True:
        yield [draw(height, length) for height, length in zip(rows, lengths, strict=True)]


def put_tables(client: Client, rows: Sequence[int], width: int, prefix: str = "table") -> list[Handle]:
    return [
        client.put(f"{prefix}-{number}", Normal((height, width), std=0.01), trainable=True)
        for number, height in enumerate(rows)
    ]


def train_step(client: Client, tables: Sequence[Handle], ids: Sequence[Array], upstream: Array) -> None:
    """The lookup, its backward pass from a given upstream gradient, and the update."""
    client.embedding_bags(ids, tables)
    client.accumulate("embedding_bags", upstream, inputs=ids, tables=tables, defer=True)
    client.step(tables, "rowwise_adagrad")
