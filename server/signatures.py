"""Checks a call against its op's declaration, without data, and reports all its problems at once."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..protos import lossd_pb2 as pb
from ..protos.attributes import decode_attribute
from ..protos.errors import InvalidArgument, quoted
from ..protos.framing import LARGE_BYTES
from ..protos.tensors import FLOATS, Slot, Spec, check_limits, decode_spec
from .ops import OPS
from .ops.declaration import GRAD_OUTPUT, Attribute, Attributes, Op, Specs, agree, gradient_of

_MOST_UNKNOWN_NAMES = 8  # of each kind, in a message

# The CrossEntropy RPC is one of these ops under the names that its callers expect.
_CROSS_ENTROPIES = "cross_entropy", "linear_cross_entropy"
_CROSS_ENTROPY_NAMES = {"output": "loss", "grad_input": "grad"}


@dataclass(frozen=True)
class Signature:
    """A call that its op accepts."""

    op: Op
    inputs: Specs
    attributes: Attributes  # with every default filled in
    results: Specs  # under the op's names for them
    names: Mapping[str, str]  # the caller's name for each result
    residents: Mapping[str, tuple[str, str]]  # for inputs that are parameters, the run and the name
    tickets: Mapping[str, pb.Ticket]  # for those among them whose gradients are added to, and not returned
    omitted: Collection[str]  # the inputs that come without their elements
    compact: Specs  # the results that stand as their parts, by the caller's names


def check(header: pb.CallHeader) -> Signature:
    op = OPS.get(header.op)
    if op is None:
        raise InvalidArgument(_unknown("op", [header.op], OPS)[0])
    if header.method not in (pb.METHOD_FORWARD, pb.METHOD_BACKWARD, pb.METHOD_CROSS_ENTROPY):
        raise InvalidArgument(f"{op.name}: the header names no method.")
    if header.method == pb.METHOD_CROSS_ENTROPY and op.name not in _CROSS_ENTROPIES:
        raise InvalidArgument(f"{op.name}: the method CrossEntropy serves only {' and '.join(_CROSS_ENTROPIES)}.")

    problems: list[str] = []
    inputs = _check_inputs(op, header, problems)
    attributes = check_attributes(op.attributes, header.attributes, problems)
    outputs = op.shapes(inputs, attributes, problems)
    if GRAD_OUTPUT in inputs and "output" in outputs:
        _check_grad_output(inputs[GRAD_OUTPUT], outputs["output"], problems)
    residents = {each.name: _name_of(each) for each in header.inputs if each.HasField("parameter")}
    tickets = _check_tickets(header, residents, problems)
    names = _result_names(op, header, inputs, residents, tickets.keys(), problems)
    if "weight" in residents and attributes.get("max_norm"):
        problems.append("max_norm would rescale the table, but Forward never changes a resident one.")
    omitted = _check_omitted(op, header, problems)
    if problems:
        raise InvalidArgument(f"{op.name}: " + "\n".join(problems))

    offered = op.compact(inputs, attributes) if header.takes_compact else {}
    specs, compact = {**offered, **outputs, **{gradient_of(name): spec for name, spec in inputs.items()}}, {}
    for result in [] if tickets else list(names):
        if parts := [name for name in specs if name.startswith(f"{result}.")]:
            if parts[0] not in outputs:
                if Slot.of(result, specs[result]).nbytes < LARGE_BYTES:
                    continue
                compact[names[result]] = specs[result]
            whole = names.pop(result)
            names |= {part: whole + part.removeprefix(result) for part in parts}
    for result, name in names.items():
        check_limits(f"{op.name}: the result {name}", specs[result].shape)
    results = {result: specs[result] for result in names}
    return Signature(op, inputs, attributes, results, names, residents, tickets, omitted, compact)


def _check_omitted(op: Op, header: pb.CallHeader, problems: list[str]) -> list[str]:
    omitted = [each.name for each in header.inputs if each.omitted and not each.HasField("parameter")]
    unread = [each.name for each in op.inputs if not each.backward_reads and header.method == pb.METHOD_BACKWARD]
    if needed := [name for name in omitted if name not in unread]:
        problems.append(f"{quoted(needed[0])} comes as a shape and type alone, but the call needs its elements.")
    return omitted


def _name_of(message: pb.TensorSpec | pb.Ticket) -> tuple[str, str]:
    return message.parameter.run, message.parameter.name


def _check_tickets(
    header: pb.CallHeader, residents: Mapping[str, tuple[str, str]], problems: list[str]
) -> dict[str, pb.Ticket]:
    """By input. If the call asks for gradients by name, they say which."""
    given = {_name_of(ticket): ticket for ticket in header.tickets}
    tickets = {
        name: given[each] for name, each in residents.items() if each in given and name in (header.wanted or residents)
    }
    is_matched = given.keys() == {residents[name] for name in tickets} and tickets.keys() >= set(header.wanted)
    if given and not (is_matched and header.method == pb.METHOD_BACKWARD):
        problems.append(
            "tickets are for Backward, which then needs one for each gradient that it computes, and no other."
        )
    return tickets


def _unknown(kind: str, given: Iterable[str], known: Collection[str]) -> list[str]:
    strangers = sorted({name for name in given if name not in known})
    problems = []
    for name in strangers[:_MOST_UNKNOWN_NAMES]:
        close = difflib.get_close_matches(name[:64].lower(), known, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        problems.append(f"unknown {kind} {quoted(name)}; known: {', '.join(known) or 'none'}.{hint}")
    if len(strangers) > len(problems):
        problems.append(f"{len(strangers) - len(problems)} more {kind}s are unknown.")
    return problems


def _check_inputs(op: Op, header: pb.CallHeader, problems: list[str]) -> dict[str, Spec]:
    """The inputs that are right in themselves, in the header's order."""
    declared = {each.name: each for each in op.inputs}
    known = [*declared] if header.method == pb.METHOD_FORWARD else [*declared, GRAD_OUTPUT]
    required = [each.name for each in op.inputs if not each.optional]
    if header.method == pb.METHOD_BACKWARD:
        required.append(GRAD_OUTPUT)

    given = [message.name for message in header.inputs]
    problems += _unknown("input", given, known)
    problems += [f"{name} is missing." for name in required if name not in given]
    problems += [f"{name} is given more than once." for name in known if given.count(name) > 1]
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


def check_attributes(
    declared: Sequence[Attribute], given: Mapping[str, pb.Attribute], problems: list[str]
) -> dict[str, Any]:
    problems += _unknown("attribute", given, [each.name for each in declared])
    attributes: dict[str, Any] = {}
    for each in declared:
        value = decode_attribute(given[each.name]) if each.name in given else None
        if value is None and each.required:
            problems.append(f"{each.name} is missing.")
        elif value is None:
            attributes[each.name] = each.default
        elif (clean := each.domain.clean(value)) is not None:
            attributes[each.name] = clean
        else:
            problems.append(f"{each.name} is {quoted(value)}, but must be {each.domain.words}.")
    return attributes


def _check_grad_output(given: Spec, output: Spec, problems: list[str]) -> None:
    if not agree(given.shape, output.shape) and (output.shape, given.shape) != ((), (1,)):
        problems.append(f"{GRAD_OUTPUT} has shape {given.shape}, but the output has shape {output.shape}.")


def _result_names(
    op: Op,
    header: pb.CallHeader,
    inputs: Specs,
    residents: Collection[str],
    ticketed: Collection[str],
    problems: list[str],
) -> dict[str, str]:
    """The results that the call asks for: the op's name for each, and the caller's."""
    wanted = set(header.wanted or ticketed)
    differentiable = [each.name for each in op.inputs if each.differentiable]
    if header.method == pb.METHOD_BACKWARD:
        if not differentiable:
            problems.append("it has no gradient.")
        problems += _unknown("gradient", wanted, differentiable)
        wanted = wanted or {name for name in differentiable if name in inputs and name not in ("target", *residents)}
        chosen = _check_gradients([name for name in differentiable if name in wanted], inputs, problems)
        return {gradient_of(name): name for name in chosen}

    results = [each.name for each in op.outputs if each.name in wanted or not each.on_request]
    known = [each.name for each in op.outputs]
    if header.method == pb.METHOD_FORWARD:
        problems += _unknown("output", wanted, known)
        return {name: name for name in results}

    known += map(gradient_of, differentiable)
    problems += _unknown("output", wanted, [_CROSS_ENTROPY_NAMES.get(name, name) for name in known])
    chosen = [name for name in differentiable if name == "input" or gradient_of(name) in wanted]
    results += map(gradient_of, _check_gradients(chosen, inputs, problems))
    return {name: _CROSS_ENTROPY_NAMES.get(name, name) for name in results}


def _check_gradients(names: Sequence[str], inputs: Specs, problems: list[str]) -> Sequence[str]:
    for name in names:
        if name in inputs and inputs[name].dtype not in FLOATS:
            problems.append(f"{name} is {inputs[name].dtype}, so it has no gradient.")
    return names
