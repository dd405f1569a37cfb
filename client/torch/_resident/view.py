"""A resident parameter's values, as a tensor without a gradient."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .proxy import Proxy, implements, methods, run_on_element

if TYPE_CHECKING:
    from .parameter import Parameter

_HINTS = {
    "linear": "For a linear layer and its loss, use torch.nn.functional.linear_cross_entropy(hidden, weight, target).",
    "register_hook": "Its gradient never comes here, so hook the lookup's output instead.",
    "grad": "torch.autograd.grad cannot return its gradient: use backward().",
    "__setitem__": "To add rows, do so before offloading, or call its resize(). Otherwise fetch its values with get().",
    "chunk": "FSDP cannot shard it: pass it among the ignored parameters.",
}


class View(Proxy):
    """A parameter or some of its rows, as `detach()`, `data` and indexing give. Writes to it reach the server."""

    advice = (
        "torch.nn.functional's embedding, embedding_bag and linear_cross_entropy take it, and so do optimizers, "
        "lossd's sampled_cross_entropy, copy_, fill_, zero_, normal_ and uniform_. For anything else, such as an "
        "average of models, fetch its values with the parameter's get() or the module's state_dict()."
    )
    parameter: "Parameter"
    rows: Tensor | None = None  # for all

    def refuse(self, what: str, advice: str | None = None) -> NoReturn:
        super().refuse(what, advice or _HINTS.get(what))

    def view_of(self, rows: Tensor | None) -> "View":
        shape = self.parameter.shape if rows is None else (*rows.shape, *self.parameter.shape[1:])
        label = self.parameter.label
        view = View.like(run_on_element(Tensor.detach, self), shape, label if rows is None else f"rows of {label}")
        view.parameter, view.rows = self.parameter, rows
        self.parameter.live_views[id(view)] = view
        return view

    def revision(self) -> int:
        return self.parameter.link.revision

    def get(self, rows: Any = None) -> Tensor:
        """A copy of its values or of some `rows`, on the CPU and in the type that the server stores."""
        if self.rows is not None:
            rows = self.rows if rows is None else self.rows[rows]
        self.parameter.catch_up()
        return self.parameter.link.read(rows)

    @property
    def data(self) -> "View":
        return self.view_of(self.rows)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.refuse("setting data")

    def _local_copy(self) -> Tensor:
        """What deep copies and pickles hold. It has no tie to the server, as a local copy has none to its original."""
        if not self.parameter.may_be_copied():
            raise TypeError(
                f"{self.label} is too large to be copied or pickled. Save the module's state_dict(), which then names "
                "a checkpoint on the server."
            )
        copy = self.get().to(self.device, self.dtype)
        return torch.nn.Parameter(copy, self.requires_grad) if self is self.parameter else copy

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self if self.parameter.handle.is_from_file else self._local_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._local_copy().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


@View.implements(*methods("detach"))
def _detach(view: View) -> View:
    return view.view_of(view.rows)


@implements(torch.equal, Tensor.equal)
def _equal(first: Tensor, second: Tensor) -> bool:
    """Where the values need not be read. Lightning finds a parameter in an optimizer this way."""
    if first is not second and first.shape == second.shape:
        proxy = first if isinstance(first, Proxy) else second
        proxy.refuse("equal")  # type: ignore[attr-defined]
    return first is second


@View.implements(*methods("reshape", "view"))
def _reshape(view: View, *shape: Any) -> View:
    """To the shape that it has, as `nn.LinearCrossEntropyLoss` does."""
    if shape not in (view.shape, (view.shape,)):
        view.refuse("reshaping")
    return view
