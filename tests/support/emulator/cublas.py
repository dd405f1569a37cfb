"""cuBLAS's matrix product, with its column-major matrices and its checks."""

# ruff: noqa: N802, N803 (the names are CuPy's)

import ctypes

import ml_dtypes
import numpy as np

from . import device

_HANDLE = 1
_RUNTIME = device.Runtime
_TYPES = {_RUNTIME.CUDA_R_32F: np.float32, _RUNTIME.CUDA_R_64F: np.float64, _RUNTIME.CUDA_R_16BF: ml_dtypes.bfloat16}


def get_cublas_handle():
    return _HANDLE


def _elements(address, count, dtype):
    return np.frombuffer((ctypes.c_byte * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def _matrix(address, kind, leading, rows, columns):
    assert leading >= rows > 0, "CUBLAS_STATUS_INVALID_VALUE"
    elements = _elements(address, leading * (columns - 1) + rows, _TYPES[kind])
    assert any(each.holds(address, elements.nbytes) for each in device.allocations()), "a matrix leaves its array"
    return np.ndarray((rows, columns), elements.dtype, elements, 0, (elements.itemsize, leading * elements.itemsize))


class Cublas:
    CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_GEMM_DEFAULT = 0, 1, -1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70

    def gemmEx(
        self, handle, transa, transb, m, n, k,
        alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType, algo,
    ):  # fmt: skip
        assert (handle, algo) == (_HANDLE, self.CUBLAS_GEMM_DEFAULT)
        supported = {
            (self.CUBLAS_COMPUTE_32F, _RUNTIME.CUDA_R_16BF, _RUNTIME.CUDA_R_32F),
            (self.CUBLAS_COMPUTE_32F, _RUNTIME.CUDA_R_32F, _RUNTIME.CUDA_R_32F),
            (self.CUBLAS_COMPUTE_64F, _RUNTIME.CUDA_R_64F, _RUNTIME.CUDA_R_64F),
        }
        assert {(computeType, Atype, Ctype), (computeType, Btype, Ctype)} <= supported, "CUBLAS_STATUS_NOT_SUPPORTED"
        assert Atype == Btype, "CUBLAS_STATUS_NOT_SUPPORTED"
        device.catch_up()
        a = _matrix(A, Atype, lda, k, m).T if transa else _matrix(A, Atype, lda, m, k)
        b = _matrix(B, Btype, ldb, n, k).T if transb else _matrix(B, Btype, ldb, k, n)
        c = _matrix(C, Ctype, ldc, m, n)
        (gain,), (keep,) = _elements(alpha, 1, c.dtype), _elements(beta, 1, c.dtype)
        with np.errstate(all="ignore"):
            c[...] = gain * (a.astype(c.dtype) @ b.astype(c.dtype)) + (keep * c if keep else 0)
