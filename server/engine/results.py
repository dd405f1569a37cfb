"""Which results a call asks for, under which names, and which of them come in parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lossd.protos import lossd_pb2 as pb
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import FLOATS, Slot, check_limits
from lossd.server.ops.core.declaration import OUTPUT, Op, Specs, gradient_of
from lossd.server.ops.core.names import unknown_names


class Results(NamedTuple):
    specs: Specs  # under the op's names for them
    names: Mapping[str, str]  # the caller's name for each
    compact: Specs  # by the caller's names, the wholes that it is to put together from their parts


def wanted_results(
    op: Op, method: int, wanted: Collection[str], inputs: Specs, residents: Collection[str], problems: list[str]
) -> dict[str, str]:
    """The op's name for each, and the caller's."""
    if method == pb.METHOD_FORWARD:
        return _of_forward(op, wanted, problems)
    if method == pb.METHOD_BACKWARD:
        return _of_backward(op, wanted, inputs, residents, problems)
    return _of_value_and_gradient(op, wanted, inputs, problems)


def _of_forward(op: Op, wanted: Collection[str], problems: list[str]) -> dict[str, str]:
    problems += unknown_names("output", wanted, [each.name for each in op.outputs])
    return {name: name for name in _outputs(op, wanted)}


def _of_backward(
    op: Op, wanted: Collection[str], inputs: Specs, residents: Collection[str], problems: list[str]
) -> dict[str, str]:
    differentiable = _differentiable(op)
    if not differentiable:
        problems.append("it has no gradient.")
    problems += unknown_names("gradient", wanted, differentiable)
    by_default = {each.name for each in op.inputs if each.name in inputs and not each.gradient_on_request}
    chosen = [name for name in differentiable if name in (wanted or by_default.difference(residents))]
    _check_floats(chosen, inputs, problems)
    return {gradient_of(name): name for name in chosen}


def _of_value_and_gradient(op: Op, wanted: Collection[str], inputs: Specs, problems: list[str]) -> dict[str, str]:
    assert op.value_and_gradient
    differentiable, main = _differentiable(op), op.value_and_gradient.of
    names = {name: name for name in (*[each.name for each in op.outputs], *map(gradient_of, differentiable))}
    names |= {OUTPUT: "loss", gradient_of(main): "grad"}
    problems += unknown_names("output", wanted, list(names.values()))
    chosen = [name for name in differentiable if name == main or gradient_of(name) in wanted]
    _check_floats(chosen, inputs, problems)
    return {name: names[name] for name in (*_outputs(op, wanted), *map(gradient_of, chosen))}


def _outputs(op: Op, wanted: Collection[str]) -> list[str]:
    return [each.name for each in op.outputs if each.name in wanted or not each.on_request]


def _differentiable(op: Op) -> list[str]:
    return [each.name for each in op.inputs if each.differentiable]


def _check_floats(names: Sequence[str], inputs: Specs, problems: list[str]) -> None:
    for name in names:
        if name in inputs and inputs[name].dtype not in FLOATS:
            problems.append(f"{name} is {inputs[name].dtype}, so it has no gradient.")


def lay_out(
    op: Op, wanted: Mapping[str, str], inputs: Specs, outputs: Specs, offered: Specs, *, may_split: bool
) -> Results:
    """A result comes as the parts that `outputs` has for it, or else, if it is large, as those that are `offered`."""
    specs = {**offered, **outputs, **{gradient_of(name): spec for name, spec in inputs.items()}}
    names, compact = dict(wanted), {}
    for result, name in wanted.items() if may_split else ():
        parts = _parts(result, outputs)
        if not parts and _parts(result, offered) and Slot.of(result, specs[result]).nbytes >= LARGE_BYTES:
            parts, compact[name] = _parts(result, offered), specs[result]
        if parts:
            del names[result]
            names |= {part: name + part.removeprefix(result) for part in parts}
    for result, name in names.items():
        check_limits(f"{op.name}: the result {name}", specs[result].shape)
    return Results({result: specs[result] for result in names}, names, compact)


def _parts(result: str, specs: Specs) -> list[str]:
    return [name for name in specs if name.startswith(f"{result}.")]
