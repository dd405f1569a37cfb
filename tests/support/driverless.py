"""The real CuPy on a machine without a GPU. Call `install` before anything imports it.

Device memory is the host's, and launches, cuBLAS and Thrust do nothing, so results mean nothing. But CuPy's own
rules for types, indices and host arrays hold, NVRTC compiles its kernels, and its memory pool is the real one.

CuPy's compiled modules reach the runtime and the driver through the function pointers in their `__pyx_capi__`.
Those outlive Python, so the process must end by being killed.
"""

import ctypes
import importlib
import itertools
import os
import re

from .emulator.device import FACTS

_MEMORY_BYTES = 80 * 2**30
_ATTRIBUTES = {75: FACTS["major"], 76: FACTS["minor"]}  # by their numbers in cudaDeviceAttr
_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}

_libc, _python = ctypes.CDLL(None), ctypes.PyDLL(None)
_libc.calloc.restype, _libc.calloc.argtypes = ctypes.c_ssize_t, [ctypes.c_size_t] * 2
_libc.free.restype, _libc.free.argtypes = None, [ctypes.c_ssize_t]
_python.PyCapsule_GetName.restype, _python.PyCapsule_GetName.argtypes = ctypes.c_char_p, [ctypes.py_object]
_python.PyCapsule_SetPointer.argtypes = ctypes.py_object, ctypes.c_void_p

_callbacks, _handles = [], itertools.count(1024)


def _nothing(*arguments, **options):
    pass


def _handle(*arguments, **options):
    return next(_handles)


def _copy(target, source, size, *_):
    ctypes.memmove(target, source, size)


def _fill(target, byte, size, *_):
    ctypes.memset(target, byte, size)


def _replace(module, name, function):
    """For callers in Python and in Cython."""
    setattr(module, name, function)
    capsule = module.__pyx_capi__[name]
    result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", _python.PyCapsule_GetName(capsule).decode()).groups()
    kinds = [_C_TYPES[each] for each in parameters.split(", ") if each in _C_TYPES]  # without Cython's own, at the end
    _callbacks.append(callback := ctypes.PYFUNCTYPE(_C_TYPES[result], *kinds)(function))
    _python.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))


def install():
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB has a runtime of its own
    from cupy_backends.cuda.api import driver, runtime

    of_runtime = {
        **dict.fromkeys(["_ensure_context", "setDevice", "deviceSynchronize"], _nothing),
        **dict.fromkeys(["streamSynchronize", "streamDestroy", "eventRecord", "eventQuery", "eventDestroy"], _nothing),
        **dict.fromkeys(["streamCreateWithFlags", "streamCreateWithPriority", "eventCreateWithFlags"], _handle),
        **dict.fromkeys(["malloc", "hostAlloc"], lambda size, *_: _libc.calloc(size, 1)),
        **dict.fromkeys(["free", "freeHost"], _libc.free),
        **dict.fromkeys(["memcpy", "memcpyAsync"], _copy),
        **dict.fromkeys(["memset", "memsetAsync"], _fill),
        **dict.fromkeys(["getDevice", "streamIsCapturing", "pointerGetMemoryType"], lambda *_: 0),
        **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], lambda: 13000),
        "getDeviceCount": lambda: 1,
        "getDeviceProperties": lambda number: FACTS | {"warpSize": 32},
        "deviceGetAttribute": lambda attribute, number: _ATTRIBUTES.get(attribute, 1024),
        "memGetInfo": lambda: (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    of_driver = {
        **dict.fromkeys(["launchKernel", "funcSetAttribute", "moduleUnload"], _nothing),
        **dict.fromkeys(["moduleLoadData", "moduleGetFunction", "ctxGetCurrent"], _handle),
        "funcGetAttribute": lambda attribute, function: 0,
    }
    for module, functions in (runtime, of_runtime), (driver, of_driver):
        for name, function in functions.items():
            _replace(module, name, function)
    cublas = importlib.import_module("cupy_backends.cuda.libs.cublas")  # an attribute would load the library
    for name in [name for name in vars(cublas) if re.match(r"[sd]?gemm|[sg]et(Stream|MathMode)|destroy", name)]:
        setattr(cublas, name, _nothing)
    cublas.create = _handle

    import cupy

    cupy.cuda.thrust.argsort = _nothing
