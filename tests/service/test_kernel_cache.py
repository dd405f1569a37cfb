"""Kernels compile whatever the state of their cache."""

import os
import shutil

import pytest
from cupy.cuda import nvrtc
from support.problems import SMALL, assert_works
from support.servers import Server, run_python

from lossd.client import connect
from lossd.server.kernels.cache import cache_folder
from lossd.server.kernels.cuda import SOURCES, compiler

WARNING = "compiling kernels without a cache"

# Unlike permissions, these hold for root too.
READ_ONLY = """
import errno, os, sys
def refuse_writes(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse_writes)
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
NO_HOME = """
import os, pwd
pwd.getpwuid = {}.__getitem__
for name in "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR":
    os.environ.pop(name, None)
"""
LOG_TO_OUTPUT = "import logging, sys; logging.basicConfig(stream=sys.stdout, format='%(message)s')\n"


@pytest.fixture
def run_kernel(tmp_path):
    """Runs a tiny kernel in a new process whose home is `tmp_path`. Gives whether it was cached, and the log."""
    source = "from lossd.server.kernels.cpu.compiler import kernel\n@kernel(['i8(i8)'])\ndef double(x): return 2 * x"
    (tmp_path / "tiny.py").write_text(source)
    program = f"sys.path.append({str(tmp_path)!r}); from tiny import double\n"
    program += "assert double(2) == 4; print(len(double.stats.cache_hits))"

    def run(prelude=""):
        variables = {"HOME": str(tmp_path), "NUMBA_CACHE_DIR": "~/kernels"}
        *log, hits = run_python(LOG_TO_OUTPUT + prelude + program, env=variables).splitlines()
        return hits == "1", log

    return run


def test_a_server_on_a_full_disk_starts_and_says_so_once(tcp_server, tmp_path):
    """Its cache is that of `tcp_server` without one small kernel, which spares it a long compilation."""
    whole, ignore = cache_folder(variable="NUMBA_CACHE_DIR"), shutil.ignore_patterns("*squared_norm*")
    shutil.copytree(whole, tmp_path / "cache", copy_function=os.symlink, ignore=ignore)
    with Server(prelude=FULL, env={"NUMBA_CACHE_DIR": str(tmp_path / "cache")}) as server:
        with connect(server.address) as client:
            assert_works(client, SMALL)
        assert server.log().count(f"{WARNING}, since {tmp_path}/cache cannot be written") == 1


@pytest.mark.parametrize("obstacle", [READ_ONLY, NO_HOME], ids=["read-only", "no home"])
def test_without_a_folder_a_kernel_is_kept_nowhere_else(run_kernel, tmp_path, obstacle):
    _, [line] = run_kernel(obstacle)
    assert line.startswith(WARNING)
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_damaged_cache_is_renewed_and_a_read_only_one_is_read(run_kernel, tmp_path):
    assert run_kernel() == (False, [])
    [index] = (tmp_path / "kernels").rglob("*.nbi")
    index.write_bytes(b"")
    assert run_kernel() == (False, [])
    assert run_kernel(READ_ONLY) == (True, [])


def test_cuda_kernels_compile_without_a_folder(monkeypatch, caplog, tmp_path):
    binary = compiler.Binary(b"code", {}, "")
    monkeypatch.setattr(compiler, "compile_source", lambda *arguments: binary)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert all(compiler.cached_binary(nvrtc, source, "90") is binary for source in SOURCES)
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize("in_memory", [False, True])
def test_cupy_keeps_its_kernels_in_memory_if_it_must(tmp_path, in_memory):
    if in_memory:
        (tmp_path / "cupy").write_text("a file is in the way")
    program = "from lossd.server.kernels.cuda.devices import import_cupy; import_cupy()\n"
    program += "import os; print(os.environ.get('CUPY_CACHE_IN_MEMORY'))"
    variables = {"HOME": str(tmp_path), "CUPY_CACHE_DIR": "~/cupy"}
    output = run_python(LOG_TO_OUTPUT + program, env=variables)
    assert (WARNING in output, output.endswith("1\n")) == (in_memory, in_memory)
    assert (tmp_path / "cupy").is_dir() != in_memory
