import pytest
from support import emulator
from support.launches import cuda_backend


@pytest.fixture
def stand_in():
    yield emulator.cupy
    emulator.device.reset()


@pytest.fixture
def cupy(real_gpu, stand_in):
    if not real_gpu:
        return stand_in
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()  # which would not count against a test's own limit
    return cupy


@pytest.fixture
def backend(cupy):
    return cuda_backend(cupy)
