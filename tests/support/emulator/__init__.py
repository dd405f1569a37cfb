"""A stand-in for CuPy, which runs the back end's real launch code and its real `.cu` files on the CPU.

`cupy` holds every name that it offers, and tests/cuda/test_stand_in.py checks each against the real CuPy.
"""

from types import SimpleNamespace

from support.servers import FIND_SUPPORT, Server

from . import arrays, cublas, device, kernels

cupy = SimpleNamespace(
    **arrays.FUNCTIONS,
    ndarray=arrays.ndarray,
    cuda=SimpleNamespace(
        Function=kernels.Function,
        MemoryPool=device.MemoryPool,
        Module=kernels.Module,
        PinnedMemory=device.PinnedMemory,
        PinnedMemoryPointer=device.PinnedMemoryPointer,
        Stream=device.Stream,
        cublas=cublas.Cublas(),
        driver=kernels.Driver(),
        get_cublas_handle=cublas.get_cublas_handle,
        nvrtc=kernels.Nvrtc(),
        runtime=device.Runtime(),
        using_allocator=device.using_allocator,
    ),
)

INSTALL = f"{FIND_SUPPORT}from support import emulator; sys.modules['cupy'] = emulator.cupy\n"


def gpu_server(*flags, real=False, prelude="", **options):
    """A server with `--device cuda`. `prelude` runs after the stand-in, if there is one, has taken CuPy's place."""
    return Server("--device", "cuda", *flags, prelude=("" if real else INSTALL) + prelude, **options)
