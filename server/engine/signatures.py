"""Checks a call against its op's declaration, without data, and reports all its problems at once."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import decode_attributes
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import Spec, decode_spec
from lossd.server.ops import OPS
from lossd.server.ops.core.attributes import Attributes, check_attributes
from lossd.server.ops.core.declaration import GRAD_OUTPUT, OUTPUT, Op, Specs, agree
from lossd.server.ops.core.names import unknown_names

from .results import Results, lay_out, wanted_results


@dataclass(frozen=True)
class Signature:
    """A call that its op accepts."""

    op: Op
    inputs: Specs
    attributes: Attributes  # with every default filled in
    results: Results
    residents: Mapping[str, pb.ParameterName]  # for the inputs that are parameters
    accumulated: Collection[str]  # those among them whose gradients are added to, and not returned
    omitted: Collection[str]  # the inputs that come without their elements


def check(header: pb.CallHeader) -> Signature:
    op = _op_of(header).given({each.name for each in header.inputs})
    problems: list[str] = []
    inputs = _check_inputs(op, header, problems)
    attributes = check_attributes(op.attributes, decode_attributes(header.attributes), problems)
    outputs = op.shapes(inputs, attributes, problems)
    if GRAD_OUTPUT in inputs and OUTPUT in outputs:
        _check_grad_output(inputs[GRAD_OUTPUT], outputs[OUTPUT], problems)
    residents = {each.name: each.parameter for each in header.inputs if each.HasField("parameter")}
    accumulated = _check_tickets(header, residents, problems)
    names = wanted_results(op, header.method, set(header.wanted or accumulated), inputs, residents, problems)
    for attribute, name in op.forbidden_if_resident.items():
        if name in residents and attributes.get(attribute):
            problems.append(f"{attribute} would change {name}, but Forward never changes a resident one.")
    omitted = _check_omitted(op, header, problems)
    if problems:
        raise InvalidArgument(f"{op.name}: " + "\n".join(problems))

    offered = op.compact(inputs, attributes) if header.takes_compact else {}
    results = lay_out(op, names, inputs, outputs, offered, may_split=not accumulated)
    return Signature(op, inputs, attributes, results, residents, accumulated, omitted)


def _op_of(header: pb.CallHeader) -> Op:
    op = OPS.get(header.op)
    if op is None:
        raise InvalidArgument(unknown_names("op", [header.op], OPS)[0])
    if header.method not in (pb.METHOD_FORWARD, pb.METHOD_BACKWARD, pb.METHOD_CROSS_ENTROPY):
        raise InvalidArgument(f"{op.name}: the header names no method.")
    if header.method == pb.METHOD_CROSS_ENTROPY and not op.value_and_gradient:
        served = " and ".join(each.name for each in OPS.values() if each.value_and_gradient)
        raise InvalidArgument(f"{op.name}: the method CrossEntropy serves only {served}.")
    return op


def _check_inputs(op: Op, header: pb.CallHeader, problems: list[str]) -> dict[str, Spec]:
    """The inputs that are right in themselves, in the header's order."""
    declared = {each.name: each for each in op.inputs}
    known = [*declared] if header.method == pb.METHOD_FORWARD else [*declared, GRAD_OUTPUT]
    counts = Counter(message.name for message in header.inputs)
    required = [each.name for each in op.inputs if not each.optional]
    if header.method == pb.METHOD_BACKWARD:
        required.append(GRAD_OUTPUT)

    problems += unknown_names("input", counts, known)
    problems += [f"{name} is missing." for name in required if name not in counts]
    problems += [f"{name} is given more than once." for name in known if counts[name] > 1]
    inputs = {}
    for name, message in {each.name: each for each in header.inputs if each.name in known}.items():
        try:
            spec = decode_spec(message)
        except InvalidArgument as error:
            problems.append(f"{error}.")
            continue
        if name in declared and not declared[name].elements.admits(spec.dtype):
            problems.append(f"{name} is {spec.dtype}, but must be {declared[name].elements.value}.")
            # Its shape still tells, so the shape rule gets it in a type that would have been right.
            spec = Spec(spec.shape, "int64" if "integer" in declared[name].elements.value else "float32")
        inputs[name] = spec
    return inputs


def _check_grad_output(given: Spec, output: Spec, problems: list[str]) -> None:
    if not agree(given.shape, output.shape) and (output.shape, given.shape) != ((), (1,)):
        problems.append(f"{GRAD_OUTPUT} has shape {given.shape}, but the output has shape {output.shape}.")


def _check_omitted(op: Op, header: pb.CallHeader, problems: list[str]) -> list[str]:
    omitted = [each.name for each in header.inputs if each.omitted and not each.HasField("parameter")]
    unread = [each.name for each in op.inputs if not each.backward_reads and header.method == pb.METHOD_BACKWARD]
    if needed := [name for name in omitted if name not in unread]:
        problems.append(f"{quoted(needed[0])} comes as a shape and type alone, but the call needs its elements.")
    return omitted


def _check_tickets(header: pb.CallHeader, residents: Mapping[str, pb.ParameterName], problems: list[str]) -> list[str]:
    """The inputs that have one. If the call asks for gradients by name, they say which."""
    given = {(ticket.parameter.run, ticket.parameter.name) for ticket in header.tickets}
    names = {name: (each.run, each.name) for name, each in residents.items()}
    ticketed = [name for name in names if names[name] in given and name in (header.wanted or names)]
    is_matched = given == {names[name] for name in ticketed} and set(ticketed) >= set(header.wanted)
    if given and not (is_matched and len(given) == len(header.tickets) and header.method == pb.METHOD_BACKWARD):
        problems.append(
            "tickets are for Backward, which then needs one for each gradient that it computes, and no other."
        )
    return ticketed
