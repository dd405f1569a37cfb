"""The client's side of a save, load or restore, which every shard begins and prepares before any commits it."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import Self

from lossd.client._concurrency.signals import uninterrupted
from lossd.client._heartbeat import TIMEOUT_SECONDS, Heartbeat
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError
from lossd.protos.parameters_pb2 import BeginRequest, TransactionResponse

from .shards import Deadline, Shards

_FINISH_SECONDS = 2.0  # for which neither a deadline nor Ctrl-C cuts its end short


class Transaction:
    """Leaving the block without a commit gives it up. So do the shards, if this process dies."""

    def __init__(self, shards: Shards, deadline: Deadline) -> None:
        self._shards, self._deadline, self._id = shards, deadline, secrets.randbits(64)
        self._heartbeat, self._is_decided = Heartbeat(self._send_heartbeat), False

    def __enter__(self) -> Self:
        self._heartbeat.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with uninterrupted(_FINISH_SECONDS), contextlib.suppress(LossdError):
            if not self._is_decided:
                self._shards.outcomes("Finish", messages.FinishRequest(id=self._id), _FINISH_SECONDS)
            self._heartbeat.stop()

    def begin(self, requests: Sequence[BeginRequest], seconds: float) -> list[TransactionResponse]:
        for request in requests:
            request.id = self._id
        return self._shards.ask("Begin", requests, min(seconds, self._deadline.left()))

    def begin_in_turn(self, requests: Sequence[BeginRequest]) -> None:
        """After any other that changes the run's parameters. Shard 0 sets the order, so that none waits in a circle."""
        requests[0].id = self._id
        self._shards.ask_first("Begin", requests[0], self._deadline.left())
        self.begin(requests, self._deadline.left())

    def prepare(self, save: messages.SaveInfo | None = None) -> None:
        self._shards.ask("Prepare", messages.PrepareRequest(id=self._id, save=save), self._deadline.left())

    def commit(self, if_partial: str) -> list[TransactionResponse]:
        """`if_partial` says what it means if only some shards answer that they have."""
        request, self._is_decided = messages.FinishRequest(id=self._id, commit=True), True
        with uninterrupted(_FINISH_SECONDS):
            outcomes = self._shards.outcomes("Finish", request, max(self._deadline.left(), _FINISH_SECONDS))
        try:
            self._shards.check(dict(enumerate(outcomes)))
        except LossdError as error:
            if any(isinstance(each, TransactionResponse) for each in outcomes):
                error.args = (f"{error} {if_partial}",)
            raise
        return outcomes

    def _send_heartbeat(self, leaving: bool) -> None:
        self._shards.outcomes("Heartbeat", messages.HeartbeatRequest(client=self._id, leaving=leaving), TIMEOUT_SECONDS)
