"""Device arrays: NumPy's, behind a wall that refuses what CuPy refuses, or would do slowly or differently."""

import functools
import inspect
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from . import device

# What op logic may call. A name goes in one of these lists, with the parameters that it uses as CuPy names them.
_FUNCTIONS = [
    "arange(start, stop=None, step=1, dtype=None)",
    "argmax(a, axis=None)",
    "argsort(a, axis=-1, kind=None)",
    "ascontiguousarray(a, dtype=None)",
    "clip(a, a_min, a_max)",
    "concatenate(tup)",
    "cumsum(a)",
    "exp(x)",
    "flatnonzero(a)",
    "full(shape, fill_value, dtype=None)",
    "isnan(x)",
    "log(x)",
    "matmul(x1, x2, /)",
    "maximum(x1, x2, /)",
    "moveaxis(a, source, destination)",
    "put_along_axis(arr, indices, values, axis)",
    "searchsorted(a, v)",
    "stack(tup)",
    "sqrt(x)",
    "take_along_axis(a, indices, axis)",
    "tanh(x)",
    "where(condition, x, y)",
    "zeros(shape, dtype=float)",
]
_METHODS = [
    "any(self, axis=None)",
    "astype(self, dtype, *, copy=True)",
    "copy(self)",
    "max(self, axis=None)",
    "reshape(self, *shape)",
    "sum(self, axis=None, dtype=None, *, keepdims=False)",
    "swapaxes(self, axis1, axis2)",
    "take(self, indices, axis=None)",
    "transpose(self, *axes)",
    "view(self, dtype=None)",
]
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"]  # also reflected and in place
_METHODS += [f"__{kind}{name}__(self, other)" for name in _OPERATORS for kind in ("", "r", "i")]
_METHODS += [f"__{name}__(self, other)" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_METHODS += [f"__{name}__(self)" for name in ("abs", "neg", "invert")]
_METHODS += ["__getitem__(self, slices)", "__setitem__(self, slices, value)"]

# CuPy moves and converts bfloat16, but has loops for it in only some functions, and widens it in others.
MOVE_ELEMENTS = {"ascontiguousarray", "astype", "copy", "moveaxis", "reshape", "swapaxes", "transpose", "view"}
MOVE_ELEMENTS |= {"__getitem__", "__setitem__", "put_along_axis", "take", "take_along_axis"}
TAKE_BFLOAT16 = MOVE_ELEMENTS | {"isnan"}


class ndarray:  # noqa: N801
    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype=float):
        dtype = np.dtype(dtype)
        self._memory = device.allocate(math.prod(np.atleast_1d(shape).tolist()) * dtype.itemsize)
        self._host = self._memory.bytes.view(dtype).reshape(shape)

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    itemsize = property(lambda self: self._host.itemsize)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    nbytes = property(lambda self: self._host.nbytes)
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._host.flags.c_contiguous))
    T = property(lambda self: self.transpose())
    data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        raise TypeError("the truth of a device array would wait for the device")

    def __array__(self, *_, **__):
        raise TypeError("a device array cannot be converted to a NumPy array implicitly")

    def get(self):
        device.catch_up()
        return self._host.copy()


def _unwrapped(value, name, seen):
    if isinstance(value, list) and name in ("concatenate", "stack"):
        value = tuple(value)
    if isinstance(value, np.ndarray | list):
        raise TypeError(f"{name} got a {type(value).__name__} on the host")
    if isinstance(value, tuple):
        return tuple(_unwrapped(each, name, seen) for each in value)
    if not isinstance(value, ndarray):
        return value
    if value.dtype == ml_dtypes.bfloat16 and name not in TAKE_BFLOAT16:
        raise TypeError(f"{name} does not take bfloat16")
    seen.append(value)
    return value._host


def _wrapped(result, name, sources):
    """A view stays in its source's memory. Anything else is allocated, and a scalar too stays on the device."""
    if isinstance(result, tuple):
        return tuple(_wrapped(each, name, sources) for each in result)
    if result is None:
        return None
    for source in sources:
        if isinstance(result, np.ndarray) and np.may_share_memory(result, source._host):
            array = object.__new__(ndarray)
            array._memory, array._host = source._memory, result
            return array
    array = ndarray(result.shape, result.dtype)
    if name == "astype":  # the only one whose result keeps its source's order of axes in memory
        array._host = np.ndarray(result.shape, result.dtype, array._memory.bytes, strides=result.strides)
    array._host[...] = result
    return array


def _offered(namespace, declaration):
    name, _, parameters = declaration[:-1].partition("(")
    signature = inspect.signature(eval(f"lambda {parameters}: None"))

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        device.catch_up()
        unwrap = functools.partial(_unwrapped, name=name, seen=(seen := []))
        with np.errstate(all="ignore"):
            result = getattr(namespace, name)(*unwrap(args), **{key: unwrap(each) for key, each in kwargs.items()})
        return _wrapped(result, name, seen)

    call.__signature__ = signature
    return name, call


for _declaration in _METHODS:
    setattr(ndarray, *_offered(np.ndarray, _declaration))

FUNCTIONS = dict(_offered(np, declaration) for declaration in _FUNCTIONS)
FUNCTIONS["lib"] = SimpleNamespace(
    stride_tricks=SimpleNamespace(**dict([_offered(np.lib.stride_tricks, "as_strided(x, shape=None, strides=None)")]))
)


def _asarray(a):
    device.catch_up()
    array = ndarray(a.shape, a.dtype)
    array._host[...] = a
    return array


FUNCTIONS["asarray"] = _asarray
FUNCTIONS["empty"] = lambda shape, dtype=float: ndarray(shape, dtype)  # poisoned
