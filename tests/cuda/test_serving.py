"""`lossd serve` with a GPU, and without one."""

import contextlib
from urllib.request import urlopen

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.emulator import INSTALL, gpu_server
from support.hooks import hooked
from support.problems import assert_works, problem
from support.servers import Server, eventually
from support.wire import open_channel

from lossd.client import LossdError, PrivateServer, TooLarge, connect

NO_CUPY = "import sys; sys.modules['cupy'] = None"
OLD_GPU = f"{INSTALL}emulator.device.FACTS.update(major=7, minor=5)"
NO_DRIVER = f"""{INSTALL}
def fail(): raise emulator.device.CUDARuntimeError(35)
emulator.cupy.cuda.runtime.getDeviceCount = fail"""
NO_COMPILER = f"""{INSTALL}
def fail(): raise RuntimeError("libnvrtc.so.13 is missing")
emulator.cupy.cuda.nvrtc.getVersion = fail"""
NO_CUBLAS = f"""{INSTALL}
def fail(): raise ImportError("libcublasLt.so.13 is missing")
emulator.cupy.cuda.get_cublas_handle = fail"""
FIRST_GPU_TAKEN = f"""{INSTALL}
def choose(number):
    if number == 0: raise emulator.device.CUDARuntimeError(46)
vars(emulator.cupy.cuda.runtime).update(getDeviceCount=lambda: 2, setDevice=choose)"""
THREE_GPUS = f"{INSTALL}emulator.cupy.cuda.runtime.getDeviceCount = lambda: 3"

# Each has what is done to the server's process, the device asked for, the cause and the mend.
OBSTACLES = {
    "no CuPy": (NO_CUPY, "cuda", "CuPy cannot be imported", "pip install '.[cuda13]'"),
    "no driver": (NO_DRIVER, "cuda", "the NVIDIA driver is missing", "Install or update it"),
    "no compiler": (NO_COMPILER, "cuda", "libnvrtc.so.13 is missing", "pip install '.[cuda13]'"),
    "no cuBLAS": (NO_CUBLAS, "cuda", "libcublasLt.so.13 is missing", "pip install '.[cuda13]'"),
    "an old GPU": (OLD_GPU, "cuda:0", "compute capability 7.5", "Choose a newer GPU"),
    "no such GPU": (INSTALL, "cuda:3", "there is no GPU 3", "Choose from cuda:0"),
    "the real CuPy": ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "cuda", "driver", "GPU"),
}


def with_z_loss(expression):
    """A server's options, by which it evaluates this on the device for any call that has a z_loss."""
    return hooked(f"lambda backend, launch: getattr(launch.options, 'z_loss', 0) and {expression}")


@pytest.fixture(scope="module")
def small_gpu(real_gpu):
    flags = "--threads", 2, "--memory-limit", "256MiB", "--device-memory-limit", "16MiB"
    options = with_z_loss("backend.xp.empty(2**25, 'uint8')")
    with gpu_server(*flags, real=real_gpu, unix=True, **options) as server:
        yield server


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_cuda_never_falls_back_and_gives_the_cause_and_the_mend(obstacle):
    prelude, device, cause, mend = OBSTACLES[obstacle]
    with contextlib.closing(Server("--device", device, prelude=prelude)) as server:
        assert server.exit_status() == 1
        message = server.log().splitlines()[-1]
        assert "Traceback" not in server.log()
    assert message.startswith(f"lossd: cannot use --device {device}: ")
    assert cause in message
    assert mend in message


@pytest.mark.parametrize(
    ("prelude", "choice"),
    [
        (INSTALL, "cuda:0 (Emulated GPU), because it is the first"),
        (FIRST_GPU_TAKEN, "cuda:1 (Emulated GPU), because it is the first"),
        (NO_DRIVER, "the CPU, because the NVIDIA driver"),
    ],
    ids=["a GPU", "a GPU behind one that is taken", "no GPU"],
)
def test_auto_logs_its_choice_and_the_reason(prelude, choice):
    with Server("--device", "auto", prelude=prelude) as server, connect(server.address) as client:
        assert f"--device auto chose {choice}" in server.log()
        assert_works(client)


@pytest.mark.parametrize(("asked", "rank", "chosen"), [("auto", 2, 2), ("cuda", 4, 1), ("cuda:0", 2, 0)])
def test_a_private_server_takes_the_gpu_of_its_callers_rank(monkeypatch, tmp_path, asked, rank, chosen):
    (tmp_path / "sitecustomize.py").write_text(THREE_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("LOSSD_DEVICE", asked)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    with PrivateServer(metrics=True) as server, urlopen(f"http://{server.metrics_address}/metrics") as page:
        assert f'device="cuda:{chosen} (Emulated GPU)"' in page.read().decode()


def test_admission_counts_device_memory(small_gpu):
    with connect(small_gpu.address) as client:
        with pytest.raises(TooLarge, match=r"on the GPU, but the server's limit is 16 MiB.*--device-memory-limit"):
            client.cross_entropy(*problem(1500, 1000))
        assert_works(client)
    small_gpu.wait_until_idle()
    assert small_gpu.metric("lossd_device_in_flight_bytes") == 0


def test_pinned_memory_comes_out_of_the_memory_limit(small_gpu):
    assert small_gpu.metric("lossd_pinned_bytes") == 32 * 2**20
    assert small_gpu.metric("lossd_memory_limit_bytes") == (256 - 32) * 2**20


def test_running_out_of_device_memory_fails_that_call_only(small_gpu):
    with connect(small_gpu.address) as client:
        with pytest.raises(TooLarge, match="the GPU is out of memory"):
            client.cross_entropy(*problem(13, 10), z_loss=1)
        assert_works(client)


def test_the_memory_of_a_deleted_parameter_serves_a_larger_one_and_goes_back_when_idle(small_gpu):
    with connect(small_gpu.address) as client:
        client.delete(client.put("first", np.ones(8 * 2**20, "uint8").view("float32")))
        client.put("small", np.ones(2**10))
        client.delete(client.put("second", np.ones(10 * 2**20, "uint8").view("float32")))
        eventually(lambda: small_gpu.metric("lossd_device_taken_bytes") == 2**13)
        client.delete("small")


def test_the_metrics_show_device_memory_and_copy_time(real_gpu):
    counters = "lossd_device_copy_in_seconds_total", "lossd_device_copy_out_seconds_total"
    options = with_z_loss("setattr(backend, 'kept', backend.xp.empty(2**20, 'uint8'))")
    with gpu_server("--device-memory-limit", "1GiB", real=real_gpu, **options) as server:
        before = {name: server.metric(name) for name in counters}
        with connect(server.address) as client:
            client.cross_entropy(*problem(13, 1000), z_loss=1)
        assert all(0 < server.metric(name) - before[name] < 10 for name in counters)
        assert server.metric("lossd_device_memory_limit_bytes") == 2**30
        eventually(lambda: server.metric("lossd_device_used_bytes") == 2**20)


def test_a_fatal_device_error_turns_health_to_not_serving_and_the_server_exits():
    status = health_pb2.HealthCheckResponse
    with gpu_server(**with_z_loss("emulator.device.set_fault('a planted fault')")) as server:
        with open_channel(server.address) as channel, connect(server.address, timeout=2) as client:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
            assert next(watch).status == status.SERVING
            with pytest.raises(LossdError):
                client.cross_entropy(*problem(13, 10), z_loss=1)
            assert next(watch).status == status.NOT_SERVING
        assert server.exit_status() == 1
        assert "lossd: cuda:0 (Emulated GPU) has failed" in server.log()
