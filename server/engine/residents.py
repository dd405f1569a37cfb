"""What a call's header says of its resident inputs, in the form that takes a call of many tables the least time."""

from typing import NamedTuple

from lossd.protos.tensors import Spec
from lossd.server.ops.core.declaration import gradient_of
from lossd.server.parameters.parameter import Name

from .signatures import Signature


class AddedGradient(NamedTuple):
    result: str
    ticket: int  # its place among the header's
    is_held_whole: bool
    is_looked_up: bool


class Residents(NamedTuple):
    """The first three have an item for each resident input, and the next three are places among those."""

    inputs: list[str]
    names: list[Name]
    specs: list[Spec]
    read_by_host: list[int]
    dense: list[int]  # whose gradients are added to, and not by rows
    ticketed: list[int]  # for each ticket
    gradients: list[AddedGradient]

    @classmethod
    def of(cls, signature: Signature, tickets: list[Name]) -> "Residents":
        inputs, names = list(signature.residents), list(map(Name.of, signature.residents.values()))
        whole = {each.name for each in signature.op.inputs if each.held_whole}
        looked_up = {each.name for each in signature.op.inputs if each.looked_up}
        places, numbers = dict(zip(inputs, range(len(inputs)), strict=True)), {n: k for k, n in enumerate(tickets)}
        first_places = {name: place for place, name in enumerate(names)}
        return cls(
            inputs,
            names,
            specs=[signature.inputs[name] for name in inputs],
            read_by_host=[places[name] for name in inputs if name not in whole],
            dense=[places[name] for name in signature.accumulated if name not in looked_up],
            ticketed=[first_places[name] for name in tickets],
            gradients=[
                AddedGradient(gradient_of(name), numbers[names[places[name]]], name in whole, name in looked_up)
                for name in signature.accumulated
            ],
        )
