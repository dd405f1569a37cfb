"""A put, write or resize on all shards or on none: each holds it until all have done what can fail."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from lossd.client._concurrency.signals import uninterrupted
from lossd.client._transports.base import Ask, on_a_thread
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError
from lossd.protos.parameters_pb2 import ParameterInfo

from .shards import Deadline, Inbox, Shards

_COMMIT_SECONDS = 2.0  # for which Ctrl-C does not cut the commits short, and a failure waits for the other shards
_POLL_SECONDS = 0.25


class Change:
    """Making one starts `sends`, which make each shard's call. `change` and `call` are as in a Writer."""

    def __init__(
        self, shards: Shards, change: int, call: int, sends: Sequence[Callable[[], ParameterInfo]], deadline: Deadline
    ) -> None:
        self._shards, self._change, self._call, self._deadline = shards, change, call, deadline
        self._inbox, self._has_committed = Inbox(), False
        self._running = set(range(shards.count))  # the shards whose call has yet to end
        self._asked: set[int] = set()  # whether they hold it
        self._just_committed: set[int] = set()
        self.held: set[int] = set()
        self.answers: dict[int, ParameterInfo] = {}
        for index, send in enumerate(sends):
            on_a_thread(send, self._inbox.of(index))

    def make(self) -> list[ParameterInfo]:
        """Shard 0 comes last, and until then reports no other change of the parameter as held."""
        self.wait()
        with uninterrupted(_COMMIT_SECONDS):
            while self.held:
                self._commit(self.held - {0} or {0})
                self.wait()
        return [self.answers[index] for index in range(self._shards.count)]

    def wait(self) -> None:
        """Until each shard holds the change, or has answered because another rank has made it there."""
        while pending := self._running - self.held:
            for index in pending - self._just_committed - self._asked if self._deadline.left() else ():
                self._ask_whether_held(index)
            if failure := self._hear(_POLL_SECONDS):
                self._fail(*failure)

    def withdraw(self) -> None:
        """And wait a moment for the calls to end, so that their memory is free."""
        deadline = Deadline(_COMMIT_SECONDS)
        with contextlib.suppress(LossdError):
            self._shards.outcomes("Settle", messages.SettleRequest(id=self._call), deadline.left())
        while self._running and deadline.left():
            self._hear(deadline.left())

    def _hear(self, seconds: float) -> tuple[int, BaseException] | None:
        """Take note of the next outcome, and return it if it is a failure."""
        if not (arrival := self._inbox.take(seconds)):
            self._just_committed.clear()  # a call that was sent again is held anew
            return None
        index, outcome = arrival
        if isinstance(outcome, bool):
            self._asked.remove(index)
            self.held |= {index} & self._running if outcome else set()
            return None
        self._running.remove(index)
        self.held.discard(index)
        if isinstance(outcome, BaseException):
            return index, outcome
        self.answers[index] = outcome
        return None

    def _ask_whether_held(self, index: int) -> None:
        def deliver(outcome: Any) -> None:  # a failure shows in the shard's own call too
            self._inbox.of(index)(not isinstance(outcome, BaseException) and outcome.is_held)

        self._asked.add(index)
        ask = Ask("AwaitHeld", messages.AwaitHeldRequest(id=self._change))
        self._shards.transports[index].start(None, ask, self._deadline.left(), deliver)

    def _commit(self, indices: set[int]) -> None:
        request = Ask("Commit", messages.CommitRequest(id=self._change))
        self.held, self._just_committed, self._has_committed = self.held - indices, set(indices), True
        for index in indices:
            self._shards.transports[index].start(None, request, _COMMIT_SECONDS, lambda outcome: None)

    def _fail(self, index: int, error: BaseException) -> None:
        self.withdraw()
        if not isinstance(error, LossdError):  # such as a progress callback's
            raise error
        blamed = self._shards.blamed(index, error)
        if self._has_committed and self.answers:
            blamed.args, blamed.is_partial = (f"{blamed} Other shards have made the change, so make it again.",), True
        raise blamed
