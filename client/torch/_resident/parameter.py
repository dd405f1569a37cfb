"""A `torch.nn.Parameter` that lives on the server."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as distributed
from torch import Tensor

from lossd.client._checks import checked_flag
from lossd.client._client import Client
from lossd.client._concurrency.signals import uninterrupted
from lossd.client._handles import Drawn, Handle
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.client.torch._clients import default_client
from lossd.client.torch._compile import eager
from lossd.client.torch._internals import can_set_data, swap_storage
from lossd.client.torch._tensors import tensor_of
from lossd.protos.errors import Conflict, InvalidArgument, quoted

from .copies import Copies
from .gradient import Gradient
from .link import Link
from .proxy import Placeholder, implements, keep_dispatching, one_element, run_on_element
from .view import View

if TYPE_CHECKING:
    from .steps import Step

MOST_BYTES_COPIED = 1024**3  # of a client's parameters together, for state dicts, deep copies and pickles to hold them


class Parameter(View, torch.nn.Parameter):
    """A parameter that the server holds and, unless `requires_grad` is false, trains.

    `initial` is a tensor, a `Normal` or `Uniform` for the server to draw, or None to attach to a parameter that
    exists. `exists` is as for `Client.put`. Under `torch.distributed`, every rank of `process_group` makes the call:
    rank 0 creates the parameter, and the others attach to it. With `checkpoint="server"`, state dicts name a checkpoint
    on the server even if they could hold the values.

    Its `dtype` and `device` are those of its lookups' results.
    """

    link: Link
    gradient: Gradient | None
    cohort: "Sequence[weakref.ref[Parameter]]"  # whose gradients are measured in one call
    copies: Copies
    is_saved_on_server: bool
    is_in_module = False
    open_step: "Step | None" = None  # one that raised, and that the server may have taken
    stepped_by: object = None  # whose state the server holds: see `steps.py`
    claim: Any = None  # of a `remote.Optimizer`: see `claims.py`

    def __new__(
        cls,
        name: str,
        initial: Tensor | Drawn | Any = None,
        *,
        requires_grad: bool | None = None,
        exists: str = "error",
        checkpoint: str = "auto",
        client: Client | None = None,
        process_group: distributed.ProcessGroup | None = None,
    ) -> Self:
        from .hooks import install_hooks  # which need this class

        if requires_grad is not None:
            requires_grad = checked_flag("requires_grad", requires_grad)
        if str(checkpoint).lower() not in ("auto", "server"):
            raise InvalidArgument(f"checkpoint is {quoted(checkpoint)}, but must be 'auto' or 'server'.")
        trainable = requires_grad is not False
        if initial is not None and not isinstance(initial, Drawn):
            initial = tensor_of(name, initial, "float" if trainable else "numeric").detach()
        link = Link(
            name, initial, trainable=trainable, exists=exists, client=client or default_client(), group=process_group
        )
        with torch.inference_mode(False):
            self = cls.like(one_element(len(link.shape), link.dtype, "cpu"), link.shape, f"the parameter {name!r}")
        self.link, self.gradient, self.cohort, self.copies = link, None, (), Copies()
        self.is_saved_on_server = checkpoint.lower() == "server"
        self.requires_grad = link.trainable if requires_grad is None else requires_grad
        install_hooks()
        return self

    @property
    def parameter(self) -> Self:  # type: ignore[override]
        return self

    @property
    def name(self) -> str:
        return self.link.name

    @property
    def client(self) -> Client:
        return self.link.client

    @property
    def handle(self) -> Handle:
        return self.link.handle

    @property
    def requires_grad(self) -> bool:
        return self.own("requires_grad")  # type: ignore[no-any-return]

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if (requires_grad := checked_flag("requires_grad", requires_grad)) and not self.link.trainable:
            raise InvalidArgument(
                f"{self.label} is frozen on the server, so it needs requires_grad=False. To train it later, make or "
                "offload it with requires_grad=True, and freeze it afterwards."
            )
        self.set_own("requires_grad", requires_grad)

    @property
    def data(self) -> View:
        return self.view_of(None)

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` comes here, with a placeholder of the new type and device."""
        source = value.copy_of if isinstance(value, Placeholder) and value.fill is None else value
        if value.shape != self.shape:
            own, given = tuple(self.shape), tuple(value.shape)
            raise InvalidArgument(f"{self.label} has the shape {own}, and cannot take data of {given}.")
        if source is not None:
            self.data.copy_(source)
        self.place(value.dtype, value.device)

    @property
    @eager
    def grad(self) -> Gradient | None:
        """Autograd gets a zero for the one element. DDP shares that, so an idle rank has a gradient too."""
        if (self.gradient is None or not self.gradient.has_terms) and self.own("grad") is not None:
            self.open_gradient(self.device)
        return self.gradient

    @grad.setter
    @eager
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            drop_gradients([self])
        elif value is not self.grad:
            if not (value.fill == 0 if isinstance(value, Placeholder) else not value.any()):
                self.refuse("setting grad to anything but None or zeros")
            drop_gradients([self])
            self.gradient = Gradient.zero(self, self.device)

    def write(self, ids: Any, values: Any) -> None:
        """Set the rows with these distinct ids, between a step and the next backward pass."""
        self.change(lambda: self.client.write(self.handle, ids, values))

    def resize(self, rows: int) -> None:
        """Add rows or drop the last ones, between a step and the next backward pass. Every rank makes the call.

        New rows continue the distribution of a table that the server drew, and are zero in any other.
        """
        self.change(lambda: self.client.resize(self.handle, rows))
        self._take_shape((operator.index(rows), *self.shape[1:]))

    def _take_shape(self, shape: Sequence[int]) -> None:
        self.whole_shape = self.link.shape = torch.Size(shape)
        if self.gradient is not None:
            self.gradient.whole_shape = self.shape

    def delete(self) -> None:
        """Free it on the server, with its gradient and optimizer state. Under DDP, one rank does so for all."""
        self.link.delete()

    def attach(self) -> None:
        """Follow the parameter that now has this name, as after `Client.load`."""
        if self.link.attach_again():
            self.forget_gradient()
            self.copies.outdate()
            self.open_step = self.stepped_by = None
            self._take_shape(self.handle.shape)

    def place(self, dtype: torch.dtype, device: torch.device) -> None:
        if (dtype, device) != (self.dtype, self.device):
            element = one_element(len(self.shape), dtype, device)
            if run_on_element(can_set_data, self, element):
                self.set_own("data", element)
            else:
                swap_storage(self, element.requires_grad_(self.requires_grad))
            if self.own("grad") is not None:
                self.open_gradient(device)
                self.set_own("grad", None)

    def is_small(self) -> bool:
        return sum(link.nbytes for link in self.link.others()) <= MOST_BYTES_COPIED

    def catch_up(self) -> bool:
        """Finish what PyTorch would have done by now. Tells whether the local half of a step was among it."""
        has_stepped = self.open_step is not None and self.open_step.settle()
        for values, is_current in self.copies.take_edited():
            if not is_current:
                raise Conflict(
                    f"a state_dict's copy of {self.label} was changed in place, but the parameter has moved on since "
                    "it was taken. Clone what you change, and call load_state_dict to write it."
                )
            self.data.copy_(values)
        return has_stepped

    def change(self, write: Callable[[], object]) -> None:
        """Make a call that writes to its values."""

        def checked_write() -> None:
            self.catch_up()
            write()
            self.copies.outdate()

        self.link.write(checked_write)

    def open_gradient(self, device: torch.device) -> bool:
        """A backward pass has reached it, on `device`. Tells whether the server should get its terms."""
        if self.gradient is None:
            self.gradient = Gradient.zero(self, _beside_the_scaler(self.device, device))
        self.link.keep_rank()
        self.gradient.expect_terms()
        return not self.gradient.is_spent

    def zero_for_autograd(self, is_sparse: bool) -> Tensor:
        zero: Tensor = run_on_element(torch.zeros_like, self)
        return zero.to_sparse(1) if is_sparse else zero

    def cohort_gradients(self) -> list[Gradient]:
        members = [each for member in self.cohort if (each := member()) is not None] or [self]
        return [gradient for each in members if (gradient := each.grad) is not None]

    def spend_gradient(self) -> None:
        """The round has ended on the server."""
        if self.gradient is not None and self.gradient.has_terms:
            self.gradient.spend()
        self.set_own("grad", None)

    def forget_gradient(self) -> None:
        self.spend_gradient()
        self.gradient = None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{super().__repr__()[:-1]}, requires_grad={self.requires_grad}>"


def _beside_the_scaler(*devices: torch.device) -> torch.device:
    """GradScaler copies its scale to each gradient's device without waiting, which is not safe for the CPU."""
    in_use = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    return next((each for each in devices if each.type != "cpu"), in_use)


def form_cohort(parameters: Sequence[Parameter]) -> None:
    cohort = list(map(weakref.ref, parameters))
    for parameter in parameters:
        parameter.cohort = cohort


def drop_gradients(parameters: Sequence[Parameter]) -> None:
    """They have one client. With several ranks, all make this call."""
    if any(each.open_step or ((gradient := each.grad) is not None and gradient.is_on_server) for each in parameters):
        with uninterrupted(WRITE_GRACE_SECONDS):
            for parameter in parameters:
                parameter.catch_up()
            if held := [each.handle for each in parameters if each.gradient is not None and each.gradient.is_on_server]:
                parameters[0].client.skip(held)
            for parameter in parameters:
                parameter.forget_gradient()
    else:
        for parameter in parameters:
            parameter.forget_gradient()


@Parameter.implements(Tensor.requires_grad_)
def _requires_grad(parameter: Parameter, requires_grad: bool = True) -> Parameter:
    parameter.requires_grad = requires_grad
    return parameter


implements(torch.autograd.backward)(functools.partial(keep_dispatching, torch.autograd.backward))
for _function in Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad:
    Parameter.implements(_function)(functools.partial(run_on_element, _function))
