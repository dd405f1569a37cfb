"""Every kernel compiles for real GPUs, with NVRTC and by the code that a server runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cupy.cuda import nvrtc

from lossd.server.kernels.cuda import SOURCES, compiler

ARCHITECTURES = ["80", "90"]


@pytest.fixture(scope="module")
def binaries():
    """As futures, since compiling side by side halves the wait."""
    with ThreadPoolExecutor(len(ARCHITECTURES)) as pool:
        yield {
            (source, architecture): pool.submit(compiler.cached_binary, nvrtc, source, architecture)
            for source in SOURCES
            for architecture in ARCHITECTURES
        }


def test_every_file_of_kernels_is_listed():
    assert {path.name for path in compiler.FOLDER.glob("*.cu")} == {source.file for source in SOURCES}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.file)
def test_kernels_compile_and_the_main_ones_keep_to_registers(binaries, source, architecture):
    binary = binaries[source, architecture].result()
    assert binary.code.startswith(b"\x7fELF")
    assert "warning" not in binary.log
    # A stack frame holds spilled registers, and arrays that could not be put in registers.
    frames = dict(re.findall(r"Function properties for (\S+)\n.*? (\d+) bytes stack frame", binary.log))
    stack_bytes = {kernel: int(frames[symbol]) for kernel, symbol in binary.symbols.items()}
    main = source.main or source.kernels
    assert {kernel: stack_bytes[kernel] for kernel in main} == dict.fromkeys(main, 0)


def test_an_error_comes_with_the_compilers_log():
    with pytest.raises(compiler.CompileError, match="no_such_kernel"):
        compiler.compile_source(nvrtc, compiler.Source(SOURCES[0].file, ("no_such_kernel",)), "90")
