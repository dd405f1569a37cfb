"""Changes in place, such as those of `torch.nn.init`, made on the server. They keep the optimizer's state."""

import functools
from typing import Any

import torch
from torch import Tensor

from lossd.client._handles import Drawn, Normal, Uniform

from .proxy import Placeholder, Proxy, implements, keep_dispatching, methods
from .view import View


def _assign(view: View, values: Tensor | Drawn) -> View:
    parameter = view.parameter
    parameter.change(lambda: parameter.client.assign(parameter.handle, values))
    return view


def _write(view: View, values: Tensor) -> View:
    parameter, values = view.parameter, values.detach().to(view.parameter.link.dtype).expand(view.shape)
    if view.rows is None:
        return _assign(view, values)
    ids, rows = view.rows.reshape(-1), values.reshape(view.rows.numel(), *parameter.shape[1:])
    parameter.write(ids, rows)
    return view


def _is_drawn_on_server(view: View) -> bool:
    return view.rows is None and view.parameter.link.dtype.is_floating_point


def _draw(
    kind: type[Normal | Uniform], view: View, first: float, second: float, generator: torch.Generator | None
) -> View:
    """The seed comes from PyTorch's generator, so `torch.manual_seed` repeats the values."""
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))
    return _assign(view, kind(view.shape, first, second, seed=seed, dtype=view.parameter.link.dtype))  # type: ignore[arg-type]


@View.implements(Tensor.copy_)
def _copy(view: View, source: Any, non_blocking: bool = False) -> View:
    if isinstance(source, Placeholder) and source.copy_of is not None:
        source = source.original("copy_")
    if isinstance(source, View) and source.parameter is view.parameter and source.rows is view.rows:
        return view
    if isinstance(source, Placeholder) and source.fill is not None:
        return _fill(view, source.fill)
    if isinstance(source, Proxy):
        source.refuse("copy_")
    return _write(view, torch.as_tensor(source, dtype=None if isinstance(source, Tensor) else view.dtype))


@View.implements(*methods("fill_"))
def _fill(view: View, value: Any) -> View:
    if _is_drawn_on_server(view):
        return _assign(view, Uniform(view.shape, value, value, seed=0, dtype=view.parameter.link.dtype))  # type: ignore[arg-type]
    return _copy(view, value)


@View.implements(*methods("zero_"))
def _zero(view: View) -> View:
    return _fill(view, 0)


@View.implements(Tensor.normal_)
def _normal(view: View, mean: float = 0, std: float = 1, *, generator: torch.Generator | None = None) -> View:
    if _is_drawn_on_server(view):
        return _draw(Normal, view, mean, std, generator)
    return _write(view, torch.empty(view.shape, dtype=view.dtype).normal_(mean, std, generator=generator))


@View.implements(Tensor.uniform_)
def _uniform(view: View, low: float = 0, to: float = 1, *, generator: torch.Generator | None = None) -> View:
    if _is_drawn_on_server(view):
        return _draw(Uniform, view, low, to, generator)
    return _write(view, torch.empty(view.shape, dtype=view.dtype).uniform_(low, to, generator=generator))


def _rows(view: View, index: Any) -> View:
    """An index may pick rows, and must leave the other axes whole."""
    first, *others = index if isinstance(index, tuple) and index else [index]
    whole = slice(None)
    if (
        view.rows is not None
        or first is None
        or any(not isinstance(each, slice | type(...)) or each not in (whole, ...) for each in others)
    ):
        view.refuse("this index")
    if first is ... or (isinstance(first, slice) and first == whole):
        return view.view_of(None)
    if isinstance(first, int | slice):
        return view.view_of(torch.tensor(range(len(view))[first], dtype=torch.int64))
    rows = torch.as_tensor(first).cpu()
    if rows.dtype in (torch.bool, torch.uint8):
        if rows.shape != view.shape[:1]:
            view.refuse("a mask that is not one of its rows")
        rows = rows.nonzero()[:, 0]
    return view.view_of(rows.where(rows >= 0, rows.long() + len(view)))


@View.implements(Tensor.__getitem__)
def _get_item(view: View, index: Any) -> View:
    """A list or a tensor would give a copy and not a view."""
    if not isinstance(index[0] if isinstance(index, tuple) and index else index, int | slice | type(...)):
        view.refuse("indexing by a tensor or a list")
    return _rows(view, index)


@View.implements(Tensor.__setitem__)
def _set_item(view: View, index: Any, value: Any) -> None:
    (_copy if isinstance(value, Tensor) or not isinstance(value, int | float) else _fill)(_rows(view, index), value)


for _function in torch.nn.init.constant_, torch.nn.init.kaiming_uniform_, torch.nn.init.normal_, torch.nn.init.uniform_:
    implements(_function)(functools.partial(keep_dispatching, _function))
