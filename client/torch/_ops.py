"""Any op, by a Forward and a Backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lossd.client._calls import Names
from lossd.client._client import Client
from lossd.client._headers import names

from ._autograd import Rule, Tensors, eager
from ._parameters import Parameter
from ._tensors import to_gradient, to_tensors


class Plain(Rule):
    """Saves the inputs, and sends them again with the upstream gradient."""

    def forward(self, inputs: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        self.note_places(inputs)
        results = self.client.forward(self.op, outputs=self.outputs, timeout=self.timeout, **inputs, **self.options)
        return to_tensors(results, _home(inputs)), inputs

    def backward(self, upstream: Tensor, saved: Tensors, wanted: Sequence[str]) -> Tensors:
        results = self.client.backward(
            self.op, upstream, gradients=wanted, timeout=self.timeout, **saved, **self.options
        )
        return {name: to_gradient(results[name], self.shapes[name], self.devices[name]) for name in wanted}

    def note_places(self, inputs: Tensors) -> None:
        self.shapes = {name: tensor.shape for name, tensor in inputs.items()}
        self.devices = {name: tensor.device for name, tensor in inputs.items()}


def _home(inputs: Tensors) -> torch.device:
    """The device of `input`, or of the table if `input` holds indices into one."""
    ranked = sorted(inputs.items(), key=lambda item: (not item[1].is_floating_point(), item[0] != "input"))
    return ranked[0][1].device if ranked else torch.device("cpu")


@eager
def call(
    op: str, /, *, client: Client | None = None, timeout: float | None = None, outputs: Names = (), **arguments: Any
) -> Any:
    """Any op's output, with autograd. `arguments` are its inputs and attributes, as for `Client.forward`.

    With `outputs` the result is a tuple: the output, and then those further outputs, which have no gradient.
    """
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor | Parameter)}
    options = {name: value for name, value in arguments.items() if name not in inputs}
    return Plain(op, options, client, timeout, names(outputs)).apply(inputs)
