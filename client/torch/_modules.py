"""The losses as modules."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lossd.client._client import Client

from ._losses import chosen_reduction, cross_entropy, nll_loss


@dataclass(frozen=True)
class _Connection:
    """Copies of a module share its client. A pickled one leaves it behind, and will use the default client."""

    client: Client | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


class _WithClient:
    @property
    def client(self) -> Client | None:
        return self._connection.client

    @client.setter
    def client(self, client: Client | None) -> None:
        self._connection = _Connection(client)


class CrossEntropyLoss(_WithClient, torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on the service.

    `options` are the further keywords of `cross_entropy`. A call takes them too, for those that change with
    the batch, such as `sample_weight` and `denominator`.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        reduction = chosen_reduction(size_average, reduce, reduction)
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
        self.client, self.options = client, options

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Any:
        own = {"ignore_index": self.ignore_index, "reduction": self.reduction, "label_smoothing": self.label_smoothing}
        options = {"client": self.client, **own, **self.options, **options}
        return cross_entropy(input, target, self.weight, **options)


class NLLLoss(_WithClient, torch.nn.NLLLoss):
    """`torch.nn.NLLLoss` on the service. It takes the further keywords of `nll_loss`, and so does a call."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        reduction = chosen_reduction(size_average, reduce, reduction)
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.client, self.options = client, options

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Any:
        own = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        options = {"client": self.client, **own, **self.options, **options}
        return nll_loss(input, target, self.weight, **options)
