"""The calls that keep tensors on the server and save them there."""

import datetime
import secrets
from typing import NamedTuple

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import Spec, encode_specs

from ._arrays import as_array
from ._background import end_turn, wait_for_background_calls
from ._calls import Names, Tensor
from ._checks import checked_flag, checked_name, checked_place
from ._concurrency.signals import uninterrupted
from ._handles import Drawn, Handle, Handles, listed
from ._headers import names
from ._progress import reporting
from ._session import Infos, Session
from ._transports.base import Progress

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


class ParameterCalls:
    """Names are those of the run that was given to `connect`."""

    _session: Session

    def put(
        self,
        name: str,
        value: Tensor | Drawn,
        *,
        trainable: bool = False,
        exists: str = "error",
        world_size: int = 1,
        progress: Progress | bool = True,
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
            parameter=self._session.name(name), trainable=trainable, if_exists=choice, upload=secrets.randbits(64)
        )
        if isinstance(value, Drawn):
            arrays, spec = [], value.spec
            first.distribution.CopyFrom(value.distribution)
        else:
            arrays = [as_array(name, value, "float" if trainable else "numeric")]
            spec = Spec(arrays[0].shape, arrays[0].dtype)
        (encoded,) = encode_specs({name: spec})
        first.dtype, first.shape[:] = encoded.dtype, encoded.shape
        job, seconds = self._session.job, self._session.seconds(timeout)
        note = job.attached if choice == messages.IF_EXISTS_ATTACH else job.changed
        with uninterrupted(), reporting(progress, name) as report:
            (info,) = self._session.replace(
                first.upload, lambda: [self._session.transport.put(first, arrays, report, seconds)], note
            )
        return Handle(info, *place)

    def attach(self, name: str, *, rank: int = 0, world_size: int = 1, timeout: float | None = None) -> Handle:
        """A handle to a parameter that is on the server already."""
        place = checked_place(rank, world_size)
        (info,) = self._list(timeout, self._session.name(name).name)
        self._session.job.attached(info)
        return Handle(info, *place)

    def list_parameters(self, *, timeout: float | None = None) -> dict[str, Handle]:
        """The run's parameters and those that the server loaded from files, by name."""
        return _by_name(self._list(timeout))

    def delete(self, parameter: str | Handle, *, timeout: float | None = None) -> bool:
        """Free a parameter, and tell whether there was one."""
        request = messages.DeleteRequest(parameter=self._session.name(parameter), client=self._session.job.id)
        with uninterrupted():
            reply = self._session.ask("Delete", request, timeout)
            self._session.job.deleted(request.parameter)
        return bool(reply.existed)

    def save(self, checkpoint: str, *, timeout: float | None = None) -> None:
        """Write the run's parameters and their optimizer state to the server's state folder, whole or not at all.

        Raises Conflict if the server has lost a state that this client has seen, or holds another job's in its place.
        """
        job, run, name = self._session.job, self._session.run, checked_name("checkpoint", checkpoint)
        self._session.settle(None, timeout)
        request = messages.SaveRequest(run=run, checkpoint=name, seen=job.seen(run))
        job.saved(run, self._session.ask("Save", request, timeout).parameters)

    def save_once(self, parameters: Handles, *, timeout: float | None = None) -> str:
        """As `save`, for some parameters. Gives the checkpoint's name, which follows from their contents.

        Nothing is written if that checkpoint exists, so every rank may call it, and as often as it likes.
        """
        handles, job, run = listed(parameters), self._session.job, self._session.run
        if foreign := [each for each in handles if each.run != run]:
            raise InvalidArgument(
                f"{foreign[0]} is of the run {quoted(foreign[0].run)}, but this client saves {quoted(run)}."
            )
        wait_for_background_calls(handles)
        self._session.settle(handles, timeout)
        end_turn()  # as during `save`, training goes on
        chosen = {each.name for each in handles}
        seen = [each for each in job.seen(run) if each.parameter.name in chosen]
        reply = self._session.ask("SaveOnce", messages.SaveOnceRequest(run=run, names=chosen, seen=seen), timeout)
        for info in reply.parameters:
            job.edited(info)
        return str(reply.checkpoint)

    def load(
        self,
        checkpoint: str,
        *,
        only: Names | None = None,
        from_run: str | None = None,
        frozen: bool = False,
        take_over: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Handle]:
        """Replace the parameters that a checkpoint holds, or `only` some. Older handles to them can read but not train.

        The checkpoint may be that of another run, `from_run`. With `frozen`, only the values are loaded.
        Raises Conflict if another live job trains one of them, unless this one is to `take_over`.
        """
        if not (chosen := [checked_name("parameter", each) for each in names(only or ())]) and only is not None:
            raise InvalidArgument("only names no parameter. Leave it out to load them all.")
        request = messages.LoadRequest(
            run=self._session.run,
            checkpoint=checked_name("checkpoint", checkpoint),
            only=chosen,
            client=self._session.job.id,
            take_over=checked_flag("take_over", take_over),
            id=secrets.randbits(64),
            from_run=None if from_run is None else checked_name("run", from_run),
            frozen=checked_flag("frozen", frozen),
        )
        return _by_name(
            self._session.replace(
                request.id, lambda: self._session.ask("Load", request, timeout).parameters, self._session.job.changed
            )
        )

    def list_checkpoints(self, *, timeout: float | None = None) -> dict[str, Checkpoint]:
        """The run's checkpoints by name, the oldest first."""
        reply = self._session.ask("ListCheckpoints", messages.ListCheckpointsRequest(run=self._session.run), timeout)
        return {
            each.name: Checkpoint(each.bytes, datetime.datetime.fromtimestamp(each.saved, datetime.UTC))
            for each in reply.checkpoints
        }

    def delete_checkpoint(self, checkpoint: str, *, timeout: float | None = None) -> bool:
        """Remove a checkpoint from the server's disk, and tell whether there was one."""
        name = checked_name("checkpoint", checkpoint)
        request = messages.DeleteCheckpointRequest(run=self._session.run, checkpoint=name)
        return bool(self._session.ask("DeleteCheckpoint", request, timeout).existed)

    def _list(self, timeout: float | None, name: str | None = None) -> Infos:
        request = messages.ListRequest(run=self._session.run, name=name)
        return list(self._session.ask("List", request, timeout).parameters)


def _by_name(infos: Infos) -> dict[str, Handle]:
    return {info.parameter.name: Handle(info) for info in infos}
