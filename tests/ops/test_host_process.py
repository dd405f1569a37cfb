"""A back end leaves the process that it runs in as it found it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.emulator import INSTALL
from support.servers import run_python

from lossd.server.kernels.cpu import CpuBackend

COMPARE_SETTINGS = """
import os, sys, warnings
import numba, numpy as np

os.environ.pop("KMP_DUPLICATE_LIB_OK", None)  # which the test's own process may have handed down

def settings():
    of_numba = {name: value for name, value in vars(numba.config).items() if name.isupper()}
    return dict(os.environ), list(warnings.filters), np.geterr(), of_numba

before = settings()
from lossd.server.kernels import Launch
from lossd.server.kernels.cpu import CpuBackend
from lossd.server.kernels.cuda import CudaBackend
from lossd.server.kernels.cuda.devices import import_cupy

if sys.argv[1] == "cpu":
    backend = CpuBackend(2)
else:
    backend = CudaBackend(import_cupy(owns_process=False), 0, threads=1, most_pinned_bytes=2**20)
square = lambda backend, options, a, out: backend.matmul(a, a, out)
backend.run([Launch(square, None, {"a": np.ones((3, 3))}, {"out": np.empty((3, 3))}, {}, 3)])
assert settings() == before
"""


@pytest.mark.parametrize("kind", ["cpu", "emulated"])
def test_no_setting_changes(kind):
    run_python(INSTALL * (kind == "emulated") + COMPARE_SETTINGS, kind)


def blas_threads():
    from threadpoolctl import threadpool_info

    return {each["filepath"]: each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


class Factor:
    """Calls a function in the middle of a product."""

    def __init__(self, function):
        self._function = function

    def __matmul__(self, other):
        return self._function()


def test_blas_has_one_thread_until_the_last_product_ends():
    before = blas_threads()
    if max(before.values(), default=1) == 1:
        pytest.skip("BLAS has one thread anyway")
    first, second = CpuBackend(1), CpuBackend(1)
    assert blas_threads().items() >= before.items()
    entered, may_leave = threading.Event(), threading.Event()

    def outlast():
        may_leave.set()
        earlier.result(30)
        return blas_threads()

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(first.matmul, Factor(lambda: entered.set() or may_leave.wait(30)), None, 0, add=True)
        assert entered.wait(30)
        during = second.batched_matmul(Factor(outlast), None)
        assert all(count == 1 for path, count in during.items() if "numpy" in path)
        assert during != before
        assert blas_threads().items() >= before.items()

    with pytest.raises(ValueError, match="matmul"):
        first.matmul(np.ones((2, 3)), np.ones((2, 3)), np.ones((2, 3)))
    assert blas_threads().items() >= before.items()
