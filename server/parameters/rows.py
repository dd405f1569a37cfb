"""Checks of the ids by which a caller reads or writes a parameter's rows."""

from lossd.protos.errors import InvalidArgument
from lossd.protos.indices import check_rows
from lossd.protos.tensors import Array
from lossd.server.ops.core.stages import sizes

from .parameter import Parameter


def row_shape(parameter: Parameter) -> tuple[int, ...]:
    if not parameter.whole_shape:
        raise InvalidArgument(f"{parameter.name} is a scalar, so it has no rows.")
    return sizes(parameter.spec)[1:]


def check_ids(name: str, ids: Array, parameter: Parameter) -> None:
    check_rows(name, ids, sizes(parameter.spec)[0], str(parameter.name))
