"""Turns `.cu` files into machine code with NVRTC, which needs neither a device nor CUDA's headers.

CuPy's RawModule would do this too, but it always flushes subnormal numbers to zero.
"""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from lossd.server.kernels.cache import cache_folder, warn_uncached

FOLDER = Path(__file__).parent
# Without `-default-device`, NVRTC 13.0 takes a generic lambda for a host function, and refuses it.
_OPTIONS = "--std=c++17", "-default-device", "--generate-line-info", "--ptxas-options=--verbose"


class Source(NamedTuple):
    file: str
    kernels: tuple[str, ...]  # every instantiation that is launched, as C++ names it
    main: tuple[str, ...] | None = None  # those that must not spill registers, if not all of them


class Binary(NamedTuple):
    code: bytes
    symbols: dict[str, str]  # of each kernel
    log: str  # with each kernel's registers and spills


class CompileError(Exception):
    """Its message is the compiler's log."""


def _texts(source: Source) -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in [FOLDER / source.file, *sorted(FOLDER.glob("*.cuh"))]}


def compile_source(nvrtc: Any, source: Source, architecture: str) -> Binary:
    """`architecture` is a compute capability such as "90"."""
    headers = _texts(source)
    text = headers.pop(source.file.encode()).decode()
    program = nvrtc.createProgram(text, source.file, list(headers.values()), list(headers))
    try:
        for kernel in source.kernels:
            nvrtc.addNameExpression(program, kernel)
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture=sm_{architecture}"])
        symbols = {kernel: nvrtc.getLoweredName(program, kernel) for kernel in source.kernels}
        return Binary(nvrtc.getCUBIN(program), symbols, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CompileError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def cached_binary(nvrtc: Any, source: Source, architecture: str) -> Binary:
    """Without a cache folder that it can write to, it compiles each time."""
    key = repr([nvrtc.getVersion(), _OPTIONS, architecture, source.kernels, _texts(source)])
    path = cache_folder("cuda") / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        description, code = path.read_bytes().split(b"\n", 1)
        return Binary(code, *json.loads(description))
    binary = compile_source(nvrtc, source, architecture)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            unfinished = Path(folder, path.name)
            unfinished.write_bytes(json.dumps(binary[1:]).encode() + b"\n" + binary.code)
            unfinished.replace(path)
    except OSError as error:
        warn_uncached(path.parent, error)
    return binary
