"""Headers of calls and replies. A training loop repeats them, so their encodings are remembered."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import encode_attributes
from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import Array, Slot, Spec, decode_specs, encode_specs

from ._handles import Handle
from ._transports.base import Request

_PLAIN = frozenset([bool, int, float, str])


class Resident(NamedTuple):
    """What a header says of a parameter."""

    run: str
    name: str
    epoch: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """NumPy and PyTorch scalars as Python's, and lists as tuples. None stands for the default."""
    return {
        name: value if type(value) in _PLAIN else _plain(value)
        for name, value in attributes.items()
        if value is not None
    }


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def could_be_attribute(value: Any) -> bool:
    """A single number or string, or a flat list of integers."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int) for item in value)
    return isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0


def names(wanted: str | Iterable[str]) -> tuple[str, ...]:
    try:
        return (wanted,) if isinstance(wanted, str) else tuple(wanted)
    except TypeError:
        raise InvalidArgument(f"names must be strings; got {quoted(wanted)}") from None


def infer_shape_request(
    op: str, specs: Mapping[str, Spec], attributes: Mapping[str, Any], wanted: tuple[str, ...]
) -> pb.InferShapeRequest:
    options = encode_attributes(plain_attributes(attributes))
    try:
        return pb.InferShapeRequest(op=op, inputs=encode_specs(specs), attributes=options, outputs=wanted)
    except (TypeError, UnicodeError):
        raise _bad_names(op, *specs, *attributes, *wanted) from None


def _bad_names(*given: object) -> InvalidArgument:
    return InvalidArgument(f"names must be strings of valid Unicode; got {', '.join(map(quoted, given))}")


def call_request(
    method: pb.Method,
    op: str,
    inputs: Mapping[str, Array | Handle | Resident | Spec],
    attributes: Mapping[str, Any],
    wanted: tuple[str, ...],
) -> Request:
    specs: list[tuple[Any, ...]] = []
    arrays = []
    for name, each in inputs.items():
        if isinstance(each, np.ndarray):
            specs.append((name, each.shape, each.dtype, None))
            arrays.append(each)
        else:
            place = () if isinstance(each, Spec) else (each.run, each.name, each.epoch)
            specs.append((name, each.shape, each.dtype, place))
    try:
        return Request(_encode(method, op, tuple(specs), wanted, **plain_attributes(attributes)), arrays)
    except (TypeError, UnicodeError):
        encode_attributes(plain_attributes(attributes))  # names the attribute, if one is the cause
        raise _bad_names(op, *inputs, *attributes, *wanted) from None


def with_tickets(request: Request, tickets: Iterable[pb.Ticket]) -> Request:
    """Protobuf merges messages that are concatenated."""
    encoded = pb.CallHeader(tickets=tickets).SerializeToString()
    return Request(request.header + encoded, request.arrays, encoded)


@functools.lru_cache(maxsize=1024, typed=True)
def _encode(method: pb.Method, op: str, specs: tuple[Any, ...], wanted: tuple[str, ...], /, **attributes: Any) -> bytes:
    """Each of `specs` ends with None if the tensor is sent, with () if it is omitted, or with a ParameterName."""
    inputs = encode_specs({name: Spec(shape, dtype) for name, shape, dtype, _ in specs})
    for message, (*_, place) in zip(inputs, specs, strict=True):
        message.omitted = place == ()
        if place:
            message.parameter.run, message.parameter.name, message.parameter.epoch = place
    header = pb.CallHeader(
        method=method, op=op, inputs=inputs, attributes=encode_attributes(attributes), wanted=wanted, takes_compact=True
    )
    return header.SerializeToString(deterministic=True)


@functools.lru_cache(maxsize=1024)
def result_slots(reply_header: bytes) -> tuple[tuple[Slot, ...], ...]:
    """The results that are sent, and the compact ones that are made of those."""
    header = pb.ReplyHeader.FromString(reply_header)
    return tuple(
        tuple(itertools.starmap(Slot.of, decode_specs(each).items())) for each in (header.results, header.compact)
    )
