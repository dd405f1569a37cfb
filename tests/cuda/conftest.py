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

    return cupy


@pytest.fixture
def backend(cupy):
    return cuda_backend(cupy)
