"""Sums runs of picked rows, in registers: a bag's rows of a table, or a row's shares of an upstream gradient."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .gather import BLOCK
from .rows import AHEAD, for_usual_widths, itemsize_of
from .simd import tiles
from .simd.lanes import (
    WIDTH,
    Pointer,
    cast,
    compiled,
    fma,
    inlined,
    is_null,
    load,
    load_before,
    pointer_to,
    store,
    store_before,
)


class Rows(NamedTuple):
    """Row k starts at `address` + k·`step`."""

    address: int
    step: int


class _Terms(NamedTuple):
    """Term k is factors[k] times row picks[k] of `source`."""

    source: Rows
    picks: Pointer
    factors: Pointer  # null for ones
    last: int


@inlined
def _term(terms: _Terms, width: int, k: int, at: int) -> tuple[Pointer, Any]:
    address, step = terms.source
    if not at:
        tiles.prefetch_bytes(
            address + terms.picks[min(k + AHEAD, terms.last)] * step, width * itemsize_of(terms.factors)
        )
    row = pointer_to(address + terms.picks[k] * step, terms.factors)
    return row, cast(1, row) if is_null(terms.factors) else cast(terms.factors[k], row)


@inlined
def _sum_block(terms: _Terms, width: int, start: int, end: int, out: Pointer) -> None:
    zero, at = cast(-0.0 if start < end else 0.0, out), 0
    while at + 4 * WIDTH <= width:
        a = b = c = d = zero
        for k in range(start, end):
            row, factor = _term(terms, width, k, at)
            a, b = fma(load(row, at), factor, a), fma(load(row, at + WIDTH), factor, b)
            c, d = fma(load(row, at + 2 * WIDTH), factor, c), fma(load(row, at + 3 * WIDTH), factor, d)
        store(out, at, a)
        store(out, at + WIDTH, b)
        store(out, at + 2 * WIDTH, c)
        store(out, at + 3 * WIDTH, d)
        at += 4 * WIDTH
    while at < width:
        a = zero
        for k in range(start, end):
            row, factor = _term(terms, width, k, at)
            a = fma(load_before(row, at, width), factor, a)
        store_before(out, at, width, a)
        at += WIDTH


@inlined
def _sum(terms: _Terms, width: int, start: int, end: int, out: Pointer, exact: Pointer) -> None:
    """The blocks of a long run are added up in `exact`."""
    block = start
    while True:
        _sum_block(terms, width, block, min(block + BLOCK, end), out)
        if end - start <= BLOCK:
            return
        for at in range(0, width, WIDTH):
            part = cast(load_before(out, at, width), exact)
            store(exact, at, part + load(exact, at) if block > start else part)
        block += BLOCK
        if block >= end:
            break
    for at in range(0, width, WIDTH):
        store_before(out, at, width, cast(load(exact, at), out))


@for_usual_widths
def _sum_each(
    width: int,
    tile: Pointer,
    exact: Pointer,
    terms: _Terms,
    bounds: Pointer,
    runs: int,
    target: Rows,
    places: Pointer,
    filled: int,
) -> None:
    row_bytes = width * itemsize_of(tile)
    for k in range(bounds[0], min(bounds[0] + AHEAD, bounds[runs])):
        tiles.prefetch_bytes(terms.source.address + terms.picks[k] * terms.source.step, row_bytes)
    for run in range(runs):
        place, upcoming = run, min(run + AHEAD // 2, runs - 1)
        if not is_null(places):
            place, upcoming = places[place], places[upcoming]
        tiles.prefetch_bytes(target.address + upcoming * target.step, row_bytes)
        out = pointer_to(target.address + place * target.step, tile)
        _sum(terms, width, bounds[run], bounds[run + 1], tile if place < filled else out, exact)
        if place < filled:
            for at in range(0, width, WIDTH):
                store_before(out, at, width, load_before(out, at, width) + load(tile, at))


@compiled
def sum_runs(
    width: int,
    source: Rows,
    picks: NDArray[Any],
    factors: NDArray[Any],
    bounds: NDArray[Any],
    target: Rows,
    places: NDArray[Any],
    filled: int,
) -> None:
    """Run i has the terms from bounds[i] to bounds[i + 1], and term k is factors[k] times row picks[k] of `source`.

    Its sum goes to row places[i] of `target`, and is added to that if it is among the first `filled`. Without `factors`
    they are ones, and without `places` sum i goes to row i.
    """
    tile, exact, start = np.zeros(width + WIDTH, factors.dtype), np.empty(width + WIDTH), tiles.elements_of
    terms = _Terms(source, start(picks), start(factors), len(picks) - 1)
    _sum_each(width, start(tile), start(exact), terms, start(bounds), len(bounds) - 1, target, start(places), filled)
    _keep(tile, exact, picks, factors, bounds, places)


@compiled
def _keep(*arrays: Any) -> None:
    """Numba frees an array after its last use by name, which pointers into it do not count as."""
