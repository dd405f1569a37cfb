"""The CPU's row softmax: see `Backend.row_softmax` for what it computes.

Each group of positions is read from memory once, worked on in cache, and written once.
Importing this module compiles the kernel, or loads it from the cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, types
from numpy.typing import NDArray

from lossd.server.kernels.backend import SoftmaxOptions

from .compiler import kernel
from .simd import tiles
from .simd.elementary import exp, log1p, tanh, weighted
from .simd.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    cast,
    compiled,
    every,
    fma,
    inlined,
    is_null,
    load,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    some,
    store,
    where,
)
from .simd.tiles import Group, Operand, View

# Tile elements that are summed in the arithmetic type before the sum moves on in float64.
_BLOCK = 16 * WIDTH
_TILES = 3
_CONFIDENT = 1.125  # a sum of exponentials below which the max's 1 drowns the other terms


class _Call(NamedTuple):
    """The kernel's arguments as bare addresses, which are 0 for those left out.

    Unlike arrays, Numba passes these on without counting references.
    """

    options: SoftmaxOptions
    logits: View
    probabilities: View
    grad: View
    grad_probabilities: View
    labels: Pointer
    weight: Pointer
    scale: Pointer
    loss: Pointer
    lse: Pointer
    entropy: Pointer
    argmax: Pointer
    dense: bool  # whether q has more than the label's term
    describes: bool  # whether lse, entropy or argmax is wanted
    z: Pointer  # the tiles; `exps` is `z` unless z is needed later
    exps: Pointer
    q: Pointer


@compiled
def _scale_and_cap(z: Pointer, group: Group, logit_scale: float, softcap: float) -> Lanes:
    """Transform the tile, and return its new maximum in each lane."""
    max_logit = cast(-np.inf, z)
    for at in range(0, group.end, WIDTH):
        logit = load(z, at)
        if softcap:
            logit = where(logit == -np.inf, logit, softcap * tanh(logit * (logit_scale / softcap)))
        else:
            logit = logit * logit_scale
        store(z, at, logit)
        max_logit = maximum(logit, max_logit)
    return max_logit


@inlined
def _exponentiate(call: _Call, group: Group, max_logit: Lanes) -> Lanes:
    """Fill the `exps` tile with exp(z − max) and return its sum."""
    # This loop is bound by arithmetic, so the next group can arrive from memory meanwhile.
    upcoming, pace = tiles.upcoming(call.logits, group)
    sum_exp = cast(0, np.float64)
    for block in range(0, group.end, _BLOCK):
        partial = cast(0, max_logit)
        for at in range(block, min(block + _BLOCK, group.end), WIDTH):
            prefetch(upcoming + at * pace)
            value = exp(load(call.z, at) - max_logit)
            store(call.exps, at, value)
            partial += value
        sum_exp += cast(partial, np.float64)
    return tiles.sum_across(cast(sum_exp, max_logit), group)


@compiled
def _sum_below_max(exps: Pointer, group: Group) -> Lanes:
    """The sum of the terms below 1, which keeps a confident position's small loss and gradient accurate."""
    sum_exp = cast(0, np.float64)
    for block in range(0, group.end, _BLOCK):
        partial = cast(0, exps)
        for at in range(block, min(block + _BLOCK, group.end), WIDTH):
            value = load(exps, at)
            partial += where(value < 1, value, 0)
        sum_exp += cast(partial, np.float64)
    return tiles.sum_across(cast(sum_exp, exps), group)


@compiled
def _dense_target(call: _Call, group: Group, max_logit: Lanes) -> tuple[Lanes, Lanes]:
    """Fill the `q` tile with all of q but the label's term, and return its Σq and q·s."""
    smoothing = call.options.smoothing
    even_share, kept = cast(smoothing / group.classes, max_logit), cast(1 - smoothing, max_logit)
    if call.probabilities.address:
        tiles.read(call.probabilities, group, call.q, 0.0)
    mass = dot = cast(0, np.float64)
    for block in range(0, group.end, _BLOCK):
        partial_mass = partial_dot = cast(0, max_logit)
        for at in range(block, min(block + _BLOCK, group.end), WIDTH):
            share = fma(load(call.q, at), kept, even_share) if call.probabilities.address else even_share
            q = tiles.class_weights(call.weight, group, at) * share
            store(call.q, at, q)
            partial_mass += q
            partial_dot += weighted(q, load(call.z, at) - max_logit)
        mass += cast(partial_mass, np.float64)
        dot += cast(partial_dot, np.float64)
    return tiles.sum_across(cast(mass, max_logit), group), tiles.sum_across(cast(dot, max_logit), group)


@compiled
def _describe(call: _Call, group: Group, max_logit: Lanes, sum_exp: Lanes, log_sum_exp: Lanes) -> None:
    """Write `lse`, `entropy` and `argmax`."""
    sum_exp_logit = cast(0, np.float64)
    first_max = first_nan = cast(group.classes, np.int64)
    for at in range(0, group.end, WIDTH):
        logit, classes = load(call.z, at), tiles.classes_at(group, at)
        sum_exp_logit += cast(weighted(load(call.exps, at), logit - max_logit), np.float64)
        first_max = where(logit == max_logit, minimum(classes, first_max), first_max)
        first_nan = where(logit != logit, minimum(classes, first_nan), first_nan)
    first_max, first_nan = tiles.minimum_across(first_max, group), tiles.minimum_across(first_nan, group)
    has_nan = first_nan < group.classes
    # Without a NaN among the logits, a NaN sum_exp means that the max is infinite.
    lse = where(has_nan, np.nan, where(sum_exp != sum_exp, max_logit, max_logit + log_sum_exp))
    tiles.write_positions(call.lse, group, lse)
    tiles.write_positions(
        call.entropy, group, log_sum_exp - tiles.sum_across(cast(sum_exp_logit, max_logit), group) / sum_exp
    )
    tiles.write_positions(call.argmax, group, where(has_nan, first_nan, first_max))


@compiled
def _write_grad_probabilities(call: _Call, group: Group, max_logit: Lanes, log_sum_exp: Lanes, scale: Lanes) -> None:
    factor = scale * (call.options.smoothing - 1)
    for at in range(0, group.end, WIDTH):
        log_softmax = load(call.z, at) - max_logit - log_sum_exp
        store(call.q, at, weighted(factor * tiles.class_weights(call.weight, group, at), log_softmax))
    tiles.write(call.grad_probabilities, group, call.q, cast(1, max_logit))


@compiled
def _chain_softcap(z: Pointer, gradient: Pointer, group: Group, softcap: float) -> None:
    for at in range(0, group.end, WIDTH):
        ratio = maximum(-1, load(z, at) / softcap)
        store(gradient, at, load(gradient, at) * (1 - ratio) * (1 + ratio))


@compiled
def _clear(tile: Pointer, group: Group, lanes: Lanes) -> None:
    for at in range(0, group.end, WIDTH):
        store(tile, at, where(lanes, 0, load(tile, at)))


@njit(inline="always")  # before LLVM sees it, which saves optimising it twice
def _softmax_group(call: _Call, group: Group) -> None:
    options, z, exps = call.options, call.z, call.exps
    zero = cast(0, z)
    labelled = not is_null(call.labels)
    ignored, labels = zero != zero, cast(0, np.int64)
    if labelled:
        labels = tiles.read_positions(call.labels, group)
        ignored = labels == options.ignore_index
        labels = where(ignored, 0, labels)
    slots = tiles.slots_of(labels, group)

    # The gradient is built in `exps`, but for a last factor that is applied as it is written.
    loss = last_factor = zero
    if call.describes or not every(ignored):
        max_logit = tiles.read(call.logits, group, z, -np.inf)
        if options.softcap or options.logit_scale != 1:
            max_logit = _scale_and_cap(z, group, options.logit_scale, options.softcap)
        max_logit = tiles.maximum_across(max_logit, group)

        label_term = mass = dot = zero
        if call.dense:
            mass, dot = _dense_target(call, group, max_logit)
        if labelled:
            label_term = cast(1 - options.smoothing, z)
            if not is_null(call.weight):
                label_term = label_term * tiles.pick(call.weight, labels, group)
            mass += label_term
            dot += weighted(label_term, tiles.pick(z, slots, group) - max_logit)

        sum_exp = _exponentiate(call, group, max_logit)
        rest = sum_exp - 1
        if some(sum_exp < _CONFIDENT):
            rest = where(sum_exp < _CONFIDENT, _sum_below_max(exps, group), rest)
        log_sum_exp = log1p(rest)
        loss = mass * log_sum_exp - dot
        if options.z_loss:
            lse = max_logit + log_sum_exp
            loss += options.z_loss * lse * lse
            mass += 2 * options.z_loss * lse
        if call.describes:
            _describe(call, group, max_logit, sum_exp, log_sum_exp)

        scale = tiles.read_positions(call.scale, group)
        if call.grad.address:
            last_factor = scale * options.logit_scale
            if call.dense or options.z_loss:
                factor = mass / sum_exp
                for at in range(0, group.end, WIDTH):
                    store(exps, at, load(exps, at) * factor - (load(call.q, at) if call.dense else zero))
                if labelled:
                    tiles.place(exps, slots, group, tiles.pick(exps, slots, group) - label_term)
            else:
                # m·softmax − q is (exps − sum_exp·t)·m/sum_exp, which saves that pass.
                last_factor = last_factor * (mass / sum_exp)
                tiles.place(exps, slots, group, tiles.pick(exps, slots, group) - 1 - rest)
            if options.softcap:
                _chain_softcap(z, exps, group, options.softcap)
        if call.grad_probabilities.address:
            _write_grad_probabilities(call, group, max_logit, log_sum_exp, scale)

    tiles.write_positions(call.loss, group, where(ignored, 0, loss))
    if call.grad.address:
        if some(ignored):
            _clear(exps, group, ignored)
        tiles.write(call.grad, group, exps, where(ignored, 0, last_factor))


def _signature(real: Any) -> Any:
    operands, array = [tiles.OPERAND_TYPE] * 4, tiles.array_type
    positions = [array(types.int64, 3)] * 2 + [array(real, 3)] * 4
    options = [types.int64] + [types.float64] * 4
    return types.void(*operands, *positions, array(real, 1), array(real, 1), types.boolean, *options)


@kernel([_signature(types.float32), _signature(types.float64)])
def _row_softmax(
    logits: Operand,
    probabilities: Operand,
    grad: Operand,
    grad_probabilities: Operand,
    labels: NDArray[Any],
    argmax: NDArray[Any],
    scale: NDArray[Any],
    loss: NDArray[Any],
    lse: NDArray[Any],
    entropy: NDArray[Any],
    weight: NDArray[Any],
    scratch: NDArray[Any],
    wide: bool,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
    softcap: float,
    logit_scale: float,
) -> None:
    outers, classes, inners, _ = logits[0].shape
    describes = lse.size + entropy.size + argmax.size > 0
    keeps_z = describes or softcap != 0 or grad_probabilities[0].size > 0
    start = (np.int64(scratch.ctypes.data) + 63) & -64
    size = (scratch.size - WIDTH) // _TILES * scratch.itemsize
    call = _Call(
        SoftmaxOptions(ignore_index, smoothing, z_loss, softcap, logit_scale),
        tiles.view_of(logits),
        tiles.view_of(probabilities),
        tiles.view_of(grad),
        tiles.view_of(grad_probabilities),
        tiles.elements_of(labels),
        tiles.elements_of(weight),
        tiles.elements_of(scale),
        tiles.elements_of(loss),
        tiles.elements_of(lse),
        tiles.elements_of(entropy),
        tiles.elements_of(argmax),
        probabilities[0].size > 0 or smoothing != 0,
        describes,
        pointer_to(start, scratch),
        pointer_to(start + size if keeps_z else start, scratch),
        pointer_to(start + 2 * size, scratch),
    )
    down, right = tiles.group_shape(outers, inners, wide)
    for outer in range(0, outers, down):
        for inner in range(0, inners, right):
            _softmax_group(call, tiles.group_at(outer, inner, (outers, classes, inners), wide))


_NO_INTEGERS = np.empty((0, 0, 0), np.int64)
_NO_REALS = {np.dtype(real): (np.empty((0, 0, 0), real), np.empty(0, real)) for real in ("float32", "float64")}


def row_softmax(
    options: SoftmaxOptions,
    *,
    logits: NDArray[Any],
    scale: NDArray[Any],
    labels: NDArray[Any] = _NO_INTEGERS,
    probabilities: NDArray[Any] | None = None,
    weight: NDArray[Any] | None = None,
    loss: NDArray[Any] | None = None,
    grad: NDArray[Any] | None = None,
    grad_probabilities: NDArray[Any] | None = None,
    lse: NDArray[Any] | None = None,
    entropy: NDArray[Any] | None = None,
    argmax: NDArray[Any] = _NO_INTEGERS,
) -> None:
    _, classes, inners = logits.shape
    wide, length = tiles.tiling(classes, inners)
    no_positions, no_weight = _NO_REALS[scale.dtype]
    _row_softmax(
        tiles.operand(logits),
        tiles.operand(probabilities),
        tiles.operand(grad),
        tiles.operand(grad_probabilities),
        labels,
        argmax,
        scale,
        no_positions if loss is None else loss,
        no_positions if lse is None else lse,
        no_positions if entropy is None else entropy,
        no_weight if weight is None else weight,
        # Tiles that these options do not use are never touched, and so take no memory.
        np.empty(_TILES * length + WIDTH, scale.dtype),
        wide,
        *options,
    )
