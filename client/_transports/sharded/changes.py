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

_COMMIT_SECONDS = 2.0  # for which neither a deadline nor Ctrl-C cuts the commits short
_POLL_SECONDS = 0.25


class Change:
    """Making one starts `sends`, which make each shard's call. `change` and `call` are as in a Writer."""

    def __init__(
        self, shards: Shards, change: int, call: int, sends: Sequence[Callable[[], ParameterInfo]], deadline: Deadline
    ) -> None:
        self._shards, self._change, self._call, self._deadline = shards, change, call, deadline
        self._inbox, self._asked = Inbox(), set[int]()
        self.held: set[int] = set()
        self.answers: dict[int, ParameterInfo] = {}  # of the shards whose call has ended
        self._committed: set[int] = set()
        for index, send in enumerate(sends):
            on_a_thread(send, self._inbox.of(index))

    def make(self) -> list[ParameterInfo]:
        """A shard that another rank has changed already answers without holding the call."""
        self.wait()
        while self.held:
            self.commit(*self.held)
        return [self.answers[index] for index in range(self._shards.count)]

    def commit(self, *indices: int) -> None:
        """And `wait` for these shards."""
        request, inbox = Ask("Commit", messages.CommitRequest(id=self._change)), Inbox()
        self.held.difference_update(indices)
        self._committed.update(indices)
        with uninterrupted(_COMMIT_SECONDS):
            for index in indices:
                seconds = max(self._deadline.left(), _COMMIT_SECONDS)
                self._shards.transports[index].start(None, request, seconds, inbox.of(index))
            for _ in indices:  # a failure shows in the shard's own call
                inbox.take()
        self.wait()

    def wait(self) -> None:
        """Until each shard holds the change or has answered. If one fails, the others' calls are withdrawn."""
        while pending := set(range(self._shards.count)) - self.held - self.answers.keys():
            self._ask_whether_held(pending - self._committed)
            if not (arrival := self._inbox.take(_POLL_SECONDS)):
                self._committed.clear()  # a call that was sent again is held anew
                continue
            index, outcome = arrival
            if isinstance(outcome, bool):
                self._asked.discard(index)
                if outcome and index not in self.answers:
                    self.held.add(index)
            elif isinstance(outcome, ParameterInfo):
                self.answers[index] = outcome
                self.held.discard(index)
            else:
                self._fail(index, outcome)

    def withdraw(self) -> None:
        with contextlib.suppress(LossdError):
            self._shards.outcomes("Settle", messages.SettleRequest(id=self._call), _COMMIT_SECONDS)

    def _ask_whether_held(self, indices: set[int]) -> None:
        for index in indices - self._asked if self._deadline.left() else ():

            def deliver(outcome: Any, index: int = index) -> None:
                if not isinstance(outcome, BaseException):  # or the shard's own call fails too
                    self._inbox.of(index)(outcome.is_held)

            self._asked.add(index)
            ask = Ask("AwaitHeld", messages.AwaitHeldRequest(id=self._change))
            self._shards.transports[index].start(None, ask, self._deadline.left(), deliver)

    def _fail(self, index: int, error: BaseException) -> None:
        self.withdraw()
        raise self._shards.blamed(index, error) if isinstance(error, LossdError) else error
