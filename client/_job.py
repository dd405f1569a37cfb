"""What a client knows of its own training, by which the server keeps it from saving or reading another state."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages

from ._handles import Handle

Seen = messages.SaveRequest.Seen


class OpenStep(NamedTuple):
    """A step or skip that has been sent and not answered."""

    handles: Sequence[Handle]
    tickets: Sequence[pb.Ticket]


def _key(name: pb.ParameterName) -> tuple[str, str]:
    return name.run, name.name


class Job:
    """Threads share it without a lock, since each change is one operation on a dictionary."""

    def __init__(self) -> None:
        self.id = secrets.randbits(64)
        self._seen: dict[tuple[str, str], Seen] = {}
        self._open: dict[tuple[str, str], OpenStep] = {}

    def seen(self, run: str) -> list[Seen]:
        return [each for each in list(self._seen.values()) if each.parameter.run == run]

    def name(self, run: str, name: str) -> pb.ParameterName:
        """With the epoch in which the client has seen the parameter, if it has."""
        seen = self._seen.get((run, name))
        return seen.parameter if seen else pb.ParameterName(run=run, name=name)

    def attached(self, info: messages.ParameterInfo) -> None:
        """That accepts another job's parameter, but not the loss of a state that this one has seen."""
        known = self._seen.get(_key(info.parameter))
        is_same = known and known.lineage == info.lineage
        self._seen[_key(info.parameter)] = known if known and is_same else Seen(parameter=(known or info).parameter)

    def saved(self, run: str, infos: Iterable[messages.ParameterInfo]) -> None:
        """The checkpoint holds these and no others, which the server has found to be right."""
        known = {key: self._seen.pop(key, Seen()) for key in list(self._seen) if key[0] == run}
        for info in infos:
            lineage = known.get(_key(info.parameter), Seen()).lineage
            self._seen.setdefault(_key(info.parameter), Seen(parameter=info.parameter, lineage=lineage))

    def edited(self, info: messages.ParameterInfo) -> None:
        """By a write in place, which does not make another job's parameter this one's."""
        lineage = self._seen.get(_key(info.parameter), Seen()).lineage
        self._seen[_key(info.parameter)] = Seen(parameter=info.parameter, lineage=lineage)

    def changed(self, info: messages.ParameterInfo) -> None:
        """By a put, a load or a step. Another job may replace what this one has neither loaded nor trained."""
        lineage = info.lineage if info.steps or info.round else 0
        self._seen[_key(info.parameter)] = Seen(parameter=info.parameter, lineage=lineage)
        self._open.pop(_key(info.parameter), None)

    def deleted(self, name: pb.ParameterName) -> None:
        self._seen.pop(_key(name), None)
        self._open.pop(_key(name), None)

    def open_steps(self, handles: Iterable[Handle] | None = None) -> list[OpenStep]:
        """Those that these handles take part in, or all."""
        if not self._open:
            return []
        steps = {id(step): step for step in list(self._open.values())}.values()
        wanted = None if handles is None else set(handles)
        return [step for step in steps if wanted is None or not wanted.isdisjoint(step.handles)]

    def open(self, step: OpenStep) -> None:
        self._open.update({_key(ticket.parameter): step for ticket in step.tickets})

    def close(self, step: OpenStep, answer: Sequence[messages.ParameterInfo] = ()) -> None:
        """The answer is empty if the step was not taken."""
        for handle, info in zip(step.handles, answer, strict=False):
            handle.follow(info)
            self.changed(info)
        for ticket in step.tickets:
            if self._open.get(_key(ticket.parameter)) is step:
                self._open.pop(_key(ticket.parameter), None)
