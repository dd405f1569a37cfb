"""A call of an op on parameters, taken apart, and the calls that are made of it for the shards."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from lossd.client._headers import Resident, call_request
from lossd.client._results import Results
from lossd.client._transports.base import Request
from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import decode_attributes
from lossd.protos.tensors import Array, Slot, Spec, decode_specs

from .identities import Identities
from .shards import Deadline, Shards

type Inputs = Mapping[str, Array | Resident | Spec]  # a Spec is an input whose elements are left out


class Header:
    """What calls with one CallHeader share. Tickets are no part of it."""

    def __init__(self, encoded: bytes, shards: Shards, identities: Identities) -> None:
        header = pb.CallHeader.FromString(encoded)
        self.method, self.op, self.wanted = header.method, header.op, tuple(header.wanted)
        self.attributes: Mapping[str, Any] = decode_attributes(header.attributes)
        self.residents = {each.name: each.parameter for each in header.inputs if each.HasField("parameter")}
        self.sent = [each.name for each in header.inputs if not each.omitted and each.name not in self.residents]
        self.results: dict[bool, Mapping[str, Spec]] = {}  # with and without tickets, once a shard has checked it
        self._inputs, self._shards, self._identities = header.inputs, shards, identities

    @functools.cached_property
    def specs(self) -> Mapping[str, Spec]:
        return decode_specs(self._inputs)

    @functools.cached_property
    def parts(self) -> list[dict[str, Resident]]:
        """What each shard holds of the resident inputs."""
        parts: list[dict[str, Resident]] = [{} for _ in self._shards.all]
        for name, parameter in self.residents.items():
            whole, epochs = Slot.of(name, self.specs[name]), self._identities.epochs(parameter.epoch)
            for shard, own, epoch in zip(self._shards.all, parts, epochs, strict=True):
                own[name] = Resident(parameter.run, parameter.name, epoch, shard.shape(whole.shape), whole.dtype)
        return parts


class Call:
    """One whose header a single server would accept. Its values are yet to be checked.

    `specs` has all inputs, with whole shapes, and `arrays` those that were sent. `results` are a single server's.
    `attributes` lacks those that were left at their defaults.
    """

    def __init__(
        self, header: Header, request: Request, shards: Shards, identities: Identities, deadline: Deadline
    ) -> None:
        self.shards, self.deadline, self.trains = shards, deadline, request.trains
        self.method, self.op, self.wanted, self.attributes = header.method, header.op, header.wanted, header.attributes
        if request.trains not in header.results:
            check = pb.InferShapeRequest(call=pb.CallHeader.FromString(request.header))
            reply = shards.on_any(lambda to, timeout: to.ask("InferShape", check, timeout), deadline.left())
            header.results[request.trains] = decode_specs(reply.outputs)
        self.specs, self.results, self.residents = header.specs, header.results[request.trains], header.residents
        self.parts, self.arrays = header.parts, dict(zip(header.sent, request.arrays, strict=True))
        self.tickets = identities.encoded_tickets(request.tickets)

    def for_shard(
        self,
        index: int,
        method: pb.Method,
        op: str,
        inputs: Inputs,
        attributes: Mapping[str, Any],
        wanted: Sequence[str] = (),
        *,
        trains: bool = False,
    ) -> Request:
        """`inputs` may have the shard's `parts`. If it `trains`, it gets all of the call's tickets."""
        header, arrays, _ = call_request(method, op, inputs, attributes, tuple(wanted))
        return Request(header + self.tickets[index], arrays, self.tickets[index]) if trains else Request(header, arrays)

    def compute(self, requests: Sequence[Request | None]) -> list[Results[Array]]:
        """One for each shard, side by side."""
        return self.shards.compute(requests, self.deadline.left())

    def without_parameters(self, replaced: Mapping[str, Array], attributes: Mapping[str, Any]) -> Results[Array]:
        """This call on any shard, with arrays in the place of every resident input. It returns its gradients."""
        wanted = self.wanted
        if self.method == pb.METHOD_BACKWARD:  # whose default leaves the resident inputs out
            wanted = tuple(dict.fromkeys(name.partition(".")[0] for name in self.results))
        if not self.results:
            return Results({})
        request = call_request(self.method, self.op, {**self.specs, **self.arrays, **replaced}, attributes, wanted)
        results: Results[Array] = self.shards.on_any(lambda to, left: to.compute(request, left), self.deadline.left())
        return results


class Family(Protocol):
    """A module that splits the calls of some ops."""

    def split_inputs(self, call: Call) -> Sequence[str]:
        """The resident inputs that stay on the shards. The others are fetched into the call's `arrays`."""

    def compute(self, call: Call) -> Results[Array]:
        """For a call without tickets."""

    def backward(self, call: Call) -> Sequence[Request]:
        """For a call with tickets: a Backward for every shard, or one without a gradient would not count the step."""
