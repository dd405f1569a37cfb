"""The calls that keep tensors on the server and save them there."""

import abc
import contextlib
import datetime
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, InvalidArgument, NotFound, quoted
from lossd.protos.parameters_pb2_grpc import ParameterServiceStub
from lossd.protos.tensors import Array, Spec, encode_specs

from ._arrays import as_array
from ._calls import Calls, Names, Tensor
from ._checks import checked_flag, checked_name, checked_place
from ._concurrency.signals import uninterrupted
from ._handles import Drawn, Handle
from ._headers import names
from ._results import Results
from ._session import Link
from ._transports.grpc.rpcs import Rpc
from ._transports.grpc.transfers import Progress, download, upload

_IF_EXISTS = {
    "error": messages.IF_EXISTS_UNSPECIFIED,
    "replace": messages.IF_EXISTS_REPLACE,
    "attach": messages.IF_EXISTS_ATTACH,
    "take_over": messages.IF_EXISTS_TAKE_OVER,
}


class Checkpoint(NamedTuple):
    """A checkpoint's size on the server's disk, and when it was saved."""

    nbytes: int
    saved: datetime.datetime


class ParameterCalls(Calls[Results[Array], Results[Spec], Results[pb.OpInfo]], abc.ABC):
    """Names are those of the run that was given to `connect`."""

    _link: Link

    def put(
        self,
        name: str,
        value: Tensor | Drawn,
        *,
        trainable: bool = False,
        exists: str = "error",
        world_size: int = 1,
        progress: Progress = True,
        timeout: float | None = None,
    ) -> Handle:
        """Store a tensor, or a `Normal` or `Uniform` that the server draws. The caller is rank 0 of those who train it.

        If the name is in use, `exists` says to raise an "error", to "replace" the parameter, to "attach" to it, or to
        "take_over" from a job that left it in mid-step. `progress(done, total)` hears of the bytes that are sent;
        by default a long transfer shows a bar on a terminal.
        """
        if (choice := _IF_EXISTS.get(str(exists).lower())) is None:
            raise InvalidArgument(f"exists is {quoted(exists)}, but must be one of {', '.join(map(repr, _IF_EXISTS))}.")
        place, trainable = checked_place(0, world_size), checked_flag("trainable", trainable)
        first = messages.PutRequest(
            parameter=self._name(name), trainable=trainable, if_exists=choice, upload=secrets.randbits(64)
        )
        if isinstance(value, Drawn):
            array, spec = None, value.spec
            first.distribution.CopyFrom(value.distribution)
        else:
            array = as_array(name, value, "float" if trainable else "numeric")
            spec = Spec(array.shape, array.dtype)
        (encoded,) = encode_specs({name: spec})
        first.dtype, first.shape[:] = encoded.dtype, encoded.shape
        rpc = self._rpc_to_one("Put", timeout, large=True)
        job, progress = self._link.job, _checked_progress(progress)
        with uninterrupted():
            info = rpc.run(lambda put, **options: upload(put, first, array, progress, **options))
            (job.attached if choice == messages.IF_EXISTS_ATTACH else job.changed)(info)
        return Handle(info, *place)

    def attach(self, name: str, *, rank: int = 0, world_size: int = 1, timeout: float | None = None) -> Handle:
        """A handle to a parameter that is on the server already."""
        place = checked_place(rank, world_size)
        (info,) = self._list(timeout, self._name(name).name).parameters
        self._link.job.attached(info)
        return Handle(info, *place)

    def get(self, parameter: str | Handle, *, progress: Progress = True, timeout: float | None = None) -> Array:
        """A copy of a parameter."""
        with contextlib.suppress(Conflict, NotFound):  # a handle that can no longer train may still read
            self._settle([parameter] if isinstance(parameter, Handle) else [], timeout)
        request, progress = messages.GetRequest(parameter=self._name(parameter)), _checked_progress(progress)
        rpc = self._link.rpc(ParameterServiceStub, "Get", timeout, large=True)
        return rpc.run(lambda get, **options: download(get, request, progress, **options))

    def list_parameters(self, *, timeout: float | None = None) -> dict[str, Handle]:
        """The run's parameters and those that the server loaded from files, by name."""
        return _by_name(self._list(timeout))

    def delete(self, parameter: str | Handle, *, timeout: float | None = None) -> bool:
        """Free a parameter, and tell whether there was one."""
        request = messages.DeleteRequest(parameter=self._name(parameter))
        with uninterrupted():
            reply = self._rpc_to_one("Delete", timeout).ask(request)
            self._link.job.deleted(request.parameter)
        return bool(reply.existed)

    def save(self, checkpoint: str, *, timeout: float | None = None) -> None:
        """Write the run's parameters and their optimizer state to the server's state folder, whole or not at all.

        Raises Conflict if the server has lost a state that this client has seen, or holds another job's in its place.
        """
        job, run, name = self._link.job, self._link.run, checked_name("checkpoint", checkpoint)
        self._settle(None, timeout)
        request = messages.SaveRequest(run=run, checkpoint=name, seen=job.seen(run))
        for info in self._rpc_to_one("Save", timeout).ask(request).parameters:
            job.saved(info)

    def load(
        self, checkpoint: str, *, only: Names | None = None, take_over: bool = False, timeout: float | None = None
    ) -> dict[str, Handle]:
        """Replace the parameters that a checkpoint holds, or `only` some. Older handles to them can read but not train.

        Raises Conflict if another live job trains one of them, unless this one is to `take_over`.
        """
        if not (chosen := [checked_name("parameter", each) for each in names(only or ())]) and only is not None:
            raise InvalidArgument("only names no parameter. Leave it out to load them all.")
        request = messages.LoadRequest(
            run=self._link.run,
            checkpoint=checked_name("checkpoint", checkpoint),
            only=chosen,
            client=self._link.job.id,
            take_over=checked_flag("take_over", take_over),
        )
        with uninterrupted():
            reply = self._rpc_to_one("Load", timeout).ask(request)
            for info in reply.parameters:
                self._link.job.changed(info)
        return _by_name(reply)

    def list_checkpoints(self, *, timeout: float | None = None) -> dict[str, Checkpoint]:
        """The run's checkpoints by name, the oldest first."""
        reply = self._rpc_to_one("ListCheckpoints", timeout).ask(messages.ListCheckpointsRequest(run=self._link.run))
        return {
            each.name: Checkpoint(each.bytes, datetime.datetime.fromtimestamp(each.saved, datetime.UTC))
            for each in reply.checkpoints
        }

    def delete_checkpoint(self, checkpoint: str, *, timeout: float | None = None) -> bool:
        """Remove a checkpoint from the server's disk, and tell whether there was one."""
        name = checked_name("checkpoint", checkpoint)
        request = messages.DeleteCheckpointRequest(run=self._link.run, checkpoint=name)
        return bool(self._rpc_to_one("DeleteCheckpoint", timeout).ask(request).existed)

    def _settle(self, handles: Iterable[Handle] | None, timeout: float | None) -> None:
        """Find out what became of the steps that got no answer: those of some handles, or all."""
        for step in self._link.job.open_steps(handles):
            with uninterrupted():
                reply = self._rpc_to_one("Settle", timeout).ask(messages.SettleRequest(tickets=step.tickets))
                self._link.job.close(step, reply.parameters)
                for handle in step.handles:
                    handle.has_unreported_step = bool(reply.parameters)

    def _name(self, parameter: str | Handle) -> pb.ParameterName:
        if isinstance(parameter, Handle):
            return pb.ParameterName(run=parameter.run, name=parameter.name, epoch=parameter.epoch)
        return self._link.job.name(self._link.run, checked_name("parameter", parameter))

    def _list(self, timeout: float | None, name: str | None = None) -> Any:
        request = messages.ListRequest(run=self._link.run, name=name)
        return self._link.rpc(ParameterServiceStub, "List", timeout).ask(request)

    def _rpc_to_one(self, rpc: str, timeout: float | None, *, large: bool = False) -> Rpc:
        """For a call whose answer would differ between replicas."""
        seconds_left = self._link.route.check_one_server(self._link.seconds(timeout))
        return self._link.rpc(ParameterServiceStub, rpc, seconds_left, large=large)


def _checked_progress(progress: Progress) -> Progress:
    return progress if callable(progress) else checked_flag("progress", progress)


def _by_name(reply: Any) -> dict[str, Handle]:
    return {info.parameter.name: Handle(info) for info in reply.parameters}
