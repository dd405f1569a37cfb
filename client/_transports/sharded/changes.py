"""A put, write or resize on all shards or on none: each holds it until all have done what can fail."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from lossd.client._transports.base import Ask, on_a_thread
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import DeadlineExceeded, LossdError
from lossd.protos.parameters_pb2 import ParameterInfo

from .shards import Deadline, Inbox, Shards

type Send = Callable[[float], ParameterInfo]  # makes one shard's call, with this timeout

_FINISH_SECONDS = 600.0  # beyond the caller's deadline, for a change that some shards have made by then
_WITHDRAW_SECONDS, _POLL_SECONDS = 0.5, 0.25


class Change:
    """Entering starts the shards' calls, and leaving without a commit withdraws them.

    `change` and `call` are as in a Writer.
    """

    def __init__(
        self, shards: Shards, method: str, change: int, call: int, sends: Sequence[Send], timeout: float
    ) -> None:
        self._shards, self._method, self._change, self._call = shards, method, change, call
        self._sends, self._timeout, self._deadline, self._inbox = sends, timeout, Deadline(timeout), Inbox()
        self._running = set(range(shards.count))  # the shards whose call has yet to end
        self._asked: set[int] = set()  # whether they hold it
        self._just_committed: set[int] = set()
        self._is_decided = False
        self.held: set[int] = set()
        self.answers: dict[int, ParameterInfo] = {}

    def __enter__(self) -> Self:
        for index, send in enumerate(self._sends):
            on_a_thread(functools.partial(send, self._timeout + _FINISH_SECONDS), self._inbox.of(index))
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_decided:  # it waits a moment, so that the shards' memory is free for the next call
            on_a_thread(self._withdraw, (ended := Inbox()).of(0))
            ended.take(_WITHDRAW_SECONDS)

    def prepare(self) -> None:
        """Wait until each shard holds the change, or has answered because another rank has made it there."""
        while pending := self._running - self.held:
            if not (seconds := _POLL_SECONDS if self._is_decided else min(_POLL_SECONDS, self._deadline.left())):
                raise self._late(min(pending))
            for index in pending - self._just_committed - self._asked:
                self._ask_whether_held(index)
            if failure := self._hear(seconds):
                raise self._blamed(*failure)

    def commit(self, under_way: set[int]) -> list[ParameterInfo]:
        """It goes on if the caller's time runs out or Ctrl-C comes, and meanwhile its call is among `under_way`."""
        self._is_decided, ended = True, Inbox()
        under_way.add(self._call)

        def deliver(outcome: Any) -> None:
            under_way.discard(self._call)
            ended.of(0)(outcome)

        on_a_thread(self._commit_everywhere, deliver)
        if not (arrival := ended.take(self._deadline.left())):
            raise self._late(max(self._running.copy(), default=0))
        if isinstance(answers := arrival[1], BaseException):
            raise answers
        return list(answers)

    def _commit_everywhere(self) -> list[ParameterInfo]:
        """Shard 0 comes last, and until then reports no other change of the parameter as held."""
        request = Ask("Commit", messages.CommitRequest(id=self._change))
        try:
            while chosen := self.held - {0} or self.held.copy():
                self.held, self._just_committed = self.held - chosen, chosen.copy()
                for index in chosen:  # a failure shows in the shard's own call
                    self._shards.transports[index].start(None, request, _FINISH_SECONDS, lambda outcome: None)
                self.prepare()
        except BaseException:
            on_a_thread(self._withdraw, lambda outcome: None)
            raise
        return [self.answers[index] for index in range(self._shards.count)]

    def _withdraw(self) -> None:
        """Until all calls have ended, since one that is sent again to a shard that was down would be held anew."""
        request = Ask("Settle", messages.SettleRequest(id=self._call))
        while self._running:
            pause = Deadline(_WITHDRAW_SECONDS)
            for index in self._running:
                with contextlib.suppress(LossdError):
                    self._shards.transports[index].start(None, request, _WITHDRAW_SECONDS, lambda outcome: None)
            while self._running and pause.left():
                self._hear(pause.left())

    def _hear(self, seconds: float) -> tuple[int, BaseException] | None:
        """Take note of the next outcome, and return it if it is a failure."""
        if not (arrival := self._inbox.take(seconds)):
            self._just_committed.clear()  # a call that was sent again is held anew
            return None
        index, outcome = arrival
        if isinstance(outcome, bool):
            self._asked.remove(index)
            if outcome and index in self._running:
                self.held.add(index)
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
        self._shards.transports[index].start(None, ask, _FINISH_SECONDS, deliver)

    def _blamed(self, index: int, error: BaseException) -> BaseException:
        if not isinstance(error, LossdError):  # such as a progress callback's
            return error
        blamed = self._shards.blamed(index, error)
        if self._is_decided:
            blamed.args = (f"{blamed} Other shards may have made the change, so make it again.",)
            blamed.is_partial = True
        return blamed

    def _late(self, index: int) -> DeadlineExceeded:
        return DeadlineExceeded(
            f"no answer to {self._method} from {self._shards.label(index)} within {self._timeout:g} s. "
            "If it needs longer, pass timeout= to the call or to connect."
        )
