"""`make gpu-check` also runs this folder under compute-sanitizer."""

import pytest


@pytest.fixture(autouse=True)
def separate_allocations(cupy, real_gpu):
    """The sanitizer cannot see the bounds of arrays inside CuPy's pool."""
    if real_gpu:
        cupy.cuda.set_allocator(None)
    yield
    if real_gpu:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
