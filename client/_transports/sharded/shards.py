"""The shards' transports, and calls to all of them side by side."""

import contextlib
import functools
import itertools
import math
import queue
import time
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import Message

from lossd.client._concurrency.signals import uninterrupted, wait
from lossd.client._results import Results
from lossd.client._transports.base import Ask, Cancel, Deliver, Request, Transport
from lossd.protos.addresses import unix_path
from lossd.protos.errors import Cancelled, Conflict, InvalidArgument, LossdError, Unavailable, quoted
from lossd.protos.shards import MOST_SHARDS, Shard
from lossd.protos.tensors import Array

type Start = Callable[[Deliver], Cancel]
type Requests = Message | Sequence[Message]  # one for all shards, or one for each

PREFIX = "shards="  # of an address that lists shards, as a sharded client's own does

_GRACE_SECONDS = 1.0  # for the other shards once one has failed, which tells whether all fail alike


def listed_shards(given: object) -> dict[Shard, str]:
    """The addresses in `connect`'s argument."""
    texts = given.split(",") if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not 0 < len(texts) <= MOST_SHARDS:
        raise InvalidArgument(f"shards must be a list of 1 to {MOST_SHARDS} addresses; got {quoted(given)}.")
    addresses: list[str] = []
    for text in texts:
        if not isinstance(text, str) or ("," in text and not unix_path(text)):
            raise InvalidArgument(f"each shard must be one HOST:PORT or unix:PATH; got {quoted(text)}.")
        if (address := text.strip()) in addresses:
            raise InvalidArgument(
                f"shards {addresses.index(address)} and {len(addresses)} both have the address {address!r}."
            )
        addresses.append(address)
    return dict(zip(Shard.all(len(addresses)), addresses, strict=True))


class Deadline:
    """Of a call that takes several round trips."""

    def __init__(self, timeout: float) -> None:
        self._ends = time.monotonic() + timeout

    def left(self) -> float:
        return max(0.0, round(self._ends - time.monotonic(), 3))


class Inbox:
    """Where calls that run side by side deliver their outcomes."""

    def __init__(self) -> None:
        self._arrivals: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def of(self, index: int) -> Deliver:
        return lambda outcome: self._arrivals.put((index, outcome))

    def take(self, seconds: float = math.inf) -> tuple[int, Any] | None:
        """A shard's index with its outcome. Signal handlers run meanwhile."""
        taken = []

        def poll(timeout: float) -> bool:
            with contextlib.suppress(queue.Empty):
                taken.append(self._arrivals.get(timeout=timeout))
            return bool(taken)

        return taken.pop() if wait(poll, seconds) else None


class Shards:
    """A failure that is not every shard's names its shard, and is marked `is_partial`."""

    def __init__(self, transports: Sequence[Transport]) -> None:
        self.transports, self.count, self.all = transports, len(transports), Shard.all(len(transports))
        self._turns = itertools.count()

    def label(self, index: int) -> str:
        return f"shard {index} ({self.transports[index].address})"

    def ask(self, method: str, requests: Requests, timeout: float, first: Sequence[Request] = ()) -> list[Any]:
        """Each shard's response. With `first`, the call follows a Backward with tickets."""
        return self.results(self._asking(method, requests, timeout, first))

    def ask_first(self, method: str, request: Message, timeout: float) -> Any:
        """Shard 0's response."""
        try:
            return self.transports[0].ask(method, request, timeout)
        except LossdError as error:
            raise self.blamed(0, error) from None

    def outcomes(self, method: str, requests: Requests, timeout: float) -> list[Any]:
        """Each shard's response or LossdError, however long the others take once one has failed."""
        outcomes = self._run(self._asking(method, requests, timeout), math.inf)
        return [outcomes[index] for index in range(self.count)]

    def compute(self, requests: Sequence[Request | None], timeout: float) -> list[Results[Array]]:
        """A shard without a request has no results."""
        pairs = zip(self.transports, requests, strict=True)
        return self.results([functools.partial(to.start, each, None, timeout) if each else _idle for to, each in pairs])

    def results(self, starts: Sequence[Start]) -> list[Any]:
        """Of a call to each shard."""
        outcomes = self._run(starts, _GRACE_SECONDS)
        self.check(outcomes)
        return [outcomes[index] for index in range(self.count)]

    def check(self, outcomes: dict[int, Any]) -> None:
        """Raises the first failure among these outcomes by shard."""
        failures = {index: each for index, each in outcomes.items() if isinstance(each, BaseException)}
        if not failures:
            return
        index, first = next(iter(failures.items()))
        if not isinstance(first, LossdError):  # such as a progress callback's
            raise first
        alike = [each for each in failures.values() if type(each) is type(first)]
        if len(alike) == self.count and len(set(map(str, alike))) == 1:
            raise first
        error = self.blamed(index, first)
        error.is_partial = len(alike) < self.count or not all(each.request_id for each in alike)
        raise error

    def blamed(self, index: int, error: LossdError) -> LossdError:
        return type(error)(f"{self.label(index)}: {error}").identified(error.request_id)

    def next(self) -> Transport:
        """Each in turn."""
        return self.transports[next(self._turns) % self.count]

    def on_any(self, call: Callable[[Transport, float], Any], timeout: float) -> Any:
        """A call that all shards answer alike. If one cannot be reached, it goes to the next."""
        deadline, first = Deadline(timeout), next(self._turns)
        for attempt in range(self.count):
            index = (first + attempt) % self.count
            try:
                return call(self.transports[index], deadline.left() if attempt else timeout)
            except (Unavailable, Conflict) as error:
                if isinstance(error, Conflict) or attempt == self.count - 1 or not deadline.left():
                    raise self.blamed(index, error) from None
        raise AssertionError

    def _asking(self, method: str, requests: Requests, timeout: float, first: Sequence[Request] = ()) -> list[Start]:
        each = [requests] * self.count if isinstance(requests, Message) else requests
        return [
            functools.partial(transport.start, first[index] if first else None, Ask(method, each[index]), timeout)
            for index, transport in enumerate(self.transports)
        ]

    def _run(self, starts: Sequence[Start], grace: float) -> dict[int, Any]:
        """In the order of their arrival. Calls that outlast another's failure by `grace` seconds are cancelled."""
        inbox, outcomes, cancels, ends = Inbox(), dict[int, Any](), dict[int, Cancel](), math.inf
        with uninterrupted():
            try:
                for index, start in enumerate(starts):
                    try:
                        cancels[index] = start(inbox.of(index))
                    except LossdError as error:
                        inbox.of(index)(error)
                while len(outcomes) < len(starts) and (arrival := inbox.take(ends - time.monotonic())):
                    index, outcomes[index] = arrival
                    if isinstance(outcomes[index], BaseException):
                        ends = min(ends, time.monotonic() + grace)
            finally:
                for index in cancels.keys() - outcomes.keys():
                    cancels[index]()
                    outcomes[index] = Cancelled("another shard has failed.")
        return outcomes


def _idle(deliver: Deliver) -> Cancel:
    deliver(Results({}))
    return lambda: None
