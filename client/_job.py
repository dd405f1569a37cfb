"""What a client knows of its own training, by which the server keeps it from saving or reading another state."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages

from ._handles import Handle
from ._held import Held

Seen = messages.SaveRequest.Seen


class OpenStep(NamedTuple):
    """A step or skip that has been sent and not answered."""

    handles: Sequence[Handle]
    tickets: Sequence[pb.Ticket]
    is_skip: bool = False


def _key(name: pb.ParameterName) -> tuple[str, str]:
    return name.run, name.name


class Job:
    """Threads share it without a lock, since each change is one operation on a dictionary."""

    def __init__(self) -> None:
        self.id, self.held = secrets.randbits(64), Held()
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
        self._note(info)
        self.held.drop([each for each in self.held.handles() if each.is_replaced_by(info)])

    def _note(self, info: messages.ParameterInfo) -> None:
        name, lineage = info.parameter, info.lineage if info.steps or info.round else 0
        known = self._seen.get(key := _key(name))
        if not known or known.lineage != lineage or known.parameter.epoch != name.epoch:
            self._seen[key] = Seen(parameter=name, lineage=lineage)
        self._open.pop(key, None)

    def deleted(self, name: pb.ParameterName) -> None:
        self._seen.pop(_key(name), None)
        self._open.pop(_key(name), None)
        self.held.drop([each for each in self.held.handles() if (each.run, each.name) == _key(name)])

    def open_steps(self, handles: Iterable[Handle] | None = None) -> list[OpenStep]:
        """Those that these handles take part in, or all."""
        if not self._open:
            return []
        steps = {id(step): step for step in list(self._open.values())}.values()
        wanted = None if handles is None else set(handles)
        return [step for step in steps if wanted is None or not wanted.isdisjoint(step.handles)]

    def open(self, step: OpenStep) -> None:
        self._open.update({(handle.run, handle.name): step for handle in step.handles})

    def close(self, step: OpenStep, answer: Sequence[messages.ParameterInfo] = ()) -> None:
        """The answer is empty if the step was not taken."""
        if answer:
            self.held.drop(step.handles, was_sent_along=not step.is_skip)
        for handle, info in zip(step.handles, answer, strict=False):
            handle.follow(info)
            self._note(info)
        for handle in () if answer else step.handles:
            if self._open.get((handle.run, handle.name)) is step:
                self._open.pop((handle.run, handle.name), None)
