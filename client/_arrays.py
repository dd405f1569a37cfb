"""Callers' tensors as NumPy arrays, and copies of them."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import BFLOAT16, Array

PART_BYTES = 8 * 1024**2  # of `copy_in_order`. A message follows each, so smaller ones cost more than they gain

_DLPACK_CPU = 1
_BYTES_FOR_A_THREAD = 4 * 1024**2
_BYTES_IN_A_TURN = 2 * 1024**2
_COPY_THREADS = min(4, os.cpu_count() or 1)  # a few saturate the memory bus


def as_array(name: str, tensor: Any, elements: str) -> Array:
    """A view where possible. Python numbers have no width, so `elements` decides what they become."""
    if type(tensor) is np.ndarray:
        return tensor
    if isinstance(tensor, str):
        raise InvalidArgument(
            f"{quoted(name)} must be a tensor; got the string {quoted(tensor)}. "
            "For a resident parameter, pass the handle that put or attach gives."
        )
    try:
        array = _read(tensor)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"{quoted(name)} cannot be read as an array: {error}") from None
    if isinstance(tensor, list | tuple | range | int):
        if elements == "float" and array.dtype.kind == "i":
            return array.astype(np.float64)
        if "integer" in elements and not array.size:
            return array.astype(np.int64)
    return array


def _read(tensor: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        # Neither of its exports takes a tensor that requires a gradient, and NumPy reads no bfloat16 from them.
        is_bfloat16 = tensor.dtype == torch.bfloat16
        array: Array = (tensor.detach().view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
        return array.view(BFLOAT16) if is_bfloat16 else array
    if isinstance(tensor, np.ma.MaskedArray) and np.ma.is_masked(tensor):
        raise ValueError("it has masked elements; say what they stand for with .filled(value)")
    if not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    if hasattr(tensor, "__array__"):  # which, unlike DLPack, gathers a JAX array from several devices
        with contextlib.suppress(TypeError):  # CuPy's refusal to copy unasked
            return np.asarray(tensor)
    if tensor.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.from_dlpack(tensor)  # older exporters refuse to be asked for a device
    return np.from_dlpack(tensor, device="cpu")


def little_endian_bytes(array: Array) -> bytes:
    return (array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))).tobytes()


def copy_into(memory: Array, source: Array, others_wait: Callable[[], bool]) -> Array:
    """Store an array in `memory` as the protocol wants it, with several threads if it is large."""
    copy = _like(source, memory)
    parts = min(_COPY_THREADS, source.nbytes // _BYTES_FOR_A_THREAD)
    if parts < 2:
        copy[...] = source
        return copy
    axis = next((axis for axis, size in enumerate(source.shape) if size >= 4 * parts), 0)
    mine, *others = zip(np.array_split(copy, parts, axis), np.array_split(source, parts, axis), strict=True)
    threads = [threading.Thread(target=_copy_in_turns, args=(*pair, others_wait)) for pair in others]
    for thread in threads:
        thread.start()
    _copy_in_turns(*mine, others_wait)
    for thread in threads:
        thread.join()
    return copy


def copy_in_order(memory: Array, source: Array) -> Iterator[int]:
    """As `copy_into`, a part at a time from the start. Yields the bytes that are done."""
    return _copy_parts(_like(source, memory), source, PART_BYTES)


def _like(source: Array, memory: Array) -> Array:
    return np.ndarray(source.shape, source.dtype.newbyteorder("="), memory)


def _copy_parts(target: Array, source: Array, part_bytes: int) -> Iterator[int]:
    step = max(1, len(source) * part_bytes // max(1, source.nbytes))
    for start in range(0, len(source), step):
        target[start : start + step] = source[start : start + step]
        yield target[: start + step].nbytes


def _copy_in_turns(target: Array, source: Array, others_wait: Callable[[], bool]) -> None:
    """The copies may take every core, so they give way often while other calls need one."""
    for _ in _copy_parts(target, source, _BYTES_IN_A_TURN):
        if others_wait():
            os.sched_yield()
