"""`make gpu-check` also runs this folder under compute-sanitizer."""

import importlib

import pytest
from support import emulator
from support.launches import cuda_backend


@pytest.fixture(scope="module")
def backend(real_gpu):
    """Shared, since the sanitizer patches every kernel each time that it is loaded."""
    return cuda_backend(importlib.import_module("cupy") if real_gpu else emulator.cupy)


@pytest.fixture(autouse=True)
def separate_allocations(backend, cupy, real_gpu, monkeypatch):
    """The sanitizer cannot see the bounds of arrays inside CuPy's pool."""
    if real_gpu:
        monkeypatch.setattr(backend.memory, "in_use", lambda: cupy.cuda.using_allocator(None))
