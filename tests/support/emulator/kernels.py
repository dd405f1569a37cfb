"""Compiles `.cu` files with g++ where CuPy would use NVRTC, and runs them on the emulated GPU."""

# ruff: noqa: N802 (the names are CuPy's)

import ctypes
import hashlib
import platform
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from . import device

_HEADER = Path(__file__).with_name("hardware.cuh")
_COMMAND = [
    *("g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    "-U_FORTIFY_SOURCE",  # which forbids a jump to another stack
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),  # as a misaligned access is fatal on a GPU
    "-ffp-contract=fast",  # NVRTC too fuses multiplications with additions
    *(["-mfma", "-mf16c"] if platform.machine() == "x86_64" else []),
]
_ENTRY = """
extern "C" [[gnu::visibility("default")]]
const char* {symbol}(const void* arguments, int size, int blocks, int threads, char* shared, int bytes) {{
  return emulator::launch<{kernel}>({kernel}, arguments, size, blocks, threads, shared, bytes);
}}"""


class NVRTCError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


class Nvrtc:
    NVRTCError = NVRTCError

    def getVersion(self):
        """The back end caches its binaries by this and their source."""
        return "g++", hashlib.sha256(_HEADER.read_bytes() + Path(__file__).read_bytes()).hexdigest()

    def createProgram(self, src, name, headers, include_names):
        files = {each.decode(): text for each, text in zip(include_names, headers, strict=True)}
        return SimpleNamespace(source=src, files=files | {_HEADER.name: _HEADER.read_bytes()}, kernels=[], log="")

    def addNameExpression(self, prog, name):
        prog.kernels.append(name)

    def getLoweredName(self, prog, name):
        return f"kernel_{prog.kernels.index(name)}"

    def compileProgram(self, prog, options):
        entries = [_ENTRY.format(symbol=self.getLoweredName(prog, each), kernel=each) for each in prog.kernels]
        main = "\n".join([f'#include "{_HEADER.name}"', prog.source, *entries])
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (prog.files | {"main.cpp": main.encode()}).items():
                Path(folder, name).write_bytes(text)
            done = subprocess.run([*_COMMAND, "main.cpp"], cwd=folder, capture_output=True, text=True)
            prog.log = done.stderr
            if done.returncode:
                raise NVRTCError("g++ failed")
            prog.code = Path(folder, "a.out").read_bytes()

    def getCUBIN(self, prog):
        return prog.code

    def getProgramLog(self, prog):
        return prog.log

    def destroyProgram(self, prog):
        vars(prog).clear()


class Module:
    def load(self, cubin):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            Path(file.name).write_bytes(cubin)
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, funcname):
        self.ptr, self._most_shared_bytes = self, 48 * 1024
        self._entry = module._library[funcname]
        self._entry.restype = ctypes.c_char_p

    def __call__(self, grid, block, args, shared_mem=0):
        (blocks,), (threads,), (struct,) = grid, block, args
        assert isinstance(struct, np.ndarray)
        assert struct.size == 1
        if not (0 < blocks < 2**31 and threads in range(32, 1025, 32) and shared_mem <= self._most_shared_bytes):
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        device.catch_up()
        shared = device.Guarded(shared_mem)
        with device.lock:
            fault = self._entry(
                struct.tobytes(), struct.nbytes, blocks, threads, ctypes.c_void_p(shared.ptr), shared_mem
            )
            if fault:
                device.set_fault(fault.decode())
            elif not all(each.is_intact() for each in [shared, *device.allocations()]):
                device.set_fault("a kernel wrote outside its memory")


class Driver:
    CUDADriverError = CUDADriverError
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 1, 8

    def funcGetAttribute(self, attribute, f):
        return {self.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: 0}[attribute]

    def funcSetAttribute(self, f, attribute, value):
        assert attribute == self.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if value > device.FACTS["sharedMemPerMultiprocessor"] - 1024:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        f._most_shared_bytes = value
