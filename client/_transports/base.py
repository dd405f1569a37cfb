"""What a client needs of the way to its engine."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import Message

from lossd.client._results import Results
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import TooLarge
from lossd.protos.framing import Assembly, chunks_of
from lossd.protos.tensors import Array, Slot, Spec, dtype_of

Progress: TypeAlias = Callable[[int, int], object]  # hears of the bytes that have moved, and their total
Upload: TypeAlias = messages.PutRequest | messages.WriteRequest  # the first message of one


class Request(NamedTuple):
    """A call of an op."""

    header: bytes  # a CallHeader
    arrays: list[Array]  # the inputs that it sends, in any strides and byte order
    trains: bool = False  # whether the header has tickets


class Download(NamedTuple):
    info: messages.ParameterInfo
    arrays: dict[str, Array]

    @classmethod
    def announced_by(cls, first: messages.GetResponse) -> "Download":
        """With arrays that are yet to be filled."""
        return cls(first.info, {each.name: allocate(each.shape, dtype_of(each.dtype)) for each in first.tensors})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def assembly(self) -> Assembly:
        return Assembly(array for array in self.arrays.values() if array.size)


class Transport(abc.ABC):
    """Threads share one. Each call raises only LossdErrors, ends within `timeout` seconds, and reacts to Ctrl-C.

    While the engine is full or cannot be reached, the transport tries again.
    """

    address: str

    @abc.abstractmethod
    def compute(self, request: Request, timeout: float) -> Results[Array]:
        """An op's results."""

    @abc.abstractmethod
    def submit(self, request: Request, timeout: float) -> Future[Results[Array]]:
        """The same without waiting. The arrays may change as soon as this returns."""

    @abc.abstractmethod
    def ask(self, method: str, request: Message, timeout: float) -> Any:
        """The response to a unary method that takes no tensors, such as "ListOps", "Step" or health's "Check"."""

    @abc.abstractmethod
    def put(
        self, request: Upload, arrays: Sequence[Array], progress: Progress, timeout: float
    ) -> messages.ParameterInfo:
        """Make a Put or a Write, with the arrays that the request describes unless the server draws them."""

    @abc.abstractmethod
    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Download:
        """A copy of a part of a parameter."""

    @abc.abstractmethod
    def close(self) -> None:
        """Fail the calls in flight, and all later ones, with Cancelled."""


def set_patience(request: Message, seconds_left: float) -> None:
    """A barrier gives up a little before its call does, so that the caller hears which ranks are missing."""
    if isinstance(request, messages.SyncRequest | messages.ScaleRequest | messages.StepRequest):
        request.patience = 0.9 * seconds_left


def chunks_with_progress(arrays: Sequence[Array], progress: Progress) -> Iterator[Array]:
    """`progress` hears of each chunk before it leaves, so if it raises, the upload is short of its last bytes."""
    done, total = 0, sum(array.nbytes for array in arrays)
    for chunk in chunks_of(array for array in arrays if array.size):
        progress(done := done + len(chunk), total)
        yield chunk


def allocate(shape: Iterable[int], dtype: np.dtype[Any]) -> Array:
    """Zeros, which take no memory until they are written to."""
    try:
        return np.zeros(tuple(shape), dtype)
    except MemoryError:
        raise TooLarge(f"the client has no memory for a tensor of {dtype} with the shape {tuple(shape)}.") from None


def expand(spec: Spec | Slot, indices: Array, values: Array) -> Array:
    """A compact result as a whole."""
    array = allocate([size or 0 for size in spec.shape], spec.dtype)
    array.reshape(-1, *values.shape[1:])[indices] = values
    return array
