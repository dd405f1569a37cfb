"""Random calls of embedding_bags, and PyTorch's results for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from .oracle import normal, pick


class Call(NamedTuple):
    inputs: list
    chosen: list  # the number of each input's table
    mode: list
    padding_idx: list

    def arguments(self, tables):
        return {
            "inputs": self.inputs,
            "tables": [tables[number] for number in self.chosen],
            "mode": self.mode,
            "padding_idx": self.padding_idx,
        }

    def in_torch(self, tables):
        """`tables` are float64 tensors."""
        parts = []
        for given, number, mode, padding_idx in zip(*self, strict=True):
            ids, offsets, weights = (*given, None)[:3] if isinstance(given, tuple) else (given, None, None)
            ids, offsets = (None if each is None else torch.tensor(each.astype("int64")) for each in (ids, offsets))
            weights = None if weights is None else torch.tensor(weights.astype("float64"))
            options = {"mode": mode, "per_sample_weights": weights, "padding_idx": padding_idx}
            parts.append(embedding_bag(ids, tables[number], offsets, **options))
        return torch.cat(parts, dim=1)


def random_tables(rng, shapes, dtype="float32"):
    return [normal(rng, shape, dtype, scale=1) for shape in shapes]


def as_leaves(tables):
    return [torch.tensor(table.astype("float64"), requires_grad=True) for table in tables]


def random_call(rng, shapes, batch_size, modes=("sum", "mean", "max"), longest=5):
    """Each table serves one feature, and the first a second one too."""
    call = Call([], [*range(len(shapes)), 0], [], [])
    for number in call.chosen:
        height, mode = shapes[number][0], pick(rng, *modes)
        if pick(rng, True, False):
            given = rng.integers(height, size=(batch_size, pick(rng, 1, 1, longest)))
        else:
            lengths = rng.integers(longest + 1, size=batch_size)
            given = rng.integers(height, size=lengths.sum()), np.cumsum(lengths) - lengths
            if mode == "sum" and pick(rng, True, False):
                given += (normal(rng, lengths.sum(), scale=1),)
        call.inputs.append(given)
        call.mode.append(mode)
        call.padding_idx.append(pick(rng, None, None, 1, -1))
    return call
