"""The calls that keep tensors on the server and save them there."""

import abc
import datetime
import secrets
from typing import Any, NamedTuple

from ..protos import lossd_pb2 as pb
from ..protos import parameters_pb2 as messages
from ..protos.errors import InvalidArgument, quoted
from ..protos.parameters_pb2_grpc import ParameterServiceStub
from ..protos.tensors import Array, Spec, encode_specs
from ._arrays import as_array
from ._calls import Calls, Tensor
from ._checks import checked_name, checked_place
from ._handles import Drawn, Handle
from ._link import Link
from ._results import Results
from ._rpcs import Rpc
from ._transfers import Progress, download, upload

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
        place = checked_place(0, world_size)
        first = messages.PutRequest(
            parameter=self._name(name), trainable=bool(trainable), if_exists=choice, upload=secrets.randbits(64)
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
        return Handle(rpc.run(lambda put, **options: upload(put, first, array, progress, **options)), *place)

    def attach(self, name: str, *, rank: int = 0, world_size: int = 1, timeout: float | None = None) -> Handle:
        """A handle to a parameter that is on the server already."""
        place = checked_place(rank, world_size)
        return Handle(self._list(timeout, self._name(name).name).parameters[0], *place)

    def get(self, parameter: str | Handle, *, progress: Progress = True, timeout: float | None = None) -> Array:
        """A copy of a parameter."""
        request = messages.GetRequest(parameter=self._name(parameter))
        rpc = self._link.rpc(ParameterServiceStub, "Get", timeout, large=True)
        return rpc.run(lambda get, **options: download(get, request, progress, **options))

    def list_parameters(self, *, timeout: float | None = None) -> dict[str, Handle]:
        """The run's parameters and those that the server loaded from files, by name."""
        return _by_name(self._list(timeout))

    def delete(self, parameter: str | Handle, *, timeout: float | None = None) -> bool:
        """Free a parameter, and tell whether there was one."""
        request = messages.DeleteRequest(parameter=self._name(parameter))
        return bool(self._rpc_to_one("Delete", timeout).ask(request).existed)

    def save(self, checkpoint: str, *, timeout: float | None = None) -> None:
        """Write the run's parameters and their optimizer state to the server's state folder, whole or not at all."""
        request = messages.SaveRequest(run=self._link.run, checkpoint=checked_name("checkpoint", checkpoint))
        self._rpc_to_one("Save", timeout).ask(request)

    def load(self, checkpoint: str, *, timeout: float | None = None) -> dict[str, Handle]:
        """Replace the parameters that a checkpoint holds. Older handles to them can read but not train."""
        request = messages.LoadRequest(run=self._link.run, checkpoint=checked_name("checkpoint", checkpoint))
        return _by_name(self._rpc_to_one("Load", timeout).ask(request))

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

    def _name(self, parameter: str | Handle) -> pb.ParameterName:
        if isinstance(parameter, Handle):
            return pb.ParameterName(run=parameter.run, name=parameter.name)
        return pb.ParameterName(run=self._link.run, name=checked_name("parameter", parameter))

    def _list(self, timeout: float | None, name: str | None = None) -> Any:
        request = messages.ListRequest(run=self._link.run, name=name)
        return self._link.rpc(ParameterServiceStub, "List", timeout).ask(request)

    def _rpc_to_one(self, rpc: str, timeout: float | None, *, large: bool = False) -> Rpc:
        """For a call whose answer would differ between replicas."""
        self._link.route.check_one_server()
        return self._link.rpc(ParameterServiceStub, rpc, timeout, large=large)


def _by_name(reply: Any) -> dict[str, Handle]:
    return {info.parameter.name: Handle(info) for info in reply.parameters}
