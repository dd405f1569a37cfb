"""All that follows from a call's header, worked out once for the many calls that repeat it."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from google.protobuf.message import DecodeError

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array, Slot, Spec, encode_specs
from lossd.server.kernels import Backend
from lossd.server.ops import OPS
from lossd.server.ops.core.declaration import Program, gradient_of
from lossd.server.parameters.parameter import Name

from .residents import Residents
from .results import Results
from .signatures import Signature, check

_LONGEST_HEADER = 256 * 1024
_MOST_BYTES_REMEMBERED = 4 * 1024**2  # of headers, each of which counts as at least the following
_LEAST_HEADER_BYTES = 2048
_QUICK_CHECK_SPEED = 8  # beside other checks, which may sort
_CALL_BYTES = 4096  # the objects that any call has, so that calls without data cannot pile up for free

RPCS = {
    pb.METHOD_FORWARD: "Forward",
    pb.METHOD_BACKWARD: "Backward",
    pb.METHOD_CROSS_ENTROPY: "CrossEntropy",
}


@dataclass(frozen=True, slots=True)
class Plan:
    signature: Signature
    program: Program
    inputs: tuple[Slot, ...]  # those that are sent
    input_names: tuple[str, ...]
    integer_inputs: tuple[int, ...]  # their places among those
    streamed_input: int | None  # the place of one on which work can begin before all of it has arrived
    omitted: Mapping[str, Array]  # zeros that take no memory
    results: tuple[Slot, ...]  # but for those whose size depends on values
    result_names: tuple[str, ...]
    overwrites: tuple[int | None, ...]  # for each result, the input that it may be written over
    inline_sizes: list[int] | None  # of the inputs, if the results are small enough to go in a frame
    input_bytes: int
    checked_bytes: int  # that an op may go through before its first launch
    result_bytes: int
    scratch_bytes: int
    device_bytes: int  # tensors pass through a device a slice at a time, but for those that are held whole
    residents: Residents
    reply_header: bytes

    def extended(self, late_results: Sequence[Slot]) -> "Plan":
        """The plan of one call, once its values have told the size of every result."""
        results = (*self.results, *late_results)
        return replace(self, results=results, reply_header=_reply_header(self.signature.results, results))


@dataclass(frozen=True, slots=True)
class CheckedHeader:
    """A header's plan or what is wrong with it, and the labels under which its calls are counted."""

    rpc: str
    op: str
    plan: Plan | str


def op_label(name: str) -> str:
    return name if name in OPS else "unknown"


class PlanCache:
    """For one thread at a time."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._checked: OrderedDict[Hashable, tuple[CheckedHeader, int]] = (
            OrderedDict()
        )  # the one used longest ago first
        self._bytes = 0

    def check(self, encoded: bytes) -> tuple[CheckedHeader, Sequence[pb.Ticket]]:
        """And the header's tickets, which differ from call to call and so are no part of its plan."""
        if checked := self._recall(encoded):
            return checked, ()
        if len(encoded) > _LONGEST_HEADER:
            problem = f"the call's names and options take {len(encoded)} bytes, but the limit is {_LONGEST_HEADER}."
            return CheckedHeader("Stream", "unknown", problem), ()
        try:
            header = pb.CallHeader.FromString(encoded)
        except DecodeError:
            return CheckedHeader("Stream", "unknown", "the call's header is not a valid CallHeader."), ()
        key: Hashable = encoded
        if tickets := header.tickets[:]:
            del header.tickets[:]
            names = [((name := each.parameter).run, name.name) for each in tickets]
            if checked := self._recall(key := (header.SerializeToString(deterministic=True), *names)):
                return checked, tickets
            header.tickets.extend(pb.Ticket(parameter=each.parameter) for each in tickets)
        checked, nbytes = _check(header, self._backend), max(len(encoded), _LEAST_HEADER_BYTES)
        self._checked[key] = checked, nbytes
        self._bytes += nbytes
        while self._bytes > _MOST_BYTES_REMEMBERED:
            self._bytes -= self._checked.popitem(last=False)[1][1]
        return checked, tickets

    def _recall(self, key: Hashable) -> CheckedHeader | None:
        if known := self._checked.get(key):
            self._checked.move_to_end(key)
        return known and known[0]


def _check(header: pb.CallHeader, backend: Backend) -> CheckedHeader:
    rpc, op = RPCS.get(header.method, "Stream"), op_label(header.op)
    try:
        return CheckedHeader(
            rpc, op, _plan(check(header), [Name.of(each.parameter) for each in header.tickets], backend)
        )
    except InvalidArgument as error:
        return CheckedHeader(rpc, op, str(error))


def _plan(signature: Signature, tickets: list[Name], backend: Backend) -> Plan:
    op, residents, accumulated = signature.op, signature.residents, signature.accumulated
    slots = {name: Slot.of(name, spec) for name, spec in signature.inputs.items()}
    sent = {name: slot for name, slot in slots.items() if name not in (*residents, *signature.omitted)}
    returned = {} if accumulated else signature.results.specs
    results = tuple(Slot.of(name, spec) for name, spec in returned.items() if None not in spec.shape)
    fits_a_frame = len(results) == len(returned) and all(slot.nbytes < LARGE_BYTES for slot in results)
    places = {name: place for place, name in enumerate(sent)}

    held_whole = frozenset(each.name for each in op.inputs if each.held_whole)
    added_in_place = map(gradient_of, held_whole.intersection(accumulated))
    program = op.prepare(
        signature.inputs, signature.attributes, signature.results.specs.keys() - added_in_place, backend
    )
    # Other resident inputs may be copied to the host, and their gradients are computed before they are added.
    copied = [slots[name] for name in (*residents, *accumulated) if name not in held_whole]
    uploaded = [slot for name, slot in sent.items() if name in held_whole]
    integers = [slot for slot in slots.values() if slot.dtype.kind in "iu"]
    return Plan(
        signature=signature,
        program=program,
        inputs=tuple(sent.values()),
        input_names=tuple(sent),
        streamed_input=None if accumulated else places.get(program.streams or ""),
        integer_inputs=tuple(places[name] for name, slot in sent.items() if slot.dtype.kind in "iu"),
        omitted={name: _zeros(slots[name]) for name in signature.omitted},
        results=results,
        result_names=tuple(slot.name for slot in results),
        overwrites=tuple(places.get(op.in_place.get(slot.name, "")) for slot in results),
        inline_sizes=[slot.nbytes for slot in sent.values()] if fits_a_frame else None,
        input_bytes=_total_bytes(sent.values()),
        checked_bytes=program.shared_bytes
        + _total_bytes(integers) // (_QUICK_CHECK_SPEED if program.checks_quickly else 1),
        result_bytes=_total_bytes(results),
        scratch_bytes=_CALL_BYTES + program.scratch_bytes + _total_bytes(copied),
        device_bytes=program.scratch_bytes + program.shared_bytes + _total_bytes(uploaded),
        residents=Residents.of(signature, tickets),
        reply_header=_reply_header(signature.results, results),
    )


def _total_bytes(slots: Iterable[Slot]) -> int:
    return sum(slot.nbytes for slot in slots)


def _zeros(slot: Slot) -> Array:
    return np.broadcast_to(np.zeros((), slot.dtype), slot.shape)


def _reply_header(results: Results, slots: Iterable[Slot]) -> bytes:
    named = {results.names[slot.name]: Spec(slot.shape, slot.dtype) for slot in slots}
    return pb.ReplyHeader(results=encode_specs(named), compact=encode_specs(results.compact)).SerializeToString()
