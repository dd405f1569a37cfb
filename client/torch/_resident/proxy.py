"""Tensors whose elements are not in this process. What PyTorch asks of one is done here, or refused."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from lossd.client.torch._compile import eager
from lossd.client.torch._internals import (
    BOOKKEEPING,
    BROADCAST_OPERATORS,
    TensorSubclass,
    as_plain_tensors,
    can_set_data,
    without_dispatch,
)
from lossd.protos.errors import InvalidArgument

_methods: dict[tuple[type, Any], Callable[..., Any]] = {}  # by the class of the first argument, and the function
_functions: dict[Any, Callable[..., Any]] = {}


def implements[Handler: Callable[..., Any]](*functions: Any) -> Callable[[Handler], Handler]:
    """The handler takes the place of these PyTorch functions, if a proxy is anywhere among their arguments."""

    def register(handler: Handler) -> Handler:
        _functions.update(dict.fromkeys(functions, handler))
        return handler

    return register


def methods(*names: str) -> list[Any]:
    """Those of a tensor, with the functions of the same names. A property stands for its getter."""
    found = [getattr(owner, name) for name in names for owner in (Tensor, torch) if hasattr(owner, name)]
    return [each if callable(each) else each.__get__ for each in found]


@dataclass(slots=True)
class Facts:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    label: str  # what messages call it


class Proxy(TensorSubclass):
    """It stores one element, so that PyTorch's C++ sees the right type and device and DDP has next to nothing to send.

    In Python it has the whole tensor's shape.
    """

    advice: ClassVar[str]  # for whoever calls a function that it refuses
    facts: Facts

    @classmethod
    def like(cls, element: Tensor, shape: Iterable[int], label: str) -> Self:
        proxy = cls.of(element)
        proxy.facts = Facts(torch.Size(shape), element.dtype, element.device, label)
        return proxy

    @classmethod
    def implements[Handler: Callable[..., Any]](cls, *functions: Any) -> Callable[[Handler], Handler]:
        """The handler takes the place of these PyTorch functions, if their first argument is of this class."""

        def register(handler: Handler) -> Handler:
            _methods.update({(cls, function): handler for function in functions})
            return handler

        return register

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        handler = (_method(type(args[0]), func) if args else None) or _functions.get(func)
        if handler is None:
            name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
            proxy: Proxy = next(_proxies([*args, *(kwargs or {}).values()]))
            proxy.refuse(name)
        return handler(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """For the few functions that go straight to C++, such as `torch.tensor`."""
        if func.name() not in BROADCAST_OPERATORS:
            next(_proxies([*args, *(kwargs or {}).values()])).refuse(func.name())
        return run_on_element(func, *args, **kwargs or {})

    def refuse(self, what: str, advice: str | None = None) -> NoReturn:
        raise InvalidArgument(
            f"{what} cannot use {self.label}, whose values are on a lossd server. {advice or self.advice}"
        )

    def converted(self, element: Tensor) -> "Proxy":
        """What `to` gives, if the type or the device changes."""
        return Placeholder.copying(self, element)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.facts.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.facts.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.facts.device

    @property
    def label(self) -> str:
        return self.facts.label

    def revision(self) -> object:
        """It changes when the values do."""
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label} on a lossd server: {tuple(self.shape)} of {self.dtype}, for {self.device}>"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __deepcopy__(self, memo: Any) -> Any:
        self.refuse("deepcopy")

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.refuse("pickle")


class Placeholder(Proxy):
    """What `zeros_like`, `to` and their kin give for a proxy. Optimizers and `Module.to` only hand it back."""

    advice = "To work with a parameter's values here, fetch them with its get()."
    fill: float | None = None  # of every element
    copy_of: Proxy | None = None  # with neither of the two, the values are undefined

    copied_revision: object = None

    @classmethod
    def copying(cls, original: Proxy, element: Tensor) -> Self:
        copy = cls.like(element, original.shape, f"a copy of {original.label}")
        copy.copy_of, copy.copied_revision = original, original.revision()
        return copy

    def converted(self, element: Tensor) -> "Placeholder":
        copy = type(self).like(element, self.shape, self.label)
        vars(copy).update(vars(self), facts=copy.facts)
        return copy

    def original(self, what: str) -> Proxy | None:
        """What it is a copy of. Since nothing was copied, that must not have changed."""
        if self.copy_of is not None and self.copy_of.revision() != self.copied_revision:
            self.refuse(what, "They have changed since the copy was asked for. To keep values, fetch them with get().")
        return self.copy_of


def one_element(ndim: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """NaN, and with an axis more than the whole, so that it passes for no value and takes no gradient of the whole."""
    return torch.full((1,) * (ndim + 1), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def run_on_element(function: Any, *args: Any, **kwargs: Any) -> Any:
    with as_plain_tensors(), without_dispatch():
        return function(*args, **kwargs)


def keep_dispatching(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run one of PyTorch's Python functions as it is, so that what it does with a proxy comes back here."""
    return torch.overrides.redispatch_function(function, (), args, kwargs)  # type: ignore[no-untyped-call]


def _method(kind: type, function: Any) -> Callable[..., Any] | None:
    for base in kind.__mro__:
        if handler := _methods.get((base, function)):
            return handler
    return None


def _proxies(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Proxy):
            yield value
        elif isinstance(value, list | tuple):
            yield from _proxies(value)


def _on_meta(function: Any, proxy: Proxy, *args: Any, **kwargs: Any) -> Any:
    return function(torch.empty(proxy.shape, dtype=proxy.dtype, device="meta"), *args, **kwargs)


def _convert(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Also `local.to(proxy)`, which needs only the proxy's type and device."""
    if isinstance(tensor, Proxy) and kwargs.get("copy"):
        tensor.refuse("to with copy=True")
    result = run_on_element(function, tensor, *args, **kwargs)
    is_converted = isinstance(tensor, Proxy) and isinstance(result, Tensor) and result is not tensor
    return tensor.converted(result.detach()) if is_converted else result  # type: ignore[attr-defined]


def _filled(fill: float | None, proxy: Proxy, fill_value: float | None = None, **options: Any) -> Placeholder:
    result = Placeholder.like(
        run_on_element(torch.empty_like, proxy, **options), proxy.shape, f"a tensor like {proxy.label}"
    )
    result.fill = fill if fill_value is None else fill_value
    return result


def _register_common_functions() -> None:
    devices = "is_cpu", "is_cuda", "is_ipu", "is_maia", "is_meta", "is_mps", "is_mtia", "is_xla", "is_xpu"
    layouts = "layout", "is_sparse", "is_sparse_csr", "is_mkldnn", "is_nested", "is_quantized", "is_contiguous"
    types = "element_size", "itemsize", "is_floating_point", "is_complex", "is_signed"
    autograd = "requires_grad", "is_leaf", "grad_fn", "grad_dtype", "retains_grad", "is_inference", *BOOKKEEPING
    makers = "new_empty", "new_full", "new_ones", "new_zeros"
    for function in methods("get_device", "__dir__", *devices, *layouts, *types, *autograd, *makers):
        implements(function)(functools.partial(run_on_element, function))
    for function in methods("size", "numel", "nelement", "dim", "ndim", "ndimension", "nbytes", "stride", "__len__"):
        Proxy.implements(function)(functools.partial(_on_meta, function))
    for name in "to", "type", "type_as", "cpu", "cuda", "xpu", "half", "bfloat16", "float", "double":
        implements(function := getattr(Tensor, name))(functools.partial(_convert, function))
    fills = {torch.empty_like: None, torch.full_like: None, torch.zeros_like: 0, torch.ones_like: 1}
    for function, fill in fills.items():
        Proxy.implements(function)(functools.partial(_filled, fill))
    Proxy.implements(Tensor.new_tensor)(lambda proxy, *args, **options: proxy.new_empty(0).new_tensor(*args, **options))
    implements(can_set_data)(lambda tensor, new: True)
    Proxy.implements(Tensor.contiguous)(lambda proxy, memory_format=None: proxy)


_register_common_functions()
