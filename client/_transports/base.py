"""What a client needs of the way to its engine."""

import abc
import enum
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message

from lossd.client._results import Results
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import TooLarge
from lossd.protos.framing import Assembly, chunks_of
from lossd.protos.tensors import Array, Slot, Spec, dtype_of

type Progress = Callable[[int, int], object]  # hears of the bytes that have moved, and their total
type Upload = messages.PutRequest | messages.WriteRequest  # the first message of one
type Deliver = Callable[[Any], None]  # gets a call's result or its exception, once and on any thread
type Cancel = Callable[[], None]


class Distance(enum.Enum):
    """How far away the engine is, which decides what is worth doing to save bytes or round trips."""

    PROCESS = enum.auto()
    HOST = enum.auto()
    NETWORK = enum.auto()


class Request(NamedTuple):
    """A call of an op."""

    header: bytes  # a CallHeader
    arrays: list[Array]  # the inputs that it sends, in any strides and byte order
    tickets: bytes = b""  # with which the header ends

    @property
    def trains(self) -> bool:
        return bool(self.tickets)


class Ask(NamedTuple):
    """A call of a unary method."""

    method: str
    request: Message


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
    distance = Distance.HOST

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

    def compute_and_ask(self, first: Request, method: str, request: Message, timeout: float) -> Any:
        """`ask` for one of the `SEQUELS` once a Backward with tickets has succeeded, in one round trip if it can."""
        ends = time.monotonic() + timeout
        self.compute(first, timeout)
        return self.ask(method, request, max(0, ends - time.monotonic()))

    def start(self, first: Request | None, then: Ask | None, timeout: float, deliver: Deliver) -> Cancel:
        """`compute`, `ask` or `compute_and_ask` without waiting. The arrays are read until the outcome is delivered."""
        if first and then:
            return on_a_thread(lambda: self.compute_and_ask(first, *then, timeout), deliver)
        if first:
            return on_a_thread(lambda: self.compute(first, timeout), deliver)
        assert then
        return on_a_thread(lambda: self.ask(*then, timeout), deliver)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """For a result that the client computes."""
        return np.empty(shape, dtype)

    def empty_input(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """For an input that no op writes over. It lies where `compute` need not copy it, if there is such a place."""
        return self.empty(shape, dtype)


def on_a_thread(call: Callable[[], object], deliver: Deliver) -> Cancel:
    """It cannot be cancelled."""

    def run() -> None:
        try:
            outcome = call()
        except BaseException as error:
            outcome = error
        deliver(outcome)

    threading.Thread(target=run, name="lossd-call", daemon=True).start()
    return lambda: None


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
