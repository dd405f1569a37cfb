"""The transport interface over shards."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

import numpy as np
from google.protobuf.message import Message

from lossd.client._concurrency.future import CallFuture
from lossd.client._concurrency.signals import uninterrupted
from lossd.client._results import Results
from lossd.client._transports.base import Download, Progress, Request, Transport, Upload, on_a_thread
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, LossdError, parameter_label
from lossd.protos.tensors import Array, Spec

from . import heads, lookups, whole
from .calls import Call, Family, Header
from .checkpoints import Checkpoints
from .contents import Contents
from .identities import Identities
from .rounds import Rounds
from .shards import PREFIX, Deadline, Shards

_FAMILIES: Mapping[str, Family] = {op: family for family in (lookups, heads) for op in family.OPS}


class ShardedTransport(Transport):
    def __init__(self, transports: Sequence[Transport]) -> None:
        self.address = PREFIX + ",".join(each.address for each in transports)
        self.distance = max((each.distance for each in transports), key=lambda distance: distance.value)
        self._shards = shards = Shards(transports)
        self._identities = identities = Identities(shards)
        self._rounds, self._contents = rounds, contents = Rounds(shards, identities), Contents(shards, identities)
        checkpoints = Checkpoints(shards, identities, rounds)
        self._header = functools.lru_cache(1024)(functools.partial(Header, shards=shards, identities=identities))
        self._methods: Mapping[str, Callable[..., Any]] = {
            "Resize": contents.resize,
            "Sync": rounds.sync,
            "Scale": rounds.scale,
            "Step": rounds.step,
            "Join": rounds.join,
            "Rejoin": rounds.rejoin,
            "Save": checkpoints.save,
            "SaveOnce": checkpoints.save_once,
            "Load": checkpoints.load,
            "Restore": checkpoints.restore,
            "ListCheckpoints": checkpoints.describe,
            "DeleteCheckpoint": checkpoints.delete,
        }

    def compute(self, request: Request, timeout: float) -> Results[Array]:
        if not (header := self._header_of(request)).residents:
            results: Results[Array] = self._shards.on_any(lambda to, left: to.compute(request, left), timeout)
            return results
        with uninterrupted():
            call, family = self._take_apart(header, request, timeout)
            if not request.trains:
                return family.compute(call) if family else call.without_parameters({}, call.attributes)
            _add_gradients(call, family, call.compute)
        return Results({})

    def compute_and_ask(self, first: Request, method: str, request: Message, timeout: float) -> Any:
        with uninterrupted():
            call, family = self._take_apart(self._header_of(first), first, timeout)
            return _add_gradients(call, family, lambda last: self._methods[method](request, call.deadline.left(), last))

    def submit(self, request: Request, timeout: float) -> Future[Results[Array]]:
        if not self._header_of(request).residents:
            return self._shards.next().submit(request, timeout)
        future: CallFuture[Results[Array]] = CallFuture()
        future.on_cancel(lambda: None)
        copy = request._replace(arrays=[np.array(each) for each in request.arrays])
        with uninterrupted():
            on_a_thread(lambda: self.compute(copy, timeout), functools.partial(_settle, future))
        return future

    def ask(self, method: str, request: Any, timeout: float) -> Any:
        if answer := self._methods.get(method):
            return answer(request, timeout)
        match method:
            case "ListOps" | "InferShape":
                return self._shards.on_any(lambda to, left: to.ask(method, request, left), timeout)
            case "List":
                return messages.ListResponse(parameters=self._identities.listed(request, timeout))
            case "Settle":
                return (self._contents if request.id else self._rounds).settle(request, timeout)
            case "Check":
                return max(self._shards.ask(method, request, timeout), key=lambda each: each.status != each.SERVING)
            case "Delete":
                return max(self._shards.ask(method, request, timeout), key=lambda each: each.existed)
            case "Reserve" | "Heartbeat":
                return self._shards.ask(method, request, timeout)[0]
        raise LossdError(f"shards do not answer {method}.")

    def put(self, request: Upload, arrays: Sequence[Array], progress: Progress, timeout: float) -> Any:
        if isinstance(request, messages.PutRequest):
            return self._contents.put(request, arrays, progress, timeout)
        return self._contents.write(request, arrays, progress, timeout)

    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Download:
        return self._contents.get(request, progress, timeout)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self._shards.transports[0].empty(shape, dtype)

    def close(self) -> None:
        for transport in self._shards.transports:
            transport.close()

    def _header_of(self, request: Request) -> Header:
        return self._header(request.header.removesuffix(request.tickets))

    def _take_apart(self, header: Header, request: Request, timeout: float) -> tuple[Call, Family | None]:
        """Without a family, all of the call's resident inputs have been fetched."""
        self._rounds.finish_steps(deadline := Deadline(timeout))
        call, family = Call(header, request, self._shards, self._identities, deadline), _FAMILIES.get(header.op)
        split = set(family.split_inputs(call) if family else ()) & call.residents.keys()
        if call.trains and not split.issuperset(call.wanted):
            split = set()
        for name in call.residents.keys() - split:
            parameter = call.residents[name]
            _, arrays = self.get(messages.GetRequest(parameter=parameter), lambda *_: None, deadline.left())
            call.arrays[name] = value = arrays["value"]
            if (found := Spec(value.shape, value.dtype)) != call.specs[name]:
                label = parameter_label(parameter.run, parameter.name)
                raise Conflict(f"{name} was {call.specs[name]}, but {label} is now {found}.")
        return call, family if split else None


def _add_gradients(call: Call, family: Family | None, send_last: Callable[[Sequence[Request]], Any]) -> Any:
    *earlier, last = [family.backward(call)] if family else whole.backward(call)
    has_added = False
    try:
        for requests in earlier:
            call.compute(requests)
            has_added = True
        return send_last(last)
    except LossdError as error:
        error.is_partial |= has_added
        raise


def _settle(future: Future[Any], outcome: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
