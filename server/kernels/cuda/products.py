"""Matrix products through cuBLAS. CuPy's own would round those of bfloat16 factors to bfloat16, and cannot add."""

from typing import Any

import numpy as np

from lossd.server.kernels.backend import DeviceArray

from .launching import pointer

_CUDA_TYPES = {"d": "CUDA_R_64F", "f": "CUDA_R_32F", "E": "CUDA_R_16BF"}  # by NumPy's character for each


def matmul(cupy: Any, a: DeviceArray, b: DeviceArray, out: DeviceArray, add: bool) -> None:
    """cuBLAS stores matrices by columns, so to it this is outᵀ = bᵀ·aᵀ."""
    cublas = cupy.cuda.cublas

    def operation(factor: DeviceArray) -> Any:
        return cublas.CUBLAS_OP_N if factor.flags.c_contiguous else cublas.CUBLAS_OP_T

    def described(matrix: DeviceArray) -> tuple[int, int, int]:
        leading = matrix.shape[1 if matrix.flags.c_contiguous else 0]
        return pointer(matrix), getattr(cupy.cuda.runtime, _CUDA_TYPES[matrix.dtype.char]), leading

    alpha, beta = np.array(1, out.dtype), np.array(add, out.dtype)
    cublas.gemmEx(
        cupy.cuda.get_cublas_handle(),  # this thread's, which CuPy sets to the current stream
        *(operation(b), operation(a), b.shape[1], *a.shape),
        *(alpha.ctypes.data, *described(b), *described(a), beta.ctypes.data, *described(out)),
        cublas.CUBLAS_COMPUTE_64F if out.dtype == np.float64 else cublas.CUBLAS_COMPUTE_32F,  # which rules out TF32
        cublas.CUBLAS_GEMM_DEFAULT,
    )
