"""How a kernel over (outer, classes, inner) arrays sees memory: one group of positions at a time.

A group's values are copied to a tile, a run of vectors in cache, in one of two ways:

- *wide*: the group is one position and the lanes run along its classes, the last vector being padded;
- otherwise it is WIDTH positions, one in each lane, and there is a vector for each class.

Either way a kernel loops over the tile's vectors and ends a reduction with `*_across`, which leaves each
position's result in its lanes. So one kernel serves wide rows, narrow rows and a class axis in the middle.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from . import formats
from .lanes import (
    WIDTH,
    Lanes,
    Pointer,
    cast,
    compiled,
    first,
    gather,
    inlined,
    is_double,
    is_null,
    is_same,
    lane_numbers,
    load,
    load_before,
    load_strided,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    scatter,
    store,
    store_strided,
    swap,
    where,
)

# Below this many classes, what a row costs beyond its elements outweighs transposing it.
_FEWEST_WIDE_CLASSES = 128
ROWS_AHEAD = 8  # scattered rows that are on their way from memory

# An array of any float format, so that formats need no compilation of their own: its bytes along a
# fourth axis, and the format. One without elements stands for an argument that was left out.
type Operand = tuple[NDArray[np.uint8], int]
_NO_OPERAND: Operand = (np.empty((0, 0, 0, 1), np.uint8), formats.FLOAT32)


def operand(array: NDArray[Any] | None) -> Operand:
    return _NO_OPERAND if array is None else (array[..., None].view(np.uint8), formats.FORMATS[array.dtype])


def array_type(dtype: Any, rank: int, layout: str = "C") -> Any:
    """For a kernel's signature. Writable arrays convert to it too."""
    return types.Array(dtype, rank, layout, readonly=True)


OPERAND_TYPE = types.Tuple([array_type(types.uint8, 4, "A"), types.int64])


def tiling(classes: int, inner: int) -> tuple[bool, int]:
    """Whether groups are wide, and a tile's length in elements.

    The two ways round their sums differently, so the choice depends on nothing that batching changes.
    """
    if classes >= _FEWEST_WIDE_CLASSES and inner < WIDTH // 2:
        return True, -(-classes // WIDTH) * WIDTH
    return False, classes * WIDTH


class View(NamedTuple):
    """An operand's place in memory. Strides count elements."""

    address: int  # 0 if it was left out
    format: int
    itemsize: int
    outer_stride: int
    class_stride: int
    inner_stride: int


@inlined
def address_of(array: NDArray[Any]) -> Any:
    return np.int64(array.ctypes.data) if array.size else 0


@inlined
def elements_of(array: NDArray[Any]) -> Pointer:
    """Null for an array without elements, which stands for one that was left out."""
    return pointer_to(address_of(array), array)


@inlined
def view_of(operand: Operand) -> View:
    data, stored_as = operand
    size = data.shape[3]
    outer, classes, inner, _ = data.strides
    return View(address_of(data), stored_as, size, outer // size, classes // size, inner // size)


class Group(NamedTuple):
    """The positions that a tile holds."""

    wide: bool
    classes: int
    end: int  # of the tile, in elements
    outer: int  # the first position, on each axis
    inner: int
    position: int  # and in arrays with a value for each position
    along_outer: bool  # whether later positions follow on the outer axis or the inner one
    step: int  # between them, in those arrays
    size: int  # in positions


@inlined
def group_shape(outer: int, inner: int, wide: bool) -> tuple[int, int]:
    """How many positions a group spans on the outer and the inner axis."""
    if wide:
        return 1, 1
    return (WIDTH, 1) if inner < min(outer, WIDTH // 2) else (1, WIDTH)


@inlined
def group_at(outer: int, inner: int, shape: tuple[int, int, int], wide: bool) -> Group:
    outers, classes, inners = shape
    down, right = group_shape(outers, inners, wide)
    count = min(down, outers - outer) * min(right, inners - inner)
    step = inners if down > 1 else 1
    end = (classes + WIDTH - 1) & -WIDTH if wide else classes * WIDTH
    return Group(wide, classes, end, outer, inner, outer * inners + inner, down > 1, step, count)


@inlined
def flat_view_of(operand: Operand) -> View:
    """A contiguous operand, in which `run_at` finds any run of elements."""
    data, stored_as = operand
    return View(address_of(data), stored_as, data.shape[3], 1, 1, 0)


@inlined
def real_view_of(array: NDArray[Any]) -> View:
    """The flat view of a contiguous array of float32 or float64."""
    return View(address_of(array), formats.FLOAT64 if array.itemsize == 8 else formats.FLOAT32, array.itemsize, 1, 1, 0)


@inlined
def run_at(start: int, length: int) -> Group:
    run: Group = group_at(start, 0, (1, length, 1), True)
    return run


@inlined
def prefetch_bytes(address: int, nbytes: int) -> None:
    """Start to load a run of memory. Past its first lines the CPU's own prefetcher takes over."""
    for at in range(0, min(nbytes, 512), 64):
        prefetch(address + at)
    if (address | nbytes) & 63:
        prefetch(address + nbytes - 1)


@inlined
def prefetch_row(view: View, row: int, width: int) -> None:
    """Of a flat view."""
    prefetch_bytes(view.address + row * width * view.itemsize, width * view.itemsize)


# Tiles


@inlined
def _start_of(view: View, group: Group) -> int:
    return view.address + (group.outer * view.outer_stride + group.inner * view.inner_stride) * view.itemsize


@inlined
def upcoming(view: View, group: Group) -> tuple[int, int]:
    """The address of a group that is read soon, and the bytes to advance for each element of a tile."""
    start = _start_of(view, group)
    if group.wide or group.along_outer:
        return start + group.size * view.outer_stride * view.itemsize, view.itemsize
    return start + 2 * WIDTH * view.itemsize, view.class_stride * view.itemsize // WIDTH


@inlined
def _walk(view: View, group: Group) -> tuple[int, int, int]:
    """The strides between vectors and between lanes, and how many vectors are whole and contiguous."""
    if group.wide:
        whole = group.classes // WIDTH if view.class_stride == 1 else 0
        return view.class_stride * WIDTH, view.class_stride, whole
    stride = view.outer_stride if group.along_outer else view.inner_stride
    return view.class_stride, stride, group.classes if stride == 1 and group.size == WIDTH else 0


@inlined
def _lanes_in_use(group: Group, offset: int) -> int:
    return min(group.classes - offset, WIDTH) if group.wide else group.size


@inlined
def padded(value: Lanes, group: Group, offset: int, padding: float) -> Lanes:
    """The vector at `offset` of a wide tile, with `padding` in the lanes past the last class."""
    return where(cast(lane_numbers(), np.int32) < _lanes_in_use(group, offset), value, padding)


def _copiers(stored: type, decode: Callable[..., Any], encode: Callable[..., Any]) -> tuple[Any, Any]:
    """`read` and `write` for one format."""

    @compiled
    def read_format(view: View, group: Group, tile: Pointer, padding: float) -> Lanes:
        source = pointer_to(_start_of(view, group), stored)
        step, stride, whole = _walk(view, group)
        highest = cast(-np.inf, tile)
        for k in range(whole):
            value = cast(decode(load(source, k * step)), tile)
            store(tile, k * WIDTH, value)
            highest = maximum(value, highest)
        for k in range(whole, group.end // WIDTH):
            value = cast(decode(load_strided(source, k * step, stride, _lanes_in_use(group, k * WIDTH))), tile)
            if group.wide:
                value = padded(value, group, k * WIDTH, padding)
            store(tile, k * WIDTH, value)
            highest = maximum(value, highest)
        return highest

    @compiled
    def write_format(view: View, group: Group, tile: Pointer, factor: Lanes) -> None:
        target = pointer_to(_start_of(view, group), stored)
        step, stride, whole = _walk(view, group)
        for k in range(whole):
            store(target, k * step, encode(load(tile, k * WIDTH) * factor))
        for k in range(whole, group.end // WIDTH):
            value = encode(load(tile, k * WIDTH) * factor)
            store_strided(target, k * step, stride, _lanes_in_use(group, k * WIDTH), value)

    return read_format, write_format


_read_float64, _write_float64 = _copiers(np.float64, formats.unchanged, formats.to_float64)
_read_float32, _write_float32 = _copiers(np.float32, formats.unchanged, formats.to_float32)
_read_float16, _write_float16 = _copiers(np.int16, formats.from_float16, formats.to_float16)
_read_bfloat16, _write_bfloat16 = _copiers(np.int16, formats.from_bfloat16, formats.to_bfloat16)


@compiled
def read(view: View, group: Group, tile: Pointer, padding: float) -> Lanes:
    """Fill a tile, and return the largest number in each lane."""
    if view.format == formats.FLOAT32:
        return _read_float32(view, group, tile, padding)
    if view.format == formats.BFLOAT16:
        return _read_bfloat16(view, group, tile, padding)
    if view.format == formats.FLOAT16:
        return _read_float16(view, group, tile, padding)
    return _read_float64(view, group, tile, padding)


@compiled
def write(view: View, group: Group, tile: Pointer, factor: Lanes) -> None:
    """Store a tile times a factor."""
    if view.format == formats.FLOAT32:
        _write_float32(view, group, tile, factor)
    elif view.format == formats.BFLOAT16:
        _write_bfloat16(view, group, tile, factor)
    elif view.format == formats.FLOAT16:
        _write_float16(view, group, tile, factor)
    else:
        _write_float64(view, group, tile, factor)


@inlined
def stand_in(view: View, run: Group, tile: Pointer) -> Pointer:
    """Where to work on a run of a flat view: where it lies if it is just like a tile, or else in `tile`."""
    same_format = view.format == (formats.FLOAT64 if is_double(cast(0, tile)) else formats.FLOAT32)
    return pointer_to(_start_of(view, run), tile) if view.address and same_format and run.classes == run.end else tile


@inlined
def fetch(view: View, run: Group, tile: Pointer) -> Pointer:
    """A run's values, to be read only."""
    place = stand_in(view, run, tile)
    if is_same(place, tile):
        read(view, run, tile, 0.0)
    return place


@inlined
def deliver(view: View, run: Group, tile: Pointer) -> None:
    """Store what was written to the run's `stand_in`, unless the view was left out."""
    if view.address and is_same(stand_in(view, run, tile), tile):
        write(view, run, tile, cast(1, tile))


@inlined
def classes_at(group: Group, offset: int) -> Lanes:
    """The class in each lane of the tile's vector at `offset`."""
    return lane_numbers() + offset if group.wide else cast(offset // WIDTH, np.int64)


@inlined
def class_weights(weight: Pointer, group: Group, offset: int) -> Lanes:
    """The weights that go with the tile's vector at `offset`: 1 if there are none, and 0 for padding."""
    if not group.wide:
        return cast(1, weight) if is_null(weight) else cast(weight[offset // WIDTH], weight)
    weights = cast(1, weight) if is_null(weight) else load_before(weight, offset, group.classes)
    return weights if offset + WIDTH <= group.classes else padded(weights, group, offset, 0.0)


@inlined
def slots_of(classes: Lanes, group: Group) -> Lanes:
    """Where a tile keeps one given class of each position."""
    return classes if group.wide else classes * WIDTH + lane_numbers()


# Values of which each position has one


@inlined
def pick(values: Pointer, offsets: Lanes, group: Group) -> Lanes:
    return cast(values[first(offsets)], values) if group.wide else gather(values, offsets)


@inlined
def place(values: Pointer, offsets: Lanes, group: Group, value: Lanes) -> None:
    if group.wide:
        values[first(offsets)] = first(value)
    else:
        scatter(values, offsets, value)


@inlined
def read_positions(values: Pointer, group: Group) -> Lanes:
    if group.wide:
        return cast(values[group.position], values)
    if group.size == WIDTH and group.step == 1:
        return load(values, group.position)
    return load_strided(values, group.position, group.step, group.size)


@inlined
def write_positions(values: Pointer, group: Group, value: Lanes) -> None:
    """Store each position's value, unless `values` was left out."""
    if is_null(values):
        return
    if group.wide:
        values[group.position] = first(value)
    elif group.size == WIDTH and group.step == 1:
        store(values, group.position, value)
    else:
        store_strided(values, group.position, group.step, group.size, value)


def _across(combine: Callable[[Lanes, Lanes], Lanes]) -> Any:
    @inlined
    def across(value: Lanes, group: Group) -> Lanes:
        if group.wide:
            value = combine(value, swap(value, 8))
            value = combine(value, swap(value, 4))
            value = combine(value, swap(value, 2))
            value = combine(value, swap(value, 1))
        return value

    return across


sum_across = _across(inlined(lambda a, b: a + b))
maximum_across = _across(maximum)
minimum_across = _across(minimum)
