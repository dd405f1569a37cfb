"""The calls that read what a parameter holds, and change it in place."""

import contextlib
import operator
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, InvalidArgument, NotFound, quoted
from lossd.protos.framing import chunks_of
from lossd.protos.tensors import FLOATS, Array, Spec, encode_specs, encode_tensor

from ._arrays import as_array
from ._background import end_turn, wait_for_background_calls
from ._calls import Tensor
from ._checks import checked_name
from ._concurrency.signals import uninterrupted
from ._handles import Drawn, Handle, listed
from ._progress import reporting
from ._session import Session
from ._transports.base import Download, Progress

_PARTS = {"value": messages.PART_UNSPECIFIED, "optimizer_state": messages.PART_OPTIMIZER_STATE}


class OptimizerState(NamedTuple):
    """A parameter's optimizer, its count of updates, and its arrays under PyTorch's names for them."""

    algorithm: str
    steps: int
    arrays: dict[str, Array]


class ContentCalls:
    """A change in place is whole or not at all, and leaves every rank's handle valid.

    All ranks may make the same changes in the same order, without a barrier: each has one effect. The values can
    change only while the parameter has no gradient.
    """

    _session: Session

    def get(
        self,
        parameter: str | Handle,
        rows: Tensor | None = None,
        *,
        progress: Progress | bool = True,
        timeout: float | None = None,
    ) -> Array:
        """A copy of a parameter, or of the `rows` with these ids, which may have any shape and may repeat."""
        request = messages.GetRequest()
        if rows is not None:
            encode_tensor(_ids("rows", rows), request.rows, as_values=False)
        return self._read(parameter, request, progress, timeout).arrays["value"]

    def get_optimizer_state(
        self, parameter: str | Handle, *, progress: Progress | bool = True, timeout: float | None = None
    ) -> OptimizerState:
        """A copy of it. Before the first step it is ("", 0, {})."""
        info, arrays = self._read(parameter, messages.GetRequest(part=_PARTS["optimizer_state"]), progress, timeout)
        return OptimizerState(info.algorithm, info.steps, arrays)

    def write(
        self,
        parameter: Handle,
        ids: Tensor,
        values: Tensor,
        *,
        progress: Progress | bool = True,
        timeout: float | None = None,
    ) -> None:
        """Set the rows with these ids, which must be distinct. All optimizer state stays."""
        arrays = {"ids": _ids("ids", ids), "values": _elements("values", values, parameter)}
        self._write(parameter, messages.WriteRequest(), arrays, progress, timeout)

    def assign(
        self,
        parameter: Handle,
        value: Tensor | Drawn,
        *,
        progress: Progress | bool = True,
        timeout: float | None = None,
    ) -> None:
        """Set all values, to a tensor or a `Normal` or `Uniform` of their shape. The optimizer state stays."""
        if isinstance(value, Drawn):
            first = messages.WriteRequest(tensors=encode_specs({"value": value.spec}), distribution=value.distribution)
            self._write(parameter, first, {}, progress, timeout)
        else:
            arrays = {"value": _elements("value", value, parameter)}
            self._write(parameter, messages.WriteRequest(), arrays, progress, timeout)

    def set_optimizer_state(
        self,
        parameter: Handle,
        state: OptimizerState,
        *,
        progress: Progress | bool = True,
        timeout: float | None = None,
    ) -> None:
        """Replace it, even in mid-round. With 0 steps and no arrays it is dropped."""
        try:
            algorithm, steps, given = state
            first = messages.WriteRequest(
                part=_PARTS["optimizer_state"],
                algorithm=getattr(algorithm, "__name__", algorithm),
                steps=operator.index(steps),
            )
            tensors = {checked_name("tensor", name): each for name, each in given.items()}
        except (TypeError, ValueError, AttributeError):
            raise InvalidArgument(
                "state must be an OptimizerState: an algorithm's name, an integer count of steps from 0, and a "
                f"mapping from names to arrays; got {quoted(state)}."
            ) from None
        arrays = {name: _elements(name, each, parameter) for name, each in tensors.items()}
        self._write(parameter, first, arrays, progress, timeout)

    def restore(
        self,
        parameter: Handle,
        checkpoint: str,
        part: str,
        *,
        name: str | None = None,
        from_run: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Set the `part` "value" or "optimizer_state" to what a checkpoint on the server holds.

        By default that is this run's checkpoint, and in it the parameter with the handle's name.
        """
        if (choice := _PARTS.get(str(part).lower())) is None:
            raise InvalidArgument(f"part is {quoted(part)}, but must be {' or '.join(map(repr, _PARTS))}.")
        request = messages.RestoreRequest(
            writer=self._writer(parameter, timeout),
            part=choice,
            run=self._session.run if from_run is None else checked_name("run", from_run),
            checkpoint=checked_name("checkpoint", checkpoint),
            name=parameter.name if name is None else checked_name("parameter", name),
        )
        self._edit(parameter, request.writer, lambda: self._session.ask("Restore", request, timeout).info)

    def resize(self, parameter: Handle, rows: int, *, timeout: float | None = None) -> None:
        """Add or drop rows at the end. The others keep their values and optimizer state.

        New rows are those that the parameter's `Normal` or `Uniform` would have given, or else zeros.
        """
        if not (hasattr(rows, "__index__") and 0 <= operator.index(rows) < 2**63):
            raise InvalidArgument(f"rows must be an integer, 0 or more; got {quoted(rows)}.")
        request = messages.ResizeRequest(writer=self._writer(parameter, timeout), rows=operator.index(rows))
        self._edit(parameter, request.writer, lambda: self._session.ask("Resize", request, timeout).info)

    def _read(
        self, parameter: str | Handle, request: messages.GetRequest, progress: Progress | bool, timeout: float | None
    ) -> Download:
        self._settle([parameter] if isinstance(parameter, Handle) else [], timeout)
        request.parameter.CopyFrom(self._session.name(parameter))
        caller, before = threading.current_thread(), _description(parameter)
        with uninterrupted(), reporting(progress, request.parameter.name) as report:

            def on_progress(done: int, total: int) -> None:
                end_turn(caller)  # the server has its snapshot
                report(done, total)

            download = self._session.transport.get(request, on_progress, self._session.seconds(timeout))
        if (
            isinstance(parameter, Handle)
            and parameter.is_not_ahead_of(download.info)
            and _description(parameter) == before
        ):
            parameter.refresh(download.info)
        return download

    def _write(
        self,
        parameter: Handle,
        first: messages.WriteRequest,
        arrays: Mapping[str, Array],
        progress: Progress | bool,
        timeout: float | None,
    ) -> None:
        first.tensors.extend(encode_specs({name: Spec(each.shape, each.dtype) for name, each in arrays.items()}))
        digest = xxh3_128(first.SerializeToString(deterministic=True))
        for chunk in chunks_of(each for each in arrays.values() if each.size):
            digest.update(chunk.data)
        first.id, seconds = digest.digest(), self._session.seconds(timeout)
        first.writer.CopyFrom(self._writer(parameter, timeout))
        with uninterrupted(), reporting(progress, parameter.name) as report:
            put = self._session.transport.put
            self._edit(parameter, first.writer, lambda: put(first, list(arrays.values()), report, seconds))

    def _writer(self, parameter: Handle, timeout: float | None) -> messages.Writer:
        """Once the earlier calls on the handle have ended."""
        wait_for_background_calls(handles := listed([parameter]))
        self._settle(handles, timeout)
        self._session.send_held(handles, timeout)
        name, call = self._session.name(parameter), secrets.randbits(64)
        return messages.Writer(parameter=name, call=call, rank=parameter.rank, world_size=parameter.world_size)

    def _edit(self, parameter: Handle, writer: messages.Writer, send: Callable[[], messages.ParameterInfo]) -> None:
        def note(info: messages.ParameterInfo) -> None:
            parameter.refresh(info)
            self._session.job.edited(info)

        self._session.replace(writer.call, lambda: [send()], note)

    def _settle(self, handles: list[Handle], timeout: float | None) -> None:
        with contextlib.suppress(Conflict, NotFound):  # a handle that can no longer train may still read and write
            self._session.settle(handles, timeout)


def _description(parameter: str | Handle) -> object:
    """It differs once another call has refreshed the handle with news."""
    return isinstance(parameter, Handle) and (parameter.shape, parameter.steps, parameter.algorithm, parameter.nbytes)


def _ids(name: str, tensor: Tensor) -> Array:
    ids = as_array(name, tensor, "integer")
    if ids.dtype.kind not in "iu":
        raise InvalidArgument(f"{name} is {ids.dtype}, but must be integers.")
    if ids.dtype.kind == "u" and ids.max(initial=0) >= 2**63:
        raise InvalidArgument(f"{name} has the id {ids.max()}, which no parameter has a row for.")
    return ids.astype(np.int64, copy=False)


def _elements(name: str, tensor: Tensor, parameter: Handle) -> Array:
    """In a type that the parameter takes: any float for a float, and otherwise its own."""
    array, dtype = as_array(name, tensor, "numeric"), listed([parameter])[0].dtype
    if dtype in FLOATS:
        return array.astype(np.float64) if array.dtype.kind in "iub" else array
    if array.size and array.dtype.kind not in "iub":
        raise InvalidArgument(f"{name} is {array.dtype}, but the parameter {quoted(parameter.name)} is {dtype}.")
    converted = array.astype(dtype, copy=False)
    if len(wrong := array[converted != array]):
        raise InvalidArgument(f"{name} has the value {wrong[0]}, which {dtype} cannot hold.")
    return converted
