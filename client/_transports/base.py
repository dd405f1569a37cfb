"""What a client needs of the way to its engine."""

import abc
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import Message

from lossd.client._results import Results
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import TooLarge
from lossd.protos.tensors import Array, Slot, Spec

Progress: TypeAlias = Callable[[int, int], object]  # hears of the bytes that have moved, and their total


class Request(NamedTuple):
    """A call of an op."""

    header: bytes  # a CallHeader
    arrays: list[Array]  # the inputs that it sends, in any strides and byte order
    trains: bool = False  # whether the header has tickets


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
        self, request: messages.PutRequest, array: Array | None, progress: Progress, timeout: float
    ) -> messages.ParameterInfo:
        """Store an array, or what the request says to draw."""

    @abc.abstractmethod
    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Array:
        """A copy of a parameter."""

    @abc.abstractmethod
    def close(self) -> None:
        """Fail the calls in flight, and all later ones, with Cancelled."""


def set_patience(request: Message, seconds_left: float) -> None:
    """A barrier gives up a little before its call does, so that the caller hears which ranks are missing."""
    if isinstance(request, messages.SyncRequest | messages.StepRequest):
        request.patience = 0.9 * seconds_left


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
