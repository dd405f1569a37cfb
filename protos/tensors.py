"""Element types, shapes, and tensors as protobuf messages."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import lossd_pb2 as pb
from .errors import InvalidArgument, quoted

type Array = NDArray[Any]
type Shape = tuple[int | None, ...]

MAX_RANK = 16
_MAX_EXTENT = 2**56  # of a shape's nonzero sizes multiplied, so that NumPy can hold it even when empty

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = frozenset([np.dtype("float64"), np.dtype("float32"), np.dtype("float16"), BFLOAT16])

_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name.removeprefix("DTYPE_").lower()) for name, code in pb.Dtype.items() if code
}
_CODES = {dtype: cast(pb.Dtype, code) for code, dtype in _DTYPES.items()}


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """A tensor's shape and type. A size of None is unknown."""

    shape: Shape
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[int | None], dtype: DTypeLike) -> None:
        try:
            sizes = tuple(None if size is None else size.__index__() for size in shape)
            element = np.dtype(dtype.lower() if isinstance(dtype, str) else dtype).newbyteorder("=")
        except (TypeError, AttributeError):
            raise InvalidArgument(
                f"a Spec takes sizes that are integers or None, and a NumPy type; "
                f"got {quoted(shape)} and {quoted(dtype)}"
            ) from None
        if any(size is not None and not 0 <= size < 2**63 for size in sizes):
            raise InvalidArgument(f"shape {quoted(sizes)} has a size out of range; an unknown one is None")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", element)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor of a call or a reply, with every size known."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int

    @classmethod
    def of(cls, name: str, spec: Spec) -> "Slot":
        shape = tuple(size for size in spec.shape if size is not None)
        if shape != spec.shape:
            raise InvalidArgument(f"{quoted(name)} has shape {spec.shape}, but only InferShape takes unknown sizes")
        return cls(name, shape, spec.dtype, math.prod(shape) * spec.dtype.itemsize)

    def over(self, buffer: Any) -> Array:
        """This tensor as a view of the start of a buffer."""
        return np.ndarray(self.shape, self.dtype, buffer)

    def read(self, data: bytes) -> Array:
        """This tensor as a read-only view of exactly its bytes."""
        if len(data) != self.nbytes:
            raise InvalidArgument(
                f"{self.name} has {len(data)} bytes, but shape {self.shape} of {self.dtype} needs {self.nbytes}"
            )
        return np.ndarray(self.shape, self.dtype, data)


def dtype_code(dtype: np.dtype[Any]) -> pb.Dtype:
    return _CODES[dtype]


def dtype_of(code: int) -> np.dtype[Any]:
    return _DTYPES[code]


def encode_specs(specs: Mapping[str, Spec]) -> list[pb.TensorSpec]:
    for name, spec in specs.items():
        if spec.dtype not in _CODES:
            raise InvalidArgument(f"{quoted(name)} has type {spec.dtype}, but must be a float, integer or bool")
    return [
        pb.TensorSpec(name=name, dtype=_CODES[spec.dtype], shape=[-1 if n is None else n for n in spec.shape])
        for name, spec in specs.items()
    ]


def decode_spec(message: pb.TensorSpec) -> Spec:
    name = quoted(message.name)
    if message.dtype not in _DTYPES:
        raise InvalidArgument(f"{name} has no known dtype; use one such as DTYPE_FLOAT32 or DTYPE_INT64")
    shape = tuple(None if size == -1 else size for size in message.shape)
    check_limits(name, shape)
    return Spec(shape, _DTYPES[message.dtype])


def check_limits(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"{name} has {len(shape)} axes, but the limit is {MAX_RANK}")
    sizes = list(filter(None, shape))
    if min(sizes, default=0) < 0 or math.prod(sizes) > _MAX_EXTENT:
        raise InvalidArgument(f"{name} has shape {quoted(shape)}, which no array can have")


def decode_specs(messages: Iterable[pb.TensorSpec]) -> dict[str, Spec]:
    """The specs in a message from the server."""
    return {message.name: decode_spec(message) for message in messages}


def encode_tensor(array: Array, into: pb.Tensor, *, as_values: bool) -> None:
    into.dtype = _CODES[array.dtype]
    into.shape.extend(array.shape)
    if as_values:
        into.values.extend(array.astype(np.float64).ravel().tolist())
    else:
        into.data = array.tobytes()


def decode_tensor(message: pb.Tensor, slot: Slot) -> Array:
    if not message.values:
        return slot.read(message.data)
    if message.data:
        raise InvalidArgument(f"{slot.name} has both data and values; give one of them")
    if len(message.values) != math.prod(slot.shape):
        raise InvalidArgument(
            f"{slot.name} has {len(message.values)} values, but shape {slot.shape} needs {math.prod(slot.shape)}"
        )
    values = np.array(message.values, np.float64)
    with np.errstate(all="ignore"):
        array = values.astype(slot.dtype)
    if slot.dtype not in FLOATS and (wrong := np.flatnonzero(array != values)).size:
        raise InvalidArgument(f"{slot.name} has the value {values[wrong[0]]}, which {slot.dtype} cannot hold")
    return array.reshape(slot.shape)
