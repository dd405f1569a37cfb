"""The calls that make, read and change a parameter, whose arrays and ids are dealt out to the shards by row."""

import contextlib
import copy
import functools
import threading
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from lossd.client._concurrency.signals import uninterrupted
from lossd.client._transports.base import Download, Progress, Upload, allocate, on_a_thread
from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Cancelled, InvalidArgument, NotFound, parameter_label
from lossd.protos.indices import check_distinct, check_rows
from lossd.protos.parameters_pb2 import ParameterInfo
from lossd.protos.shards import resize_id
from lossd.protos.tensors import (
    Array,
    Slot,
    Spec,
    decode_spec,
    decode_specs,
    decode_tensor,
    encode_specs,
    encode_tensor,
)

from .changes import Change, Send
from .identities import Identities
from .shards import Deadline, Shards


class _Meter:
    """Reports the sum of the shards' progress, once the total is known and so every shard has begun."""

    def __init__(self, progress: Progress, totals: Sequence[int | None]) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self._done, self._totals, self._is_closed = [0] * len(totals), list(totals), False

    def close(self) -> None:
        """Transfers that are still under way end at their next chunk."""
        self._is_closed = True

    def hear(self, index: int, done: int, total: int) -> None:
        with self._lock:
            if self._is_closed:
                raise Cancelled("the call was given up.")
            is_news = (done, total) != (self._done[index], self._totals[index])
            self._done[index], self._totals[index] = done, total
            if is_news and None not in self._totals and (whole := sum(filter(None, self._totals))):
                self._progress(sum(self._done), whole)


class Contents:
    def __init__(self, shards: Shards, identities: Identities) -> None:
        self._shards, self._identities = shards, identities
        self._under_way: set[int] = set()  # the calls whose commits have begun

    def put(self, request: messages.PutRequest, arrays: Sequence[Array], progress: Progress, timeout: float) -> Any:
        deadline, count = Deadline(timeout), self._shards.count
        self._check_take_over(request, deadline)  # first as well, since shards may differ for as long as they hold it
        parts = [[shard.part(array) for array in arrays] for shard in self._shards.all]
        sends = self._uploads([request] * count, parts, progress)
        with uninterrupted(), Change(self._shards, "Put", request.upload, request.upload, sends, timeout) as change:
            change.prepare()
            self._check_take_over(request, deadline)
            if not change.held or all(info.lineage == request.upload for info in change.answers.values()):
                return self._joined(change.commit(self._under_way), deadline)
        # Only some shards have the name: from a put that is ahead, or from before a crash.
        return self._identities.find(request.parameter, deadline.left())

    def write(self, request: messages.WriteRequest, arrays: Sequence[Array], progress: Progress, timeout: float) -> Any:
        """Every shard gets the write, even one without a row of it, since each keeps count of the ranks' writes."""
        deadline, specs = Deadline(timeout), decode_specs(request.tensors)
        requests = self._edits(request, request.id)
        if "ids" in specs and not request.part:
            info = self._identities.find_for_edit(request.writer.parameter, request.id, timeout)
            parts = self._rows_by_shard(info, *arrays)
        else:
            parts = [[shard.part(array) for array in arrays] for shard in self._shards.all]
        for shard, each, own in zip(self._shards.all, requests, parts, strict=True):
            local = [Spec(array.shape, array.dtype) for array in own] or map(shard.spec, specs.values())
            del each.tensors[:]
            each.tensors.extend(encode_specs(dict(zip(specs, local, strict=True))))
        try:
            return self._edit("Write", requests[0].writer, self._uploads(requests, parts, progress), timeout)
        except InvalidArgument:
            if "ids" not in specs:
                _check_shapes(self._identities.find(request.writer.parameter, deadline.left()), specs)
            raise

    def resize(self, request: messages.ResizeRequest, timeout: float) -> messages.ResizeResponse:
        requests = self._edits(request, edit := resize_id(request.rows))
        self._identities.find_for_edit(request.writer.parameter, edit, timeout)

        def send(index: int, seconds: float) -> Any:
            return self._shards.transports[index].ask("Resize", requests[index], seconds).info

        sends = [functools.partial(send, index) for index in range(self._shards.count)]
        return messages.ResizeResponse(info=self._edit("Resize", requests[0].writer, sends, timeout))

    def settle(self, request: messages.SettleRequest, timeout: float) -> messages.SettleResponse:
        if request.id in self._under_way:
            return messages.SettleResponse(is_under_way=True)
        replies = self._shards.ask("Settle", request, timeout)
        if any(each.is_under_way for each in replies):
            return messages.SettleResponse(is_under_way=True)
        if not all(each.parameters for each in replies):
            return messages.SettleResponse()
        return messages.SettleResponse(parameters=self._identities.joined([r.parameters for r in replies], timeout))

    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Download:
        deadline, requests = Deadline(timeout), [copy.deepcopy(request) for _ in self._shards.all]
        ids = _ids_of(request.rows) if request.HasField("rows") else None
        for shard, each, name in zip(
            self._shards.all, requests, self._identities.names(request.parameter), strict=True
        ):
            each.parameter.CopyFrom(name)
            if ids is not None:
                each.ClearField("rows")
                encode_tensor(shard.local_ids(ids[shard.holds(ids)]), each.rows, as_values=False)
        try:
            downloads = self._downloads(requests, progress, deadline)
        except InvalidArgument:
            if ids is not None and (info := self._identities.find(request.parameter, deadline.left())).shape:
                check_rows("rows", ids, info.shape[0], _label(info))
            raise
        info = self._identities.join([each.info for each in downloads])
        positions = info.shape[:1] if ids is None else ids.shape
        return Download(info, {name: self._whole(downloads, name, positions, ids) for name in [*downloads[0].arrays]})

    def _check_take_over(self, request: messages.PutRequest, deadline: Deadline) -> None:
        """Finishes a step that only some shards have taken, which it would drop on the others."""
        if request.if_exists == messages.IF_EXISTS_TAKE_OVER:
            with contextlib.suppress(NotFound):
                self._identities.find(request.parameter, deadline.left())

    def _whole(self, downloads: Sequence[Download], name: str, positions: Sequence[int], ids: Array | None) -> Array:
        first = downloads[0].arrays[name]
        whole = allocate([*positions, *first.shape[1:]], first.dtype)
        for shard, download in zip(self._shards.all, downloads, strict=True):
            if ids is None:
                shard.part(whole)[...] = download.arrays.pop(name)
            else:
                whole[shard.holds(ids)] = download.arrays.pop(name)
        return whole

    def _downloads(self, requests: Sequence[Any], progress: Progress, deadline: Deadline) -> list[Download]:
        """Of one step. If another client's has come between them, they are made again."""

        def download(meter: _Meter, index: int) -> Download:
            hear = functools.partial(meter.hear, index)
            done = self._shards.transports[index].get(requests[index], hear, deadline.left())
            hear(done.nbytes, done.nbytes)
            return done

        while True:
            with contextlib.closing(_Meter(progress, [None] * len(requests))) as meter:
                calls = [functools.partial(download, meter, index) for index in range(len(requests))]
                downloads: list[Download] = self._shards.results([functools.partial(on_a_thread, c) for c in calls])
            if self._identities.are_of_one_step([each.info for each in downloads], deadline.left()):
                return downloads

    def _rows_by_shard(self, info: ParameterInfo, ids: Array, values: Array) -> list[list[Array]]:
        if not info.shape:
            raise InvalidArgument(f"{_label(info)} is a scalar, so it has no rows.")
        if values.shape != (needed := (*ids.shape, *info.shape[1:])):
            raise InvalidArgument(f"values has shape {values.shape}, but {_label(info)} needs {needed}.")
        check_distinct("ids", ids)
        check_rows("ids", ids, info.shape[0], _label(info))
        return [[shard.local_ids(ids[own := shard.holds(ids)]), values[own]] for shard in self._shards.all]

    def _uploads(self, requests: Sequence[Upload], parts: Sequence[Sequence[Array]], progress: Progress) -> list[Send]:
        meter = _Meter(progress, [sum(array.nbytes for array in own) for own in parts])
        return [
            functools.partial(to.put, requests[n], parts[n], functools.partial(meter.hear, n))
            for n, to in enumerate(self._shards.transports)
        ]

    def _edits(self, request: Any, content: bytes) -> list[Any]:
        """A request for each shard, with a `change` that all ranks compute alike."""
        name, requests = request.writer.parameter, [copy.deepcopy(request) for _ in self._shards.all]
        change = xxh3_64_intdigest(repr((name.run, name.name, content)).encode()) or 1
        for each, its_name in zip(requests, self._identities.names(name), strict=True):
            each.writer.parameter.CopyFrom(its_name)
            each.writer.change = change
        return requests

    def _edit(self, method: str, writer: messages.Writer, sends: Sequence[Send], timeout: float) -> ParameterInfo:
        deadline = Deadline(timeout)
        with uninterrupted(), Change(self._shards, method, writer.change, writer.call, sends, timeout) as change:
            change.prepare()
            return self._joined(change.commit(self._under_way), deadline)

    def _joined(self, parts: Sequence[ParameterInfo], deadline: Deadline) -> ParameterInfo:
        (info,) = self._identities.joined([[each] for each in parts], deadline.left())
        return info


def _label(info: ParameterInfo) -> str:
    return parameter_label(info.parameter.run, info.parameter.name)


def _ids_of(rows: pb.Tensor) -> Array:
    return decode_tensor(rows, Slot.of("rows", decode_spec(pb.TensorSpec(dtype=rows.dtype, shape=rows.shape))))


def _check_shapes(info: ParameterInfo, specs: dict[str, Spec]) -> None:
    """A shard's own message would have the shapes of its part."""
    for name, spec in specs.items():
        is_by_row = name != "value" and spec.shape == tuple(info.shape[:1])  # as some optimizers' state is
        if spec.shape != tuple(info.shape) and not is_by_row:
            raise InvalidArgument(
                f"{name} has shape {spec.shape}, but {_label(info)} needs {tuple(info.shape)}."
            ) from None
