"""JAX and CuPy arrays with the plain SDK."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from support.oracle import FLOATS
from support.problems import LARGE, SMALL, assert_identical, problem
from support.servers import run_python

_CPU, _CUDA = (1, 0), (2, 0)
_BFLOAT_CODE, _CODE_OFFSET = 4, 52  # of the type's code in a DLManagedTensorVersioned

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class LikeCupy:
    """What CuPy 14 offers of an array on a GPU: no implicit conversion, and a copy for whoever asks for the CPU."""

    def __init__(self, array):
        self._array, self.dtype = array, array.dtype

    def __array__(self, dtype=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return _CUDA

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != _CPU or copy is False:
            raise BufferError("the memory is on the GPU")
        host = self._array.copy(order="A")
        if self.dtype != ml_dtypes.bfloat16:
            return host.__dlpack__(max_version=max_version)
        capsule = host.view(np.uint16).__dlpack__(max_version=max_version)
        ctypes.c_uint8.from_address(
            _capsule_pointer(capsule, b"dltensor_versioned") + _CODE_OFFSET
        ).value = _BFLOAT_CODE
        return capsule


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("dtype", FLOATS)
def test_cupy_arrays(client, real_gpu, dtype, shape):
    on_device = pytest.importorskip("cupy").asarray if real_gpu else LikeCupy
    logits, target = problem(*shape)
    logits = logits.astype(dtype)
    expected = client.cross_entropy(logits, target)
    for layout in logits, np.asfortranarray(logits):
        assert_identical(client.cross_entropy(on_device(layout), on_device(target)), expected)


def test_jax_arrays(unix_server):
    """In a process of its own, since JAX, once it has started, warns of every fork."""
    script = """
        import sys
        import jax, jax.numpy as jnp, numpy as np
        from support.problems import LARGE, SMALL, assert_identical, problem
        from lossd.client import connect

        by_rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
        with connect(sys.argv[1]) as client:
            for shape in SMALL, LARGE:
                for dtype in "float32", "float16", "bfloat16":
                    logits, target = problem(*shape)
                    logits = logits.astype(dtype)
                    expected = client.cross_entropy(logits, target)
                    for placed in jnp.asarray(logits), jax.device_put(logits, by_rows):
                        out = client.cross_entropy(placed, jnp.asarray(target), label_smoothing=jnp.zeros(()))
                        assert_identical(out, expected)
                    print(jnp.asarray(out.grad).dtype)
    """
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert run_python(script, unix_server.address, env=env).split() == ["float32", "float16", "bfloat16"] * 2
