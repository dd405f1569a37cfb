"""The parts of an op's declaration, from which validation, InferShape, ListOps and admission derive."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from lossd.protos.tensors import FLOATS, Array, Shape, Spec
from lossd.server.kernels import Backend
from lossd.server.scheduling.task import Stages

from .attributes import Attribute, Attributes
from .saved import Saving

type Specs = Mapping[str, Spec]
type Arrays = Mapping[str, Array]

OUTPUT, GRAD_OUTPUT = "output", "grad_output"  # every op's differentiable result, and its upstream gradient


def gradient_of(name: str) -> str:
    """The name of the result that holds an input's gradient."""
    return f"grad_{name}"


def numbered(name: str, number: int) -> str:
    """The name of one of the tensors of an input that `is_numbered`."""
    return f"{name}_{number}"


class Elements(Enum):
    """The element types that an input takes."""

    FLOAT = "float"
    INTEGER = "integer"
    INTEGER_OR_FLOAT = "integer or float"
    NUMERIC = "numeric"  # bool included

    def admits(self, dtype: np.dtype[Any]) -> bool:
        floating, integer = dtype in FLOATS, dtype.kind in "iu"
        return {
            Elements.FLOAT: floating,
            Elements.INTEGER: integer,
            Elements.INTEGER_OR_FLOAT: floating or integer,
            Elements.NUMERIC: True,
        }[self]


@dataclass(frozen=True)
class Input:
    name: str
    doc: str
    elements: Elements
    optional: bool = False
    differentiable: bool = False
    gradient_on_request: bool = False  # Backward then leaves it out by default
    backward_reads: bool = True  # if not, a caller may send just its shape and type, and the op gets zeros

    held_whole: bool = False
    """Whether only kernels read it, as a `Shared` array. A resident one then comes as an array of the device,
    and the op adds its gradient to a DenseSum."""

    looked_up: bool = False  # of one that is held whole: its gradient goes to RowSums instead
    is_numbered: bool = False  # it stands for one or more tensors, NAME_0, NAME_1 and so on


@dataclass(frozen=True)
class Output:
    name: str
    doc: str
    on_request: bool = False


@dataclass(frozen=True)
class ValueAndGradient:
    """One pass gives the output and the gradient of the input `of`, which callers get as "loss" and "grad"."""

    of: str
    alias: str  # that input's field in a CrossEntropyRequest


@dataclass(frozen=True, slots=True)
class Program:
    """What an op works out once for all calls with the same shapes, types and attributes."""

    stages: Callable[[Arrays, Arrays], Stages]
    """A generator that fills the results from the inputs. What comes before its first `yield` checks values."""

    scratch_bytes: int  # a bound on what a call needs beside its inputs and results
    shared_bytes: int = 0  # that a device holds throughout, beside the inputs that are `held_whole`

    checks_quickly: bool = False  # whether all that comes before its first `yield` is one pass over its integers

    streams: str | None = None
    """A contiguous float input that may still be arriving: nothing reads it before the first `yield`, and the
    first stage has `prefix_bytes`. What follows that stage may read all of it."""

    saves: Saving | None = None


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    doc: str
    inputs: tuple[Input, ...]
    attributes: tuple[Attribute, ...]
    outputs: tuple[Output, ...]  # the first is "output", the differentiable one

    shapes: Callable[[Specs, Attributes, list[str]], Specs]
    """Adds every problem that it finds to the list, and gives the specs of the outputs that it can tell.

    So that one message has all of a request's problems, it also runs when some are already known: an input
    or attribute that is missing or wrong in itself is then absent from its mapping.

    A size that depends on values is None. A gradient that comes in parts has a spec for each, under a name
    such as "grad_weight.indices".
    """

    prepare: Callable[[Specs, Attributes, Collection[str], Backend], Program]
    """For a call without problems, given the names of the outputs and gradients that it wants as arrays."""

    value_and_gradient: ValueAndGradient | None = None

    forbidden_if_resident: Mapping[str, str] = field(default_factory=dict)
    """Attributes that in PyTorch change an input, and that input. Forward never changes a resident one."""

    in_place: Mapping[str, str] = field(default_factory=dict)
    """Results that may be written over an input of the same shape and type."""

    compact: Callable[[Specs, Attributes], Specs] = lambda inputs, attributes: {}
    """The parts of gradients that are mostly zeros, for callers that can put them together.

    Those are "NAME.values", and "NAME.indices" of the rows that they fill once the gradient has their row shape.
    """

    rows_looked_up: Callable[[Arrays], int] | None = None  # by a Forward with these checked inputs, for the metrics

    def given(self, names: Collection[str]) -> "Op":
        """The op of a call with these inputs, in which a numbered input is as many as the call has."""
        inputs = []
        for each in self.inputs:
            number = 0
            while each.is_numbered and (not number or numbered(each.name, number) in names):
                inputs.append(replace(each, name=numbered(each.name, number), is_numbered=False))
                number += 1
            inputs += [] if number else [each]
        return replace(self, inputs=tuple(inputs))


def agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be the same, once their unknown sizes are known."""
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def merged(first: Shape, second: Shape) -> Shape:
    """What two shapes that agree tell together."""
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def axis_from_front(shape: Shape, axis: int, problems: list[str]) -> int | None:
    """None if the input has no such axis."""
    rank = len(shape)
    if -rank <= axis < rank:
        return axis % rank
    needs = f"needs one from {-rank} to {rank - 1}" if rank else "has none"
    problems.append(f"axis is {axis}, but input {shape} {needs}.")
    return None
