"""The options of an op or an optimizer: the values that each takes, and the check of those that come."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lossd.protos.attributes import Value
from lossd.protos.errors import quoted

from .names import unknown_names

type Attributes = Mapping[str, Any]


class Domain(NamedTuple):
    """The values of an attribute: in words, and as a function that gives the clean value or None."""

    words: str
    clean: Callable[[Value], Any]


def one_of(*choices: str) -> Domain:
    def clean(value: Value) -> str | None:
        return value.lower() if isinstance(value, str) and value.lower() in choices else None

    return Domain(f"one of {', '.join(map(repr, choices))}", clean)


def number(words: str, allows: Callable[[float], bool]) -> Domain:
    def clean(value: Value) -> float | None:
        return float(value) if isinstance(value, int | float) and type(value) is not bool and allows(value) else None

    return Domain(words, clean)


def integer(least: int) -> Domain:
    return Domain(
        f"an integer, {least} or more", lambda value: value if type(value) is int and value >= least else None
    )


def integers(least: int) -> Domain:
    def clean(value: Value) -> tuple[int, ...] | None:
        return value if isinstance(value, tuple) and all(each >= least for each in value) else None

    return Domain(f"a list of integers, each {least} or more", clean)


def pair(least: int) -> Domain:
    def clean(value: Value) -> tuple[int, ...] | None:
        both = integers(least).clean((value, value) if type(value) is int else value)
        return both if both and len(both) == 2 and max(both) < 2**31 else None

    return Domain(f"an integer or a (height, width) pair, from {least} to 2^31 - 1", clean)


FLAG = Domain("true or false", lambda value: bool(value) if value in (0, 1) else None)
INTEGER = Domain("an integer", lambda value: value if type(value) is int else None)
ANY_NUMBER = number("a number", lambda value: True)
FINITE = number("a finite number", math.isfinite)
POSITIVE = number("a finite number above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = number("a finite number, 0 or more", lambda value: 0 <= value < math.inf)


@dataclass(frozen=True)
class Attribute:
    name: str
    doc: str
    domain: Domain
    default: Value | None = None
    required: bool = False


def check_attributes(
    declared: Sequence[Attribute], given: Mapping[str, Value | None], problems: list[str]
) -> dict[str, Any]:
    """Those that are right or left out, with their defaults."""
    problems += unknown_names("attribute", given, [each.name for each in declared])
    attributes: dict[str, Any] = {}
    for each in declared:
        value = given.get(each.name)
        if value is None and each.required:
            problems.append(f"{each.name} is missing.")
        elif value is None:
            attributes[each.name] = each.default
        elif (clean := each.domain.clean(value)) is not None:
            attributes[each.name] = clean
        else:
            problems.append(f"{each.name} is {quoted(value)}, but must be {each.domain.words}.")
    return attributes
