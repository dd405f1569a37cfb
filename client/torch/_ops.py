"""Any op, by its name."""

from typing import Any

from torch import Tensor

from lossd.client._calls import Names
from lossd.client._client import Client
from lossd.client._headers import names

from ._autograd import Rule
from ._compile import eager


@eager
def call(
    op: str, /, *, client: Client | None = None, timeout: float | None = None, outputs: Names = (), **arguments: Any
) -> Any:
    """Any op's output, with autograd. `arguments` are its inputs and attributes, as for `Client.forward`.

    With `outputs` the result is a tuple: the output, and then those further outputs, which have no gradient.
    """
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    attributes = {name: value for name, value in arguments.items() if name not in inputs}
    return Rule(op, attributes, client, timeout, names(outputs)).apply(inputs)
