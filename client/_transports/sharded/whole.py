"""Ops that are not split: the client fetches their resident inputs, and deals the gradients out to the shards."""

import numpy as np

from lossd.client._headers import with_tickets
from lossd.client._transports.base import Request
from lossd.protos import lossd_pb2 as pb
from lossd.protos.tensors import Array

from .calls import Call

_IDENTITY = "leaky_relu", {"alpha": 1.0}  # whose gradient is the upstream gradient


def backward(call: Call) -> list[list[Request]]:
    """For each parameter with a ticket, a Backward for every shard."""
    gradients, totals = call.without_parameters({}, call.attributes), dict[tuple[str, str], tuple[str, Array]]()
    for name, gradient in gradients.items():
        parameter = call.residents[name].run, call.residents[name].name
        totals[parameter] = name, np.asarray(gradient + totals[parameter][1]) if parameter in totals else gradient
    return [[_adding(call, index, *total) for index in range(call.shards.count)] for total in totals.values()]


def _adding(call: Call, index: int, name: str, gradient: Array) -> Request:
    part, (op, attributes) = call.parts[index][name], _IDENTITY
    inputs = {"input": part, "grad_output": call.shards.all[index].part(gradient)}
    request = call.for_shard(index, pb.METHOD_BACKWARD, op, inputs, attributes, ["input"])  # type: ignore[arg-type]
    tickets = pb.CallHeader.FromString(call.tickets[index]).tickets
    return with_tickets(request, [each for each in tickets if (each.parameter.run, each.parameter.name) == part[:2]])
