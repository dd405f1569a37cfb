"""A `torch.nn.Parameter` that lives on the server."""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
from .gradient import Gradient, State
from .link import Link
from .proxy import Placeholder, Proxy, implements, keep_dispatching, one_element, run_on_element
from .view import View

if TYPE_CHECKING:
    from .steps import Step

_CPU = torch.device("cpu")
MOST_BYTES_COPIED = 1024**3  # of a client's parameters together, for state dicts, deep copies and pickles to hold them


@dataclass(eq=False)
class Stepping:
    """What optimizers note of a parameter."""

    cohort: "Sequence[weakref.ref[Parameter]]" = ()  # whose gradients are measured in one call
    open_step: "Step | None" = None  # one that raised, and that the server may have taken
    stepped_by: object = None  # whose state the server holds: see `steps.py`
    claim: Any = None  # of a `remote.Optimizer`: see `claims.py`
    is_in_module: bool = False  # whose state dict holds its values
    copies: Copies = field(default_factory=Copies)  # of its optimizer state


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
    stepping: Stepping
    copies: Copies
    live_views: weakref.WeakValueDictionary[int, View]
    is_saved_on_server: bool
    _has_hooks = False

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
        from .hooks import install_hooks  # not above, since the hooks' modules import this one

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
        self.link, self.gradient, self.stepping = link, None, Stepping()
        self.copies, self.live_views = Copies(), weakref.WeakValueDictionary()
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
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if (requires_grad := checked_flag("requires_grad", requires_grad)) and not self.link.trainable:
            raise InvalidArgument(
                f"{self.label} is frozen on the server, so it needs requires_grad=False. To train it later, make or "
                "offload it with requires_grad=True, and freeze it afterwards."
            )
        self.set_own("requires_grad", requires_grad)
        self._requires_grad = requires_grad

    @property
    def data(self) -> View:
        return self.view_of(None)

    @data.setter
    def data(self, value: Tensor) -> None:
        """`Module.to` comes here, with a placeholder of the new type and device."""
        if value.shape != self.shape:
            own, given = tuple(self.shape), tuple(value.shape)
            raise InvalidArgument(f"{self.label} has the shape {own}, and cannot take data of {given}.")
        source = value.original("setting data") if isinstance(value, Placeholder) and value.fill is None else value
        if source is not None and not (isinstance(source, View) and source.parameter is self):
            if self.live_views:
                self.refuse(
                    "setting data",
                    "Its data or detach() is kept somewhere, and would lose the old values. Keep its get() instead.",
                )
            self.data.copy_(source)
        self.place(value.dtype, value.device)

    @property
    def grad(self) -> Gradient | None:
        """Autograd gets a zero for the one element. DDP shares that, so an idle rank has a gradient too."""
        gradient = self.gradient
        may_have_missed = self.link.has_group and (gradient is None or gradient.state in (State.ZERO, State.SPENT))
        if may_have_missed and self.own("grad") is not None:
            eager(self.open_gradient)(self.device)
        return self.gradient

    @grad.setter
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
        self.link.shape = torch.Size(shape)
        for each in self, self.gradient:
            if each is not None:
                each.facts.shape = self.link.shape

    def delete(self) -> None:
        """Free it on the server, with its gradient and optimizer state. Under DDP, one rank does so for all."""
        self.link.delete()

    def attach(self) -> None:
        """Follow the parameter that now has this name, as after `Client.load`."""
        if self.link.attach_again():
            self.forget_gradient()
            self.link.revision += 1
            self.stepping.open_step = self.stepping.stepped_by = None
            self._take_shape(self.handle.shape)

    def place(self, dtype: torch.dtype, device: torch.device) -> None:
        if (dtype, device) != (self.dtype, self.device):
            element = one_element(len(self.shape), dtype, device)
            self.facts.dtype, self.facts.device = dtype, element.device
            if run_on_element(can_set_data, self, element):
                self.set_own("data", element)
            else:
                swap_storage(self, Proxy.of(element))
                self.requires_grad = self.requires_grad
            if self.grad is not None:
                self.set_own("grad", None)

    def may_be_copied(self) -> bool:
        return sum(link.nbytes for link in self.link.of_same_client()) <= MOST_BYTES_COPIED

    def catch_up(self) -> bool:
        """Finish what PyTorch would have done by now. Tells whether the local half of a step was among it."""
        has_stepped = (step := self.stepping.open_step) is not None and step.settle()
        if self.copies:
            self._write_edited_copies()
        if self.link.has_group:
            self.link.check_ranks()
        return has_stepped

    def _write_edited_copies(self) -> None:
        for copy in self.copies.edited():
            if copy.revision != self.link.revision:
                self.copies.remove(copy)
                raise Conflict(
                    f"a state dict's entry for {self.label} was changed in place, but that cannot reach the server: "
                    "the parameter has changed since, or the entry only names a checkpoint. Use load_state_dict."
                )
            self.client.assign(self.handle, copy.values)
            self.link.revision += 1
            copy.note_written(self.link.revision)

    def change(self, write: Callable[[], object]) -> None:
        """Make a call that writes to its values."""

        def checked_write() -> None:
            self.catch_up()
            write()
            self.link.revision += 1

        self.link.write(checked_write)

    def open_gradient(self, device: torch.device) -> bool:
        """A backward pass has reached it, on `device`. Tells whether the server should get its terms."""
        if self.gradient is None:
            self.gradient = Gradient.zero(self, _gradient_device(self.device, device))
        self.link.keep_rank()
        self.gradient.expect_terms()
        return self.gradient.is_on_server

    def zero_for_autograd(self, is_sparse: bool) -> Tensor | None:
        """Only DDP and hooks need one."""
        if not self.link.has_group and not self._has_hooks:
            return None
        zero: Tensor = run_on_element(torch.zeros_like, self)
        return zero.to_sparse(1) if is_sparse else zero

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self._has_hooks = True
        return run_on_element(Tensor.register_post_accumulate_grad_hook, self, hook)

    def cohort_gradients(self) -> list[Gradient]:
        members = [each for member in self.stepping.cohort if (each := member()) is not None] or [self]
        return [gradient for each in members if (gradient := each.grad) is not None]

    def spend_gradient(self) -> None:
        """The round has ended on the server."""
        if self.gradient is not None and self.gradient.is_on_server:
            self.gradient.state = State.SPENT
        if self.link.has_group or self._has_hooks:
            self.set_own("grad", None)

    def forget_gradient(self) -> None:
        self.spend_gradient()
        self.gradient = None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{super().__repr__()[:-1]}, requires_grad={self.requires_grad}>"


def _gradient_device(own: torch.device, upstream: torch.device) -> torch.device:
    """A GPU if one is in use, since GradScaler does not wait for its scale to be copied from there to the CPU."""
    if own == upstream == _CPU:
        return torch.device("cuda") if torch.cuda.is_initialized() else _CPU  # type: ignore[no-untyped-call]
    return upstream if own == _CPU else own


def form_cohort(parameters: Sequence[Parameter]) -> None:
    cohort = list(map(weakref.ref, parameters))
    for parameter in parameters:
        parameter.stepping.cohort = cohort


def drop_gradients(parameters: Sequence[Parameter]) -> None:
    """They have one client. With several ranks, all make this call."""
    for each in parameters:
        if each.stepping.open_step or ((gradient := each.grad) is not None and gradient.is_on_server):
            return _drop_on_server(parameters)
    for each in parameters:
        each.forget_gradient()
    return None


@eager
def _drop_on_server(parameters: Sequence[Parameter]) -> None:
    with uninterrupted(WRITE_GRACE_SECONDS):
        for each in parameters:
            if step := each.stepping.open_step:
                step.settle()
        if held := [
            each.handle for each in parameters if (gradient := each.grad) is not None and gradient.is_on_server
        ]:
            parameters[0].client.skip(held)
        for each in parameters:
            each.forget_gradient()


@Parameter.implements(Tensor.requires_grad_)
def _requires_grad(parameter: Parameter, requires_grad: bool = True) -> Parameter:
    parameter.requires_grad = requires_grad
    return parameter


@implements(torch.autograd.backward)
def _backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
    """It may be among the `inputs`."""
    for each in [tensors] if isinstance(tensors, Tensor) else tensors:
        if isinstance(each, Proxy):
            each.refuse("backward")
    keep_dispatching(torch.autograd.backward, tensors, *args, **kwargs)


Parameter.implements(Tensor.retain_grad)(lambda parameter: None)  # as for any leaf
