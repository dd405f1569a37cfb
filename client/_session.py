"""What all the calls of one client share."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, DeadlineExceeded, LossdError, NotFound, Overloaded

from ._backward import Backward
from ._checks import checked_name, checked_seconds
from ._concurrency.signals import sleep, uninterrupted
from ._handles import Handle, new_sequence
from ._headers import with_tickets
from ._heartbeat import TIMEOUT_SECONDS, Heartbeat
from ._job import Job, OpenStep
from ._transports.base import Request, Transport

type Declarations = Mapping[str, Mapping[str, pb.OpInfo.Input | None]]  # each op's inputs; None for attributes
type Infos = Sequence[messages.ParameterInfo]

_SETTLE_SECONDS = 0.5  # by which a silent server can delay a put's or load's error
_POLL_SECONDS = 0.01


class Session:
    def __init__(self, transport: Transport, run: str, timeout: float) -> None:
        self.transport, self.run, self.timeout = transport, checked_name("run", run), checked_seconds(timeout)
        self.job, self.heartbeat = Job(), Heartbeat(self._send_heartbeat)
        self.owned = contextlib.ExitStack()  # what ends with the client, such as servers that were started for it
        self._declarations: Declarations = {}

    def seconds(self, timeout: float | None) -> float:
        """A call's `timeout`, or else the client's."""
        return self.timeout if timeout is None else checked_seconds(timeout)

    def ask(self, method: str, request: Message, timeout: float | None) -> Any:
        return self.transport.ask(method, request, self.seconds(timeout))

    def declarations(self, timeout: float | None) -> Declarations:
        """Fetched once."""
        if not self._declarations:
            self._declarations = {
                op.name: {each.name: None for each in op.attributes} | {each.name: each for each in op.inputs}
                for op in self.ask("ListOps", pb.ListOpsRequest(), timeout).ops
            }
        return self._declarations

    def name(self, parameter: str | Handle) -> pb.ParameterName:
        if isinstance(parameter, Handle):
            return pb.ParameterName(run=parameter.run, name=parameter.name, epoch=parameter.epoch)
        return self.job.name(self.run, checked_name("parameter", parameter))

    def tickets(self, handles: Iterable[Handle], *, to_drop: bool = False) -> list[pb.Ticket]:
        client, sequence = self.job.id, new_sequence()
        return [handle.ticket(client, sequence, to_drop=to_drop) for handle in handles]

    def send_held(self, handles: Iterable[Handle], timeout: float | None) -> None:
        """The backward passes that are held back for these handles."""
        with uninterrupted():
            for backward, call in self.job.held.calls_for(handles, self.transport, self._with_tickets):
                self.transport.compute(call, self.seconds(timeout))
                self.job.held.remove(backward)

    def ask_after_held(self, handles: Iterable[Handle], method: str, request: Message, timeout: float | None) -> Any:
        """Make one of the `SEQUELS`, in one round trip with the last of the backward passes that it must follow."""
        held, began, left = self.job.held, time.monotonic(), self.seconds(timeout)
        if not (calls := held.calls_for(handles, self.transport, self._with_tickets)):
            return self.ask(method, request, timeout)
        *earlier, (last, its_call) = calls
        for backward, call in earlier:
            self.transport.compute(call, left)
            held.remove(backward)
            left = max(0, self.seconds(timeout) - (time.monotonic() - began))
        response = self.transport.compute_and_ask(its_call, method, request, left)
        held.remove(last)
        return response

    def _with_tickets(self, backward: Backward) -> Request:
        return with_tickets(backward.request(self.transport), self.tickets(backward.handles))

    def settle(self, handles: Iterable[Handle] | None, timeout: float | None) -> None:
        """Find out what became of the steps that got no answer: those of some handles, or all."""
        for step in self.job.open_steps(handles):
            with uninterrupted():
                answer = self._outcome(step, timeout)
                self.job.close(step, answer)
                for handle in step.handles:
                    handle.has_unreported_step = bool(answer)

    def _outcome(self, step: OpenStep, timeout: float | None) -> Infos:
        try:
            return list(self.ask("Settle", messages.SettleRequest(tickets=step.tickets), timeout).parameters)
        except (Conflict, NotFound):  # the tickets are void, as after a restart. The count of steps may still tell.
            steps = {
                (run, info.parameter.name): info.steps
                for run in {handle.run for handle in step.handles}
                for info in self.ask("List", messages.ListRequest(run=run), timeout).parameters
            }
            if any(steps.get((each.run, each.name), each.steps) != each.steps for each in step.handles):
                raise
            return []

    def replace(self, call: int, send: Callable[[], Infos], note: Callable[[messages.ParameterInfo], None]) -> Infos:
        """Make the put, load or write with that id, and `note` what it changed. If it is given up, it is withdrawn."""
        infos: Infos = ()
        with uninterrupted():
            try:
                infos = send()
            except (DeadlineExceeded, Overloaded):  # the latter is also raised only once the time is up
                if not (infos := self._withdraw(call)):
                    raise
            except LossdError:
                raise
            except BaseException:
                infos = self._withdraw(call)
                raise
            finally:
                for info in infos:
                    note(info)
        return infos

    def _withdraw(self, call: int) -> Infos:
        """Returns its answer if it is too late for that, for which it waits as long as any call may take."""
        request, ends = messages.SettleRequest(id=call), time.monotonic() + self.timeout
        with contextlib.suppress(LossdError):
            reply = self.ask("Settle", request, _SETTLE_SECONDS)
            while reply.is_under_way and (left := ends - time.monotonic()) > 0:
                sleep(_POLL_SECONDS)
                reply = self.ask("Settle", request, left)
            return list(reply.parameters)
        return ()

    def close(self) -> None:
        self.heartbeat.stop()
        self.transport.close()
        self.owned.close()

    def _send_heartbeat(self, leaving: bool) -> None:
        self.ask("Heartbeat", messages.HeartbeatRequest(client=self.job.id, leaving=leaving), TIMEOUT_SECONDS)
