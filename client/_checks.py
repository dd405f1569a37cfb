"""Checks of the arguments that a message could not carry to the server, which checks the rest."""

import contextlib
import numbers
import operator
from typing import Any

from lossd.protos.errors import InvalidArgument, quoted

_LONGEST_TIMEOUT = 1e8  # three years, which gRPC can still express


def checked_seconds(seconds: object, name: str = "timeout") -> float:
    if not isinstance(seconds, numbers.Real) or seconds != seconds:
        raise InvalidArgument(f"{name} must be a number of seconds; got {quoted(seconds)}.")
    return min(max(float(seconds), 0.0), _LONGEST_TIMEOUT)


def checked_number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise InvalidArgument(f"{name} must be a number; got {quoted(value)}.")
    return float(value)


def checked_flag(name: str, value: Any) -> bool:
    """Unlike `bool`, it does not take the text "false" for True. None is False."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if plain is not None and not (isinstance(plain, int) and plain in (0, 1)):
        raise InvalidArgument(f"{name} must be True or False; got {quoted(value)}.")
    return bool(plain)


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
        raise InvalidArgument(f"a {what}'s name must be a string of valid Unicode; got {quoted(name)}.")
    return name


def checked_place(rank: int, world_size: int) -> tuple[int, int]:
    with contextlib.suppress(TypeError):
        if 0 <= operator.index(rank) < operator.index(world_size) < 2**32:
            return int(rank), int(world_size)
    raise InvalidArgument(
        f"rank is {quoted(rank)} and world_size {quoted(world_size)}, but must be integers with 0 <= rank < world_size."
    )
