"""An op's options as protobuf messages."""

from collections.abc import Mapping

from . import lossd_pb2 as pb
from .errors import InvalidArgument, quoted

type Value = bool | int | float | str | tuple[int, ...]


def encode_attribute(name: str, value: object) -> pb.Attribute:
    try:
        match value:
            case bool():
                return pb.Attribute(flag=value)
            case int():
                return pb.Attribute(integer=value)
            case float():
                return pb.Attribute(number=value)
            case str():
                return pb.Attribute(text=value)
            case tuple():
                return pb.Attribute(integers=pb.Attribute.Integers(values=value))
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(
        f"{quoted(name)} must be a number, a string, a bool or a list of integers, "
        f"with integers of at most 64 bits; got {quoted(value)}"
    )


def encode_attributes(values: Mapping[str, object]) -> dict[str, pb.Attribute]:
    return {name: encode_attribute(name, value) for name, value in values.items()}


def decode_attribute(message: pb.Attribute) -> Value | None:
    field = message.WhichOneof("value")
    if field == "integers":
        return tuple(message.integers.values)
    return getattr(message, field) if field else None


def decode_attributes(messages: Mapping[str, pb.Attribute]) -> dict[str, Value | None]:
    return {name: decode_attribute(message) for name, message in messages.items()}
