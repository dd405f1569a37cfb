"""One description of a parameter from those of all shards, and the way back from it to each shard's own numbers."""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from lossd.client._concurrency.signals import sleep
from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, DeadlineExceeded, NotFound, parameter_label
from lossd.protos.parameters_pb2 import ParameterInfo

from .shards import Deadline, Shards

type Parts = Sequence[ParameterInfo | None]  # what each shard says of one parameter, if it has it

_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.02  # with shards that disagree, as they do while another client commits
_MEND = "Load a checkpoint, or to go on without that state, put the parameter with exists='replace' or delete it."
_MEND_FILES = "Start all shards with the same files for --load."


class _Offset(NamedTuple):
    """From a ticket for all shards to one shard's."""

    incarnation: int
    rounds: int


def _hashed(numbers: tuple[int, ...]) -> int:
    return hash(numbers) % 2**64 if any(numbers) else 0


def _progress(info: ParameterInfo | None) -> tuple[Any, ...] | None:
    """Shards that hold parts of one state agree on it."""
    if not info:
        return None
    return info.lineage, info.steps, info.vote, tuple(info.last_writes), *info.shape


def agree(parts: Parts) -> bool:
    return len(set(map(_progress, parts))) == 1


def by_name(by_shard: Iterable[Iterable[ParameterInfo]]) -> list[Parts]:
    named = [{(info.parameter.run, info.parameter.name): info for info in infos} for infos in by_shard]
    names = dict.fromkeys(name for each in named for name in each)
    return [[each.get(name) for each in named] for name in names]


class Identities:
    """Shards share a parameter's lineage. Until one restarts, they also share its incarnation and round."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._epochs: dict[int, tuple[int, ...]] = {}
        self._offsets: dict[int, list[_Offset]] = {}  # by the joined incarnation, where shards differ

    def joined(self, by_shard: Iterable[Iterable[ParameterInfo]], timeout: float) -> list[ParameterInfo]:
        """One for each parameter. Where the shards disagree, they are asked again."""
        return [
            self.join(parts) if agree(parts) else self.find(next(filter(None, parts)).parameter, timeout)
            for parts in by_name(by_shard)
        ]

    def find(self, name: pb.ParameterName, timeout: float) -> ParameterInfo:
        (info,) = self.listed(messages.ListRequest(run=name.run, name=name.name), timeout)
        return info

    def find_for_edit(self, name: pb.ParameterName, edit: bytes, timeout: float) -> ParameterInfo:
        """As `find`, before an edit that keeps some values. The shards may differ by that edit, if it is made again."""
        replies = self._shards.ask("List", messages.ListRequest(run=name.run, name=name.name), timeout)
        parts: list[ParameterInfo] = [each.parameters[0] for each in replies]
        if agree(parts) or any(xxh3_64_intdigest(edit) in each.last_writes for each in parts):
            return parts[0]
        return self.find(name, timeout)

    def listed(self, request: messages.ListRequest, timeout: float) -> list[ParameterInfo]:
        """Finishes any step that only some shards have taken. Raises Conflict if they go on disagreeing."""
        deadline, before, changed = Deadline(timeout), None, 0.0
        while True:
            everything = self._list(request, deadline.left())
            disputed = [parts for parts in everything if not agree(parts)]
            if (now := [list(map(_progress, parts)) for parts in disputed]) != before:
                before, changed = now, time.monotonic()
                for parts in disputed:
                    self._finish_steps(parts, deadline.left())
                if disputed:
                    continue
            if not (problem := next(filter(None, map(self.problem, disputed)), None)):
                return sorted(map(self.join, everything), key=lambda info: info.parameter.name)
            if any(info.is_changing for parts in disputed for info in parts if info):
                changed = time.monotonic()
            elif time.monotonic() > changed + _PATIENCE_SECONDS or deadline.left() < 10 * _POLL_SECONDS:
                is_from_file = any(info.is_from_file for info in disputed[0] if info)
                raise Conflict(f"{problem} {_MEND_FILES if is_from_file else _MEND}")
            sleep(_POLL_SECONDS)

    def are_of_one_step(self, parts: Sequence[ParameterInfo], timeout: float) -> bool:
        """If not, the shards have moved on since, and agree now."""
        if agree(parts):
            return True
        self.find(parts[0].parameter, timeout)
        return not self.problem(parts)

    def problem(self, parts: Parts) -> str | None:
        """Why these are not parts of one state. A shard that has restarted has only forgotten its last vote."""
        holders = {index: info for index, info in enumerate(parts) if info}
        place, ahead = max(holders.items(), key=lambda holder: holder[1].steps)
        label, name = self._shards.label, parameter_label(ahead.parameter.run, ahead.parameter.name)
        for index, info in enumerate(parts):
            if not info:
                return f"{label(index)} lacks {name}, which {label(place)} has: it has restarted without its state."
            if info.lineage != ahead.lineage:
                return f"{label(index)} and {label(place)} hold parts of different puts or loads of {name}."
            if info.steps != ahead.steps:
                return f"{label(index)} holds {name} after {info.steps} steps, but {label(place)} after {ahead.steps}."
            if info.shape != ahead.shape:
                shapes = tuple(info.shape), tuple(ahead.shape)
                return f"{label(index)} holds {name} with the shape {shapes[0]}, but {label(place)} with {shapes[1]}."
            if info.last_writes != ahead.last_writes:
                return (
                    f"{label(index)} and {label(place)} have had different writes of {name}: a shard has lost one in "
                    "a crash, or the call that made it failed. Making that write again mends it."
                )
        return None

    def join(self, parts: Parts) -> ParameterInfo:
        """Of parts without a `problem`. It is written over the first."""
        first, *_ = infos = list(filter(None, parts))
        epochs = tuple([info.parameter.epoch for info in infos])
        offsets = [_Offset(info.incarnation, info.round - first.round) for info in infos]
        if offsets.count(offsets[0]) < len(offsets):
            first.incarnation = _hashed(tuple([info.incarnation for info in infos]))
            self._offsets[first.incarnation] = offsets
        first.parameter.epoch = joined_epoch = _hashed(epochs)
        self._epochs[joined_epoch] = epochs
        first.bytes, first.rejoins = sum([info.bytes for info in infos]), max([info.rejoins for info in infos])
        return first

    def epochs(self, joined: int) -> tuple[int, ...]:
        """Each shard's. One from another client is unknown here, and so is not checked."""
        return self._epochs.get(joined) or (0,) * self._shards.count

    def names(self, name: pb.ParameterName) -> list[pb.ParameterName]:
        return [pb.ParameterName(run=name.run, name=name.name, epoch=epoch) for epoch in self.epochs(name.epoch)]

    def with_own_tickets[Ticketed](self, message: Ticketed) -> list[Ticketed]:
        """For each shard, a message with `tickets`."""
        if not self._offsets:
            return [message] * self._shards.count
        copies: list[Any] = [copy.deepcopy(message) for _ in range(self._shards.count)]
        for index, each in enumerate(copies):
            for ticket in each.tickets:
                if offsets := self._offsets.get(ticket.incarnation):
                    ticket.incarnation, ticket.round = offsets[index].incarnation, ticket.round + offsets[index].rounds
        return copies

    def encoded_tickets(self, joined: bytes) -> list[bytes]:
        """The same for the end of a CallHeader."""
        if not self._offsets:
            return [joined] * self._shards.count
        return [each.SerializeToString() for each in self.with_own_tickets(pb.CallHeader.FromString(joined))]

    def _list(self, request: messages.ListRequest, timeout: float) -> list[Parts]:
        if not timeout:
            raise DeadlineExceeded("the shards did not come to describe one step in time.")
        outcomes = dict(enumerate(self._shards.outcomes("List", request, timeout)))
        others = {index: each for index, each in outcomes.items() if not isinstance(each, NotFound)}
        self._shards.check(others or outcomes)
        return by_name(others[index].parameters if index in others else () for index in outcomes)

    def _finish_steps(self, parts: Parts, timeout: float) -> None:
        """A step that one shard has taken was prepared on all. Those that have lost it refuse."""
        for vote, name in {info.vote: info.parameter for info in parts if info and info.vote}.items():
            request = messages.CommitRequest(id=vote, parameter=name, is_taken_elsewhere=True)
            self._shards.outcomes("Commit", request, timeout)
