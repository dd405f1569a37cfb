"""A resident parameter's `grad`. It knows norms, finiteness, scaling and clamping, which is what training needs."""

import enum
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lossd.client._concurrency.signals import uninterrupted
from lossd.client._training import WRITE_GRACE_SECONDS
from lossd.client.torch._internals import FOREACH, check_and_unscale
from lossd.protos.errors import Conflict

from .proxy import Placeholder, Proxy, implements, methods, one_element

if TYPE_CHECKING:
    from .parameter import Parameter

_UNBOUNDED = -math.inf, math.inf


class State(enum.Enum):
    ZERO = enum.auto()  # no backward pass has reached it
    ON_SERVER = enum.auto()
    SPENT = enum.auto()  # the server has freed it, and norms that were measured still hold
    LOST = enum.auto()  # a backward pass has reached it since, whose terms were not sent


class Gradient(Proxy):
    """Stands for clamp(factor·g, *bounds), where g is the server's mean over the ranks. It lasts until `grad` is reset.

    Scaling and clamping reach the server when they must, and usually with the step. With several ranks, all of them
    measure, clip and drop a gradient together.
    """

    advice = (
        "It can be measured by the 2-norm or the inf-norm, tested with isfinite().all(), multiplied by a number, "
        "clamped and zeroed. To update the parameter by it, use an optimizer."
    )
    parameter: "weakref.ref[Parameter]"
    norms: dict[float, float]  # of g, by their order
    factor, bounds = 1.0, _UNBOUNDED
    state = State.ZERO

    @classmethod
    def zero(cls, parameter: "Parameter", device: torch.device) -> "Gradient":
        gradient = cls.like(_element(parameter.dtype, device), parameter.shape, f"the gradient of {parameter.label}")
        gradient.parameter, gradient.norms = weakref.ref(parameter), {}
        return gradient

    @property
    def is_on_server(self) -> bool:
        return self.state is State.ON_SERVER

    @property
    def data(self) -> "Gradient":
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self and not (isinstance(value, Placeholder) and value.copy_of is self):
            self.refuse("setting data")

    def revision(self) -> object:
        return self.state, self.factor, self.bounds

    def converted(self, element: Tensor) -> Placeholder:
        return _GradientCopy.copying(self, element)

    def check_kept(self) -> "Parameter":
        """Returns its parameter, for a call to the server."""
        if self.state in (State.SPENT, State.LOST) or (parameter := self.parameter()) is None:
            raise Conflict(
                f"{self.label} is gone: the server frees it at a step, where PyTorch would keep it until "
                "zero_grad(). Read it before the step, and call zero_grad() before the next step's first backward pass."
            )
        return parameter

    def expect_terms(self) -> None:
        """A backward pass is about to add to it."""
        if self.state in (State.SPENT, State.LOST):
            self.reset(State.LOST)
        elif self.state is State.ZERO:
            self.reset(State.ON_SERVER)
        elif self.norms or self.factor != 1 or self.bounds != _UNBOUNDED:
            send_changes([self])

    def reset(self, state: State) -> None:
        self.state, self.factor, self.bounds, self.norms = state, 1.0, _UNBOUNDED, {}

    def measure(self, order: float) -> float:
        if self.state is State.ZERO:
            return 0.0 * self.factor
        if order not in self.norms or self.bounds != _UNBOUNDED:
            self.check_kept().catch_up()
            _measure([each for each in self.check_kept().cohort_gradients() if each.is_on_server], order)
        return self.norms[order] * abs(self.factor)

    def scale_by(self, factor: float) -> "Gradient":
        low, high = sorted(
            bound * factor if math.isfinite(bound) else bound * math.copysign(1, factor) for bound in self.bounds
        )
        self.factor, self.bounds = self.factor * factor, (low, high) if math.isfinite(factor) else _UNBOUNDED
        return self


class _GradientCopy(Placeholder):
    """As in `grad.float().norm()`."""

    advice = "It can be measured as the gradient can."

    def measure(self, order: float) -> float:
        original = self.original("measuring")
        assert isinstance(original, Gradient)
        return original.measure(order)


@functools.cache
@torch.inference_mode(False)
def _element(dtype: torch.dtype, device: torch.device) -> Tensor:
    return one_element(0, dtype, device)


def send_changes(gradients: Sequence[Gradient]) -> None:
    """Have the server scale and clamp them, after which they can be added to again."""
    if gradients:
        handles = {each.check_kept().handle: each for each in gradients}
        factors = {handle: each.factor for handle, each in handles.items()}
        bounds = {handle: each.bounds for handle, each in handles.items() if each.bounds != _UNBOUNDED}
        with uninterrupted(WRITE_GRACE_SECONDS):
            gradients[0].check_kept().client.scale(factors, bounds=bounds)
            for each in gradients:
                each.reset(State.ON_SERVER)


def send_clamps(gradients: Iterable[Gradient]) -> None:
    """A step or a norm can take a factor, but no bounds."""
    send_changes([each for each in gradients if each.is_on_server and each.bounds != _UNBOUNDED])


def _measure(gradients: Sequence[Gradient], order: float) -> None:
    send_clamps(gradients)
    handles = {each.check_kept().handle: each for each in gradients if order not in each.norms}
    with uninterrupted(WRITE_GRACE_SECONDS):
        found = gradients[0].check_kept().client.sync(handles, maximum=order == math.inf)
        for gradient, size in zip(handles.values(), found, strict=True):
            gradient.norms[order] = size if order == math.inf else math.sqrt(size)


def _number(gradient: Gradient, what: str, value: Any) -> float:
    if isinstance(value, Proxy) or math.prod(getattr(value, "shape", ())) != 1:
        gradient.refuse(f"{what} by a tensor of several elements")
    return float(value)


@_GradientCopy.implements(torch.linalg.vector_norm)
@Gradient.implements(torch.linalg.vector_norm)
def _vector_norm(
    gradient: Gradient,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: None = None,
) -> Tensor:
    if ord not in (2, math.inf) or dim is not None or keepdim or out is not None:
        gradient.refuse(f"a norm of order {ord}" if ord not in (2, math.inf) else "a norm with dim, keepdim or out")
    return torch.tensor(gradient.measure(ord), dtype=dtype or gradient.dtype, device=gradient.device)


@_GradientCopy.implements(*methods("norm"))
@Gradient.implements(*methods("norm"))
def _norm(gradient: Gradient, p: Any = "fro", dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    return _vector_norm(gradient, 2 if p in ("fro", None) else p, dim, keepdim, **options)


@_GradientCopy.implements(torch.linalg.norm)
@Gradient.implements(torch.linalg.norm)
def _linalg_norm(gradient: Gradient, ord: Any = None, *args: Any, **options: Any) -> Tensor:
    """Of a matrix, its other orders are no norms of the elements."""
    return _vector_norm(gradient, 2 if ord in ("fro", None) else f"{ord} of a matrix", *args, **options)


@Gradient.implements(*methods("mul_", "multiply_", "__imul__"))
def _multiply(gradient: Gradient, other: Any) -> Gradient:
    return gradient.scale_by(_number(gradient, "multiplying", other))


@Gradient.implements(*methods("div_", "divide_", "true_divide_", "__itruediv__"))
def _divide(gradient: Gradient, other: Any) -> Gradient:
    divisor = _number(gradient, "dividing", other)
    return gradient.scale_by(1 / divisor if divisor else math.inf)


@Gradient.implements(*methods("clamp_", "clip_", "clamp_min_"))
def _clamp(gradient: Gradient, min: Any = None, max: Any = None) -> Gradient:
    low, high = (
        default if given is None else _number(gradient, "clamping", given)
        for given, default in zip((min, max), _UNBOUNDED, strict=True)
    )
    if not low <= 0 <= high:
        gradient.refuse("clamping to a range without 0")
    old_low, old_high = gradient.bounds
    gradient.bounds = low if low > old_low else old_low, high if high < old_high else old_high
    return gradient


@Gradient.implements(*methods("clamp_max_"))
def _clamp_max(gradient: Gradient, max: Any) -> Gradient:
    return _clamp(gradient, max=max)


@Gradient.implements(*methods("zero_"))
def _zero(gradient: Gradient) -> Gradient:
    if (parameter := gradient.parameter()) is not None and parameter.grad is gradient:
        parameter.grad = None
        parameter.gradient = gradient
    gradient.reset(State.ZERO)
    return gradient


@Gradient.implements(*methods("detach", "detach_", "requires_grad_"))
def _itself(gradient: Gradient, requires_grad: bool = False) -> Gradient:
    return gradient


class _Flags(Proxy):
    """The result of a test of each element, of which only one reduction is known."""

    advice = "Test it with isfinite().all() or isnan().any()."
    reduction: str
    result: bool


def _test(name: str, reduction: str, gradient: Gradient) -> _Flags:
    norm = gradient.measure(2)
    if name == "isinf" and math.isnan(norm):
        gradient.refuse("isinf, since NaN would hide its answer,")
    flags = _Flags.like(
        torch.empty((), dtype=torch.bool, device=gradient.device), gradient.shape, f"{name} of {gradient.label}"
    )
    flags.reduction, flags.result = reduction, getattr(math, name)(norm)
    return flags


def _reduce(reduction: str, flags: _Flags, *axes: Any, **options: Any) -> Tensor:
    if reduction != flags.reduction or axes or options:
        flags.refuse(reduction)
    return torch.tensor(flags.result, device=flags.device)


@implements(check_and_unscale)
def _check_and_unscale(gradients: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    if local := [each for each in gradients if not isinstance(each, Gradient)]:
        check_and_unscale(local, found_inf, inv_scale)
    for each in gradients:
        if isinstance(each, Gradient):
            if not math.isfinite(each.measure(2)):
                found_inf.fill_(1)
            each.scale_by(float(inv_scale))


def _for_each(function: Callable[..., Tensor], tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    def own(argument: Any, index: int) -> Any:
        return argument[index] if isinstance(argument, list | tuple) else argument

    return [function(tensor, *[own(each, n) for each in args], **kwargs) for n, tensor in enumerate(tensors)]


def _register_families() -> None:
    for name, reduction in {"isfinite": "all", "isnan": "any", "isinf": "any"}.items():
        Gradient.implements(*methods(name))(functools.partial(_test, name, reduction))
        _Flags.implements(*methods(reduction))(functools.partial(_reduce, reduction))
    for of_lists, of_one in FOREACH.items():
        implements(of_lists)(functools.partial(_for_each, of_one))


_register_families()
