"""What a client needs of the way to its engine."""

import abc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import Message

from lossd.client._results import Results
from lossd.protos import parameters_pb2 as messages
from lossd.protos.tensors import Array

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
